"""The spectral codec, and that the presets for a CPU learn."""

import numpy as np
import pytest
import torch
from support import LIGHT, logged, make_store, make_task, voice, write

import hvdac
from hvdac.codec import inference
from hvdac.config.loading import load_config
from hvdac.engine.checkpoints import digest
from hvdac.formats.weights import Weights
from hvdac.scores.spectral import mel_distance
from hvdac.torchkit.spectra import InvertibleStft

SMALL = "model={width: 16, n_codebooks: 2, griffin_lim: 2}", "batch_size=2", "data.seconds=0.16"
ON_A_CPU = "device=cpu", "precision=fp32", "compile=false"


def test_the_stft_is_torchs_and_its_inverse_restores_every_sample():
    stft, audio = InvertibleStft(80, 4), torch.randn(2, 800)
    padded, window = torch.nn.functional.pad(audio, (120, 120)), torch.hann_window(320)
    wanted = torch.stft(padded, 320, 80, window=window, center=False, return_complex=True)
    torch.testing.assert_close(stft(audio), wanted.mT, rtol=0, atol=1e-4)
    torch.testing.assert_close(stft.inverse(stft(audio)), audio, rtol=0, atol=1e-5)


def test_griffin_lim_finds_audio_with_the_given_magnitudes():
    stft, audio = InvertibleStft(160, 4), torch.from_numpy(voice(1))[None]
    magnitude = stft(audio).abs()
    errors = [(stft(stft.griffin_lim(magnitude, n)).abs() - magnitude).norm() for n in (0, 4, 32)]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.1 * magnitude.norm()


@pytest.mark.parametrize("iterations", [0, 3])
def test_forward_and_chunks_give_what_one_pass_of_encode_and_decode_does(iterations, monkeypatch):
    torch.manual_seed(0)
    config = load_config("tiny-spectral", [*SMALL, f"model.griffin_lim={iterations}"])
    codec, samples = config.settings.codec_part().build(), voice(4)
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.5)
    with inference.evaluating(codec):
        output = codec(torch.from_numpy(samples)[None, None], {})
        codes = np.concatenate([*inference.codes_in_chunks(codec, [samples])])
        audio = np.concatenate([*inference.audio_in_chunks(codec, [codes])])
    assert len(np.unique(codes)) > 10 and np.array_equal(codes, output.codes[0].T)
    assert np.linalg.norm(audio - output.audio[0, 0].numpy()) < 1e-3 * np.linalg.norm(audio)


@pytest.mark.parametrize(("iterations", "precision"), [(0, "bf16"), (2, "fp32")])
def test_its_adversarial_step_trains_every_parameter_and_can_be_replayed(
    store, iterations, precision
):
    changes = *SMALL, *LIGHT, *ON_A_CPU, "phases.reconstruction=0", "loss.mel=1"
    changes += f"model.griffin_lim={iterations}", f"precision={precision}"
    states = []
    for fast in (False, True):
        task = make_task(store, *changes, f"fast_step={fast}", config="tiny-spectral")
        for step in range(3):
            assert not task.train_batch(step, task.batch(step))["skipped"].total
        assert all(parameter.grad.any() for parameter in task.generator.decoder.parameters())
        assert all(parameter.grad.any() for parameter in task.generator.encoder.parameters())
        states.append(digest(task.state()))
    assert states[0] == states[1]


def test_the_same_tensors_with_another_hop_are_another_encoder():
    settings = load_config("tiny-spectral", SMALL).settings
    weights = Weights(settings.model, settings.codec_part().build().state_dict())
    other = weights._replace(model=settings.model | {"stft_hop": 256})
    assert weights.encoder_digest() != other.encoder_digest()


def melody(seed):
    """Notes of random pitch and level, so that only a codec that listens can follow them."""
    random = np.random.default_rng(seed)
    notes = [voice(0.25, pitch=random.uniform(100, 300), seed=seed + i) for i in range(8)]
    return np.concatenate([note * 10 ** random.uniform(-1.5, 0) for note in notes])


@pytest.mark.slow
def test_a_codec_learns_to_carry_audio_that_it_has_not_heard():
    for seed in range(8):
        write(f"notes/{seed}.wav", melody(10 * seed))
    store = make_store("store", "notes")
    changes = *ON_A_CPU, "model={width: 64, n_codebooks: 4}", "batch_size=8", "data.seconds=0.32"
    hvdac.train("tiny-spectral", train=store, out="run", overrides=changes, steps=100, log_every=10)
    assert not any("loss/adversarial" in line for line in logged("run"))

    codec, heard, other = hvdac.load("run"), melody(900), melody(950)
    tokens = codec.encode(heard, 16000)

    def distance(audio, original=heard):
        return float(mel_distance(*(torch.from_numpy(x)[None] for x in (audio, original)), 16000))

    by_codebooks = [distance(codec.decode(tokens, codebooks=n)) for n in (1, 2, 4)]
    assert by_codebooks == sorted(by_codebooks, reverse=True)
    # A codec that gave the average sound, whatever its input, would be as near to the other melody.
    assert by_codebooks[-1] < 0.5 * distance(codec.decode(tokens), other)
