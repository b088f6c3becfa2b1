"""A recording's codes and audio do not depend on the batch that it is in."""

import shutil

import numpy as np
import published
import pytest
import torch
from families import CAUSAL_SPECTRAL, OPTIONS, saved_model
from support import ROOT, make_store, speech, write

import hvdac
from hvdac import UserError
from hvdac.codec import batching

SPECTRAL = (
    "model={type: spectral, stft_hop: 64, mel_bands: 16, width: 8, encoder_blocks: 2,"
    " decoder_blocks: 1, codebook_size: 16}"
)
MODELS = OPTIONS | {"dac": [], "spectral": [SPECTRAL], "stream": CAUSAL_SPECTRAL}
MODELS |= {"example": ["model={type: 'fsq_codec:FsqCodec', width: 4}"]}
HUB = [pytest.param(name, marks=pytest.mark.slow) for name in ("mimi", "encodec")]


@pytest.fixture
def codec(request, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    if request.param in MODELS:
        return hvdac.load(saved_model(MODELS[request.param]))
    published.small_hub_codec(request.param)
    return hvdac.load(request.param)


def clips_for(codec):
    hop = codec.module.hop_length * codec.module.frame_multiple
    lengths = [9 * hop + 1, 2, 3 * hop, 9 * hop + 1, 5 * hop - 7, 2 * hop + hop // 2]
    sound = np.stack([speech(3, channel) for channel in range(codec.channels)])
    return [sound[:, 999 * n :][:, :length] for n, length in enumerate(lengths)]


@pytest.mark.parametrize("codec", [*MODELS, *HUB], indirect=True)
def test_lists_and_padded_tensors_give_what_each_recording_gets_alone(codec):
    clips, rate = clips_for(codec), codec.sample_rate
    alone, together = [codec.encode(clip, rate) for clip in clips], codec.encode(clips, rate)
    lengths = [clip.shape[1] for clip in clips]
    padded = [np.pad(x, [(0, 0), (0, max(lengths) - x.shape[1])], constant_values=9) for x in clips]
    codes, frames = codec.encode_tensor(torch.tensor(np.stack(padded)), lengths)
    assert frames.tolist() == [len(one.codes) for one in alone]
    for one, other, row, count in zip(alone, together, codes, frames, strict=True):
        np.testing.assert_allclose(other.codes, one.codes, atol=1e-5)
        np.testing.assert_allclose(row[:count], one.codes, atol=1e-5)
        assert (one.gain, one.shape) == (other.gain, other.shape) and not row[count:].any()
        row[count:] = -100  # as a language model's padding may be

    wanted = [np.atleast_2d(codec.decode(one.codes)) for one in alone]
    by_tensor = [
        codec.decode_tensor(codes, frames),
        codec.decode_tensor(codec.latents(codes.clamp(0) if codec.bitrate else codes), frames),
    ]
    for number, audio in enumerate(codec.decode([one.codes for one in alone])):
        np.testing.assert_allclose(np.atleast_2d(audio), wanted[number], atol=1e-4)
        for row in (found[number] for found in by_tensor):
            np.testing.assert_allclose(row[:, : audio.shape[-1]], wanted[number], atol=1e-4)
            assert not row[:, audio.shape[-1] :].any()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_tensors_come_back_on_their_own_device():
    codec, found = hvdac.load(saved_model(CAUSAL_SPECTRAL)), {}
    audio = torch.tensor(clips_for(codec)[0])[None]
    for device in ("cpu", "cuda"):
        codes, frames = codec.encode_tensor(audio.to(device))
        found[device] = codec.decode_tensor(codec.latents(codes), frames)
        assert {one.device.type for one in (codes, frames, found[device])} == {device}
    torch.testing.assert_close(found["cuda"].cpu(), found["cpu"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("codec", ["dac", "stereo-vae", "stream", HUB[0]], indirect=True)
def test_latents_get_gradients_and_the_codec_none(codec):
    codes = codec.encode_tensor(torch.tensor(clips_for(codec)[0])[None].repeat(2, 1, 1))[0]
    latents = codec.latents(codes).requires_grad_()
    with torch.autocast("cpu"):
        audio = codec.decode_tensor(latents, [codes.shape[1], 4])
    audio.square().sum().backward()
    assert audio.dtype == torch.float32 and latents.grad[:, :4].any(2).all()
    assert not latents.grad[1, 4:].any()
    assert all(parameter.grad is None for parameter in codec.module.parameters())


@pytest.mark.parametrize("codec", ["snac"], indirect=True)
def test_tensors_that_do_not_fit_are_refused(codec):
    audio, codes = torch.zeros(2, 1, 160), torch.zeros(2, 8, 3, dtype=torch.long)
    for call, message in (
        (lambda: codec.encode_tensor(audio[:, 0]), r"as \[batch, 1, samples\]"),
        (lambda: codec.encode_tensor(audio, [160, 161]), "of 1 to 160 samples"),
        (lambda: codec.encode_tensor(audio / 0, keep_level=True), "not finite"),
        (lambda: codec.encode_tensor(audio + 9999, keep_level=True), "by 32768"),
        (lambda: codec.decode_tensor(codes + 16), "holds 0 to 15"),
        (lambda: codec.decode_tensor(codes, [8, 6]), "groups of 4"),
        (lambda: codec.decode_tensor(codes.float()), "or codes as integers"),
    ):
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.parametrize(("device", "budget"), [("cpu", 3), ("cuda", 32)])
def test_batches_stay_within_their_budget_and_long_recordings_go_alone(device, budget):
    seconds, seen = np.random.default_rng(0).uniform(0.1, 6, 600).tolist(), []

    def together(batch):
        seen.append(batch)
        return batch

    assert batching.in_batches(seconds, seconds, torch.device(device), together, abs) == seconds
    assert seen and all(max(batch) <= 4 and len(batch) * max(batch) <= budget for batch in seen)
    assert sum(len(x) * max(x) for x in seen) < 1.05 * sum(map(sum, seen))


@pytest.mark.slow
def test_tokenize_embed_and_evaluate_give_the_same_with_and_without_batches(weights, monkeypatch):
    for number, seconds in enumerate([0.5, 0.21, 4.1, 0.33, 0.01]):
        write(f"in/{number}.wav", speech(seconds, number))
    make_store("store", "in")
    published.small_teacher("whisper", 30)

    def results(name):
        hvdac.tokenize(weights, "store", track=f"codes-{name}").close()
        store = hvdac.embed("whisper", "store", track=f"states-{name}")
        tracks = [store.track(f"{x}-{name}", n) for x in ("codes", "states") for n in range(5)]
        return tracks, hvdac.evaluate(weights, "store", metrics=["mel_distance"])["mel_distance"]

    batched, score = results("batched")
    monkeypatch.setattr(batching, "_BATCH_SECONDS", {"cpu": 0})
    single, single_score = results("single")
    for one, other in zip(batched, single, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-3, rtol=2e-3)  # the states are float16
    assert score == pytest.approx(single_score, rel=1e-4)


def test_the_manuals_training_loop_runs(weights, store):
    shutil.copytree(store, "corpus")
    hvdac.tokenize(weights, "corpus", track="codes").close()
    page = (ROOT / "docs/python.md").read_text().split("## Inside a training loop")[1]
    names = {"hvdac": hvdac, "torch": torch, "codec": hvdac.load(weights)}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["latents"].grad.any()
