"""The causal spectral codec's pitch, pulses, filters and memory."""

import numpy as np
import pytest
import torch
from families import CAUSAL_SPECTRAL, saved_model
from support import make_task, speech

import hvdac
from hvdac.codec import inference
from hvdac.engine.checkpoints import digest
from hvdac.models.spectral import pitch
from hvdac.models.spectral.causal import CausalSpectralCodec
from hvdac.models.spectral.source_filter import DecoderSizes, SourceFilterDecoder, _running_phase
from hvdac.torchkit.past import Past
from hvdac.torchkit.spectra import mel_filters


def estimated(audio, rate):
    size = round(pitch.WINDOW_SECONDS * rate)
    window = torch.as_tensor(audio[:size]).float() * torch.hann_window(size)
    magnitude = torch.fft.rfft(window, pitch.fft_size(size)).abs()[None, None]
    probabilities, voiced = pitch.estimate_pitch(magnitude, rate)
    return pitch.LOWEST * 2 ** float(probabilities[0, 0].numpy() @ pitch.PITCHES), float(voiced)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(("hertz", "first"), [(85, 1), (140, 1), (140, 2), (233, 2), (480, 1)])
def test_the_pitch_of_a_buzz_is_found_even_without_its_fundamental(hertz, first, rate):
    time = np.arange(rate // 10) / rate
    buzz = sum(np.sin(2 * np.pi * k * hertz * time + k * k) / k for k in range(first, 8))
    found, voiced = estimated(0.1 * buzz, rate)
    assert found == pytest.approx(hertz, rel=0.02) and voiced > 0.8
    assert estimated(np.random.default_rng(0).normal(size=rate), rate)[1] < 0.2


@torch.no_grad()
def test_the_decoder_sounds_the_pitch_and_the_gains_that_it_predicts():
    decoder = SourceFilterDecoder(DecoderSizes(40, 4, 1, 4, 0), 16000, 128, 5)
    for layer in decoder.gains, decoder.pitch:
        layer.weight.zero_(), layer.bias.zero_()
    decoder.pitch.bias[96] = 20  # two octaves above 50 Hz
    decoder.gains.bias.copy_(torch.tensor([2.0] * 20 + [-9.0] * 50 + [1.0] * 10))
    audio = decoder(torch.zeros(1, 4, 50)).audio[0, 0, -16000:].numpy()
    power = abs(np.fft.rfft(audio)) ** 2 / len(audio)  # for each Hz
    # The pulses pass below 1.5 kHz, and the noise above 5 kHz. Both sources have unit power.
    assert power[200:1300:200].sum() > 0.99 * power[100:1300].sum()
    assert power[100:1300].mean() == pytest.approx(np.exp(2 * (2 - 4)), rel=0.1)
    assert power[5500:7500].mean() == pytest.approx(np.exp(2 * (1 - 4)), rel=0.1)
    assert power[2500:3500].mean() < 1e-3 * power[5500:7500].mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_phase_runs_on_through_chunks_and_restarts_where_there_are_no_pulses(seed):
    random = np.random.default_rng(seed)
    cycles, restarts = 3 * random.random(200, np.float32), random.random(200) < 0.1
    wanted = [0.0]
    for own, restart in zip(cycles.tolist(), restarts, strict=True):
        wanted.append(0 if restart else (wanted[-1] + own) % 1)
    past, found = Past(), []
    for part in np.split(np.arange(200), np.unique(random.integers(1, 200, 30))):
        with past.carried():
            found += _running_phase(*(torch.tensor(x[part])[None] for x in (cycles, restarts)))[0]
    np.testing.assert_allclose(found, wanted[:-1], atol=1e-6)


def test_long_audio_in_chunks_gives_one_pass(monkeypatch):
    codec, audio = hvdac.load(saved_model(CAUSAL_SPECTRAL)), speech(2)
    tokens = codec.encode(audio, 16000)
    whole = codec.decode(tokens)
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.11)
    assert np.array_equal(codec.encode(audio, 16000).codes, tokens.codes)
    assert np.linalg.norm(codec.decode(tokens) - whole) < 1e-3 * np.linalg.norm(whole)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_its_step_trains_every_parameter_and_can_be_replayed(store, precision):
    changes = *CAUSAL_SPECTRAL, "phases.reconstruction=null", f"precision={precision}"
    states = []
    for fast in (False, True):
        task = make_task(store, *changes, "batch_size=2", "loss.mel=0", f"fast_step={fast}")
        for step in range(3):
            assert not task.train_batch(step, task.batch(step))["skipped"].total
        assert all(parameter.grad.any() for parameter in task.generator.parameters())
        states.append(digest(task.state()))
    assert states[0] == states[1]


def test_a_stream_leaves_constants_that_training_can_use():
    hvdac.load(saved_model([*CAUSAL_SPECTRAL, "model.mel_bands=17"])).stream().encode(speech(0.1))
    assert not mel_filters(16000, 1024, 17, torch.device("cpu")).is_inference()


@torch.no_grad()
def test_a_subclass_is_neither_chunked_nor_streamed():
    class Smoothed(CausalSpectralCodec):
        def decode(self, codes):
            return torch.nn.functional.avg_pool1d(super().decode(codes), 9, 1, 4)

    module = Smoothed(hvdac.load(saved_model(CAUSAL_SPECTRAL)).module.config).eval()
    codec, codes = hvdac.TrainedCodec(module, -16), torch.randint(16, (1, 3, 500))
    np.testing.assert_allclose(codec.decode(codes[0].T), module.decode(codes)[0, 0], atol=1e-6)
    with pytest.raises(hvdac.UserError, match="Smoothed has layers or methods of its own"):
        codec.stream()
