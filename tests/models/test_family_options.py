"""Every option of the convolutional codec, from a store to tokens, audio, scores and a report."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from families import CAUSAL_SPECTRAL, OPTIONS, duet, enlivened
from support import (
    LIGHT,
    MICRO,
    cli,
    finished_excerpts,
    logged,
    make_store,
    make_task,
    voice,
    write,
)

import hvdac
from hvdac import Store, TrainedCodec
from hvdac.audio.loudness import loudness
from hvdac.codec import inference
from hvdac.config.loading import load_config
from hvdac.engine.checkpoints import digest
from hvdac.formats.load import load_weights
from hvdac.models.losses import MelLoss
from hvdac.models.quantizer import ScalarQuantizer
from hvdac.sampling.sampler import Clips, Sampling

pytestmark = pytest.mark.slow

CAUSAL = {
    "dac": ["model={type: rvq, causal: true}"],
    "snac": [
        "model={type: rvq, causal: true, depthwise: true, noise: true, encoder_head: snac,"
        " codebook_strides: [4, 2, 1]}"
    ],
    "stereo-vae": [*OPTIONS["stereo-vae"], "model.causal=true"],
    "fsq": OPTIONS["causal-fsq"],
    "channelwise": [*OPTIONS["channelwise"], "model.causal=true"],
    "spectral": CAUSAL_SPECTRAL,
}


def random_codec(changes):
    torch.manual_seed(0)
    module = enlivened(load_config(MICRO, changes).settings.codec_part().build())
    if (
        getattr(module.config, "encoder_head", None) == "voxcpm"
    ):  # so that FSQ's levels are all reached
        module.encoder.block[-1].weight_g.data *= 100
    return TrainedCodec(module.eval(), (-36.0, -10.0))


def in_one_pass(codec, audio):
    with inference.evaluating(codec.module):
        codes = codec.module.encode(torch.from_numpy(np.atleast_2d(audio))[None])
        return codes[0].T.numpy(), codec.module.decode(codes)[0].squeeze(0).numpy()


def sound_for(codec, seconds):
    audio = duet(seconds, rate=codec.sample_rate)
    return audio if codec.channels == 2 else audio[0]


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_step_trains_every_parameter_and_can_be_replayed(option, precision, stereo_store):
    changes = *LIGHT, *OPTIONS[option], "batch_size=2", f"precision={precision}"
    states = []
    for fast in (False, True):
        task = make_task(stereo_store, *changes, f"fast_step={fast}")
        for step in range(3):
            assert not task.train_batch(step, task.batch(step))["skipped"].total
        assert all(parameter.grad.any() for parameter in task.generator.parameters())
        states.append(digest(task.state()))
    assert states[0] == states[1]


@pytest.mark.parametrize("option", OPTIONS)
def test_the_gpus_fused_kernels_take_the_same_step(option, stereo_store):
    found = []
    for fused in (False, True):
        task = make_task(stereo_store, *OPTIONS[option], "batch_size=1", "phases.reconstruction=9")
        task.use_fused_kernels(fused)
        task.train_batch(0, task.batch(0))
        found.append(torch.cat([one.grad.flatten() for one in task.generator.parameters()]))
    assert (found[1] - found[0]).norm() < 0.02 * found[0].norm()


@pytest.mark.parametrize("option", OPTIONS)
def test_long_audio_in_chunks_gives_one_pass(option, monkeypatch):
    codec = random_codec(OPTIONS[option])
    audio = sound_for(codec, 1)
    codes, decoded = in_one_pass(codec, audio)
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.11)
    assert codec.module.receptive_field() < 0.2 * codec.sample_rate and len(np.unique(codes)) > 5
    with inference.evaluating(codec.module):
        chunks = inference.codes_in_chunks(codec.module, np.array_split(audio, 7, -1))
        np.testing.assert_allclose(np.concatenate([*chunks]), codes, atol=1e-5)
    np.testing.assert_allclose(codec.decode(codes), decoded, atol=1e-5)


@pytest.mark.parametrize(
    ("option", "bitrate", "shown"),
    [("snac", 5600, "1,400"), ("stereo-vae", None, "latent dim"), ("causal-fsq", 3457.5, "800")],
)
def test_every_command_takes_it(option, bitrate, shown, stereo_store, capsys):
    stores = {"train": stereo_store, "valid": stereo_store}
    hvdac.train(MICRO, **stores, out="run", steps=2, overrides=[*LIGHT, *OPTIONS[option]])
    codec, source = hvdac.load("run"), Store(stereo_store)
    assert codec.bitrate == (bitrate and pytest.approx(bitrate, rel=1e-4)) and "frames/s" in repr(
        codec
    )
    assert ("valid/stereo_error" in logged("run")[-1]) == (codec.channels == 2)

    tokens = hvdac.tokenize("run", stereo_store, "codes")
    cli(capsys, "decode", "run", "codes", "--out", "decoded")
    for number in (0, 3):
        audio = source.audio(number, mono=codec.channels == 1)
        own = codec.encode(audio, 16000)
        np.testing.assert_allclose(own.codes, tokens.codes(number), atol=1e-5)
        assert (
            own.codes.dtype == tokens.codes(number).dtype == (np.int64 if bitrate else np.float32)
        )
        written, rate = soundfile.read(next(Path("decoded").rglob(source.recording(number).id)))
        assert rate == 16000 and written.T.shape == (2, audio.shape[-1])[2 - codec.channels :]
        np.testing.assert_allclose(written.T, codec.decode(own), atol=1e-4)

    flags = "--metric=stoi", "--metric=stereo_error", "--json", "--save", "--plot=plot.svg"
    scores = json.loads(cli(capsys, "evaluate", "run", "opus:6", stereo_store, *flags).out)
    assert scores["models"]["run"]["bitrate"] == (bitrate and pytest.approx(bitrate, rel=1e-4))
    assert all(one["stereo_error"] > 0 for one in scores["models"].values())
    cli(capsys, "report", "run")
    assert shown in Path("run/report.html").read_text()
    cli(capsys, "compare", "run", "--out", "page.html")
    cli(capsys, "reconstruct", "run", source.recording(0).path, "--out", "again")
    assert soundfile.read("again/0.wav")[0].shape == (source.lengths[0], 2)


def test_codes_that_a_decoder_cannot_take_are_refused():
    snac, vae = random_codec(OPTIONS["snac"]), random_codec(OPTIONS["stereo-vae"])
    for call, message in (
        (lambda: snac.decode(np.zeros((6, 3), int)), "groups of 4"),
        (lambda: snac.decode(np.arange(12).reshape(4, 3)), "Repeat each of its codes 4 times"),
        (lambda: vae.decode(np.zeros((6, 4), int)), "finite floats"),
        (lambda: vae.decode(np.zeros((6, 4)), codebooks=2), "no codebooks"),
        (lambda: vae.encode(np.zeros((6, 999)), 16000), "6 channels"),
        (snac.stream, "looks ahead"),
    ):
        with pytest.raises(hvdac.UserError, match=message):
            call()


def test_fsq_numbers_every_combination_of_levels_and_passes_the_gradient_through():
    quantizer, latents = ScalarQuantizer([4, 3]), torch.randn(1, 4, 2000, requires_grad=True)
    rounded, codes = quantizer(latents)
    assert codes.shape == (1, 2, 2000) and codes.unique().tolist() == list(range(12))
    torch.testing.assert_close(quantizer.decode(codes), rounded)
    assert (rounded - latents.tanh()).abs().amax((0, 2)).tolist() == pytest.approx(
        [1 / 3, 1 / 2] * 2, abs=0.01
    )
    torch.testing.assert_close(
        torch.autograd.grad(rounded.sum(), latents)[0], 1 - latents.tanh() ** 2
    )


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("seed", range(3))
def test_a_stream_in_chunks_of_any_sizes_gives_one_pass(name, seed):
    codec, random = random_codec(CAUSAL[name]), np.random.default_rng(seed)
    stream, audio = codec.stream(), sound_for(codec, 0.2)
    audio[..., -7:] = 0  # which `flush` puts back
    codes, decoded = in_one_pass(codec, audio)

    def chunks(values, axis):
        cuts = random.integers(0, values.shape[axis], 40)
        return np.split(values, np.sort([0, 1, *cuts]), axis)  # some are empty

    found = np.concatenate([*map(stream.encode, chunks(audio[..., :-7], -1)), stream.flush()])
    assert found.dtype == codes.dtype and len(np.unique(codes)) > 5 and not len(stream.flush())
    np.testing.assert_allclose(found, codes, atol=1e-5)
    played = np.concatenate([*map(stream.decode, chunks(codes, 0))], -1)
    # Rounding in a pitch moves the pulses, and those of random weights are as steep as can be.
    np.testing.assert_allclose(played, decoded, atol=1e-4 if name == "spectral" else 1e-5)


@pytest.mark.parametrize("name", CAUSAL)
def test_no_output_depends_on_input_beyond_the_latency(name):
    codec = random_codec(CAUSAL[name])
    audio, latency = sound_for(codec, 0.2), codec.stream().latency
    assert codec.module.latency() == latency
    decoded = in_one_pass(codec, audio)[1]
    for start in (800, 800 + latency // 2, 800 + latency - 1):
        other = audio.copy()
        other[..., start:] = np.random.default_rng(0).normal(0, 0.5, other[..., start:].shape)
        changed = np.atleast_2d(in_one_pass(codec, other)[1] != decoded).any(0)
        assert changed.any()
        assert changed.argmax() * codec.sample_rate / codec.output_rate > start - latency


@pytest.mark.parametrize("name", ["snac", "spectral"])
def test_a_streams_memory_does_not_grow(name):
    import gc

    def held():
        tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor)
        return sum(one.untyped_storage().nbytes() for one in tensors)

    stream, sizes = random_codec(CAUSAL[name]).stream(), []
    for repeats in (2, 30):
        for _ in range(repeats):
            stream.decode(stream.encode(voice(0.02)))
        gc.collect()
        sizes.append(held())
    assert sizes[0] == sizes[1]


def test_both_channels_are_levelled_and_shifted_together():
    write("in/panned.wav", np.outer(voice(2), [1, 0.25]), subtype="FLOAT")
    store = Store(make_store("store", "in", channels="keep"))
    excerpts = finished_excerpts(store, Sampling(seconds=0.6), range(4), stereo=True)
    for audio in (*excerpts, Clips(store, Sampling(), 2048, stereo=True)[0]):
        np.testing.assert_allclose(audio[1], 0.25 * audio[0], atol=1e-4)
        assert loudness(audio, 16000) == pytest.approx(-16, abs=0.1)
        assert loudness(audio[0], 16000) == pytest.approx(-16 - 10 * np.log10(1 + 1 / 16), abs=0.1)


def test_a_channelwise_codec_keeps_left_and_right_apart_and_treats_them_alike():
    codec = random_codec([*OPTIONS["stereo-vae"], "model.channelwise=true", "model.noise=true"])
    left, right = duet(1)
    decoded = in_one_pass(codec, np.stack([left, right]))[1]
    swapped = in_one_pass(codec, np.stack([right, left]))[1]
    alone = in_one_pass(codec, np.stack([left, 0 * right]))[1]
    np.testing.assert_allclose(swapped, decoded[::-1], atol=1e-5)
    np.testing.assert_allclose(alone[0], decoded[0], atol=1e-5)
    assert np.abs(alone[1] - decoded[1]).max() > 1e-3


@pytest.mark.parametrize(
    ("change", "cure"), [("audio_channels=1", "audio_channels to 2"), ("latent_dim=5", "even")]
)
def test_channelwise_needs_two_channels_and_latents_that_halve(change, cure):
    with pytest.raises(hvdac.UserError, match=cure):
        load_config(MICRO, [*OPTIONS["channelwise"], f"model.{change}"])


def test_weights_that_mix_the_channels_do_not_undo_a_channelwise_preset(stereo_store):
    mixed = *LIGHT, "model={type: rvq, audio_channels: 2}"
    hvdac.train(MICRO, train=stereo_store, out="mixed", steps=1, overrides=mixed)
    with pytest.raises(hvdac.UserError, match=r"model\.channelwise is True"):
        hvdac.train("tiny-stereo", train=stereo_store, out="run", steps=1, init="mixed")


def test_a_stereo_codec_refuses_a_store_that_is_not_stereo(store):
    write("surround/a.wav", np.outer(voice(1), np.ones(6)))
    surround = make_store("six", "surround", channels="keep")
    for wrong, message in ((store, "--channels keep"), (surround, r"a\.wav in six has 6 channels")):
        with pytest.raises(hvdac.UserError, match=message):
            make_task(wrong, *OPTIONS["stereo-vae"])


def test_the_loss_and_the_score_hear_both_the_place_and_the_width():
    source, loss = voice(1), MelLoss(MelLoss.Config(), 16000)
    real = np.stack([source, 0.5 * source])

    def judged(fake):
        output, batch = (torch.from_numpy(one.copy())[None] for one in (fake, real))
        batch = hvdac.Batch(batch, {}, [], None, None, None)
        error = hvdac.score(fake, real, 16000, metrics=["stereo_error"])["stereo_error"]
        return float(loss(hvdac.CodecOutput(output, None), batch)), error

    assert judged(real) == (0, 0) and judged(3 * real)[1] == pytest.approx(0, abs=1e-3)
    # Left is 6.02 dB above right, and mid 9.54 dB above side. Each change turns one of those round.
    swapped, inverted = judged(real[::-1]), judged(real * np.float32([[1], [-1]]))
    assert (swapped[1], inverted[1]) == pytest.approx((6.02, 9.54), abs=0.01)
    assert swapped[0] > 1 and inverted[0] > 1


def test_a_range_of_loudness_is_drawn_by_position_and_then_nothing_is_levelled(store):
    sampling = Sampling(seconds=0.6, loudness_range=(-40, -20), shift_phase=False)
    levels = [loudness(x, 16000) for x in finished_excerpts(Store(store), sampling, range(40))]
    assert -40.1 < min(levels) < -36 and -24 < max(levels) < -19.9
    assert loudness(finished_excerpts(Store(store), sampling, [7])[0], 16000) == pytest.approx(
        levels[7]
    )

    ranged = {"data": {"loudness_range": [-40, -20]}}
    hvdac.train(MICRO, train=store, out="run", steps=1, overrides=LIGHT, **ranged)
    hvdac.export("run", "weights.pth")
    for steps in (1, 2):  # the second resumes
        hvdac.train(
            MICRO, train=store, out="tuned", steps=steps, init="weights.pth", overrides=LIGHT
        )
    assert load_weights("tuned").loudness == (-40, -20)
    assert hvdac.load("tuned").encode(0.01 * voice(1), 16000).gain == 1
    assert (hvdac.tokenize("tuned", store, "codes").column("gain") == 1).all()


def test_old_tokens_get_a_decoder_of_a_higher_rate(weights, corpus, store, capsys):
    hvdac.tokenize(weights, store, "codes")
    higher = {"type": "rvq", "output_rate": 48000, "decoder_rates": [5, 4, 3]}
    settings = {"init": weights, "partial_init": True, "freeze": ["encoder", "quantizer"]}
    settings |= {"model": higher, "out": "run", "steps": 2, "phases": {"discriminator": 0}}
    with pytest.raises(hvdac.UserError, match="writes 48000 Hz"):
        hvdac.train(MICRO, train=store, **settings)
    wide = make_store("wide", corpus / "high", sample_rate=48000)
    hvdac.train(MICRO, train=wide, overrides=LIGHT, **settings)

    cli(capsys, "decode", "run", "codes", "--out", "decoded")
    shortest = min(map(soundfile.info, Path("decoded").rglob("*.wav")), key=lambda one: one.frames)
    assert (shortest.samplerate, shortest.frames) == (48000, 9600)
    old, new = hvdac.load(weights), hvdac.load("run")
    tokens = new.encode(voice(1), 16000)
    np.testing.assert_array_equal(tokens.codes, old.encode(voice(1), 16000).codes)
    assert new.decode(tokens).shape == (48000,)


def test_a_causal_model_from_a_dac_needs_partial_init_and_keeps_its_own_loudness(weights, store):
    own = {"model": {"type": "rvq", "causal": True}, "data": {"loudness_range": [-36, -10]}}
    config, settings = {"base": str(MICRO)} | own, {"out": "run", "steps": 1, "init": weights}
    with pytest.raises(hvdac.UserError, match=r"model\.causal is True.*--partial-init"):
        hvdac.train(config, train=store, **settings)
    hvdac.train(config, train=store, partial_init=True, overrides=LIGHT, **settings)
    assert hvdac.load("run").loudness is None and hvdac.load("run").stream().latency == 20
    assert load_config(config, ["data.loudness=-20"]).settings.data.level_rule() == -20
