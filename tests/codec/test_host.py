"""The Python API among its neighbours: their arrays, and the host program's torch settings."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from families import SMALL, saved_by_owner
from support import LIGHT, MICRO, cli, losses, make_store, run, stock_model, voice, write

import hvdac
from hvdac import UserError
from hvdac.torchkit import settings

PRECISIONS = """
import sys, numpy as np, torch, hvdac
from hvdac.torchkit.settings import _LEVELS, _read
backends, audio, seen = torch.backends, np.sin(np.arange(900) / 9), []
codec = hvdac.load(sys.argv[1])
codec.module.encoder.register_forward_hook(lambda *_: seen.append(_read()))
wanted = codec.encode(audio, 16000).codes
backends.fp32_precision = "ieee"
assert backends.cudnn.conv.fp32_precision == "ieee"  # it still follows, as if never touched
for statement in [
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.mkldnn.conv.fp32_precision = 'bf16'; backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.cudnn.allow_tf32 = False",
]:
    exec(statement)
    before = _read()
    assert np.array_equal(codec.encode(audio, 16000).codes, wanted), statement
    assert set(seen[-1].levels.values()) == {"ieee"} and _read() == before, statement
"""


@pytest.mark.slow
def test_coding_is_in_full_precision_whatever_the_host_has_set(weights):
    if not settings._HAS_LEVELS:
        pytest.skip("this torch has no fp32_precision")
    run(sys.executable, "-c", PRECISIONS, weights)  # by itself, since torch cannot undo these


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_no_result_depends_on_the_hosts_dtype_device_autocast_or_gradients(store):
    def results(out):
        causal = "model={type: rvq, causal: true}", "data.loudness_range=[-30, -12]"
        hvdac.train(MICRO, train=store, out=out, steps=1, overrides=[*LIGHT, *causal])
        codec = hvdac.load(hvdac.export(out, f"{out}.safetensors"))
        decoded, stream = codec.decode(codec.encode(voice(0.2), 16000)), codec.stream()
        found = [decoded.tolist(), stream.decode(stream.encode(voice(0.2))).tolist(), losses(out)]
        found.append(hvdac.score(decoded, voice(0.2), 16000, metrics=["mel_distance"]))
        return [*found, hvdac.evaluate(out, store, metrics=["mel_distance"], limit=1)], codec

    wanted, _ = results("plain")
    autocast = torch.autocast("cpu", torch.bfloat16)
    with default_dtype(torch.float64), torch.device("meta"), autocast, torch.inference_mode():
        found, codec = results("odd")
        assert torch.empty(1).is_meta and torch.get_default_dtype() == torch.float64
        assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    assert found == wanted
    assert codec.decode(codec.encode(voice(0.2), 16000)).tolist() == wanted[0]


def test_blocks_that_end_out_of_order_leave_the_hosts_settings():
    with default_dtype(torch.float64):
        first, second = settings.default_settings(), settings.default_settings(tf32=False)
        for block in (first, second):
            block.__enter__()
        first.__exit__(None, None, None)
        assert torch.get_default_dtype() == torch.float32
        second.__exit__(None, None, None)
        assert torch.get_default_dtype() == torch.float64


@torch.no_grad()
def test_codes_with_their_codebooks_first_are_refused_until_the_layout_is_given():
    model = stock_model(n_codebooks=32)
    model.save("weights.pth", package=False)
    codec, audio = hvdac.load("weights.pth"), torch.from_numpy(voice(1))[None, None]
    for codebooks, frames in ((8, 25), (32, 25), (32, 50), (1, 9)):
        codes = model.encode(audio[..., : 20 * frames], codebooks)[1]
        with pytest.raises(UserError, match=r"look swapped.*layout='codebooks_first'"):
            codec.decode(codes)
        (found,) = codec.decode(codes, layout="codebooks_first")
        assert len(found) == 20 * frames
        np.testing.assert_array_equal(found, codec.decode(codes[0].T, layout="frames_first"))
    assert len(codec.decode(np.zeros((5, 32), int))) == len(codec.decode(np.zeros((5, 2), int)))


@torch.no_grad()
def test_snacs_own_levels_are_decoded_and_audio_on_the_scale_of_integers_is_refused(capsys):
    theirs, folder = saved_by_owner("snac", SMALL["snac"])
    codec, audio = hvdac.load(folder), voice(0.1)
    levels, tokens = theirs.encode(torch.from_numpy(audio)[None, None]), codec.encode(audio, 16000)
    wanted = codec.decode(tokens.codes)
    for given in ([one[0].tolist() for one in levels], tuple(one[0] for one in levels)):
        np.testing.assert_array_equal(codec.decode(given), wanted)
    for batch in (levels, [one.tolist() for one in levels]):
        np.testing.assert_array_equal(codec.decode(batch), [wanted])
    np.testing.assert_allclose(codec.decode([levels, levels]), [[wanted], [wanted]], 0, 1e-6)
    np.testing.assert_allclose(codec.decode([given, given]), [wanted, wanted], 0, 1e-6)
    with pytest.raises(UserError, match="cover the same frames"):
        codec.decode([levels[0][0], levels[1][0], levels[2][0, 1:]])

    with pytest.raises(UserError, match="divide those of 16 bits by 32768"):
        codec.encode(audio * 32768, 16000)
    write("in/loud.wav", audio * 32768, subtype="FLOAT")
    for command in (
        ("features", "tokenize", folder, make_store("store", "in"), "--out", "codes"),
        ("evaluate", folder, "store", "--metric", "si_sdr"),
        ("reconstruct", folder, "in", "--out", "out"),
    ):
        assert "loud.wav" in cli(capsys, *command, status=2).err


def test_what_neighbours_hand_over_is_taken_or_refused_with_what_to_pass(weights):
    from audiotools import AudioSignal

    codec, audio = hvdac.load(weights), voice(0.1)
    tokens = codec.encode(audio, 16000)
    tensor = torch.from_numpy(audio).requires_grad_()
    for given, rate in (
        (audio.tolist(), 16000.0),
        (tensor, np.int32(16000)),
        (audio, torch.tensor(16000)),
    ):
        np.testing.assert_array_equal(codec.encode(given, rate).codes, tokens.codes)
    assert codec.encode(audio * 32768, 16000).gain == pytest.approx(tokens.gain / 32768, rel=1e-3)
    for call, message in [
        (lambda: codec.encode(audio * 1e30, 16000), "from -1 to 1"),
        (lambda: codec.encode(audio.astype(float) * 1e300, 16000), "from -1 to 1"),
        (lambda: codec.encode(audio * 32768, 16000, keep_level=True), "from -1 to 1"),
        (lambda: codec.encode("speech.wav", 16000), r"a str\. Give .*soundfile\.read"),
        (lambda: codec.encode((audio, 16000), 16000), "a int"),
        (lambda: codec.encode({"array": audio}, 16000), "a dict"),
        (lambda: codec.encode(AudioSignal(audio, 16000), 16000), "audio_data"),
        (lambda: codec.encode(audio, None), "in Hz"),
        (lambda: codec.decode({"audio_codes": tokens.codes}), "audio_codes"),
        (lambda: codec.decode(None), "NoneType"),
        (lambda: codec.decode([[1, 2], [3]]), "differ in length"),
        (lambda: codec.decode(tokens, codebooks=1.5), "Give 1 to 3"),
        (lambda: codec.decode(tokens.codes, layout="BTK"), "frames_first"),
        (lambda: hvdac.score(audio * 32768, audio * 32768, 16000), "from -1 to 1"),
        (lambda: hvdac.evaluate(weights, [audio]), "A store is given as a list"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.slow
def test_loading_and_using_a_codec_imports_neither_horovod_nor_mpi(store):
    hvdac.train(MICRO, train=store, out="run", steps=1, overrides=LIGHT)
    code = """
import sys, numpy as np, hvdac
codec = hvdac.load("run")
codec.decode(codec.encode(np.ones(800, np.float32) / 9, 16000))
print([name for name in ("horovod", "mpi4py", "hvdac.tasks.codec.task") if name in sys.modules])
"""
    assert run(sys.executable, "-c", code).splitlines()[-1] == "[]"
