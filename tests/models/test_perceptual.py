"""The losses that follow PESQ and STOI rank audio as those scores do."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import speech

from hvdac.audio.signals import resample
from hvdac.models.perceptual import IntelligibilityLoss, PerceptualLoss
from hvdac.scores import signals

PAIRS = [(PerceptualLoss, signals.pesq), (IntelligibilityLoss, signals.stoi)]


def loss_of(kind, fake, real, rate=16000):
    return kind(None, rate).to(fake.dtype)(SimpleNamespace(audio=fake), SimpleNamespace(audio=real))


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(("kind", "score"), PAIRS)
def test_it_rises_as_its_score_falls(kind, score, rate):
    real = resample(speech(3), 16000, rate)
    noise = np.random.default_rng(0).standard_normal(len(real), np.float32)
    fakes = [real + np.float32(level) * noise for level in (0, 0.003, 0.01, 0.03, 0.1)]
    batches = (torch.from_numpy(np.stack(x))[:, None] for x in (fakes, [real] * 5))
    losses = loss_of(kind, *batches, rate).numpy()
    assert losses[0] < 0.05 * losses[-1] and (np.diff(losses) > 0).all()
    scores = [score(fake, real, rate) for fake in fakes]
    assert (np.diff(scores) < 0).all()


def test_a_wrong_gain_or_filter_is_not_forgiven():
    real = torch.from_numpy(speech(2))[None, None]
    same = loss_of(PerceptualLoss, real, real)
    for fake in (real / 2, (real + real.roll(1)) / 2):
        assert loss_of(PerceptualLoss, fake, real) > same + 0.1


@pytest.mark.parametrize(("kind", "_"), PAIRS)
@pytest.mark.parametrize("length", [640, 16000])
def test_silence_and_stereo_give_finite_gradients_for_each_example_alone(kind, _, length):
    sound = torch.from_numpy(speech(2))[: 2 * length].view(2, -1)
    real = torch.stack([sound, 0 * sound, 0 * sound, sound])
    fake = torch.stack([0 * sound, sound, 0 * sound, sound.flip(0)]).requires_grad_()
    losses = loss_of(kind, fake, real)
    losses.sum().backward()
    assert losses.isfinite().all() and fake.grad.isfinite().all()
    fake, real = fake.double(), real.double()  # since two frames' correlation magnifies rounding
    torch.testing.assert_close(loss_of(kind, fake, real)[3:], loss_of(kind, fake[3:], real[3:]))
