"""ONNX graphs of every family, run by a program that has only onnxruntime and NumPy."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import published
import pytest
import torch
from families import CAUSAL_SPECTRAL, OPTIONS, saved_model
from support import ROOT, cli, make_store, run, speech, write

import hvdac
from hvdac.formats.original import encoder_of

SPECTRAL = (
    "model={type: spectral, stft_hop: 64, mel_bands: 16, width: 8, encoder_blocks: 1,"
    " decoder_blocks: 1, codebook_size: 16}"
)
CAUSAL = {
    "causal-spectral": CAUSAL_SPECTRAL,
    "causal-fsq": OPTIONS["causal-fsq"],
    "causal-snac": [
        "model={type: rvq, causal: true, depthwise: true, noise: true, codebook_strides: [4, 2, 1]}"
    ],
    "causal-channelwise": [*OPTIONS["channelwise"], "model.causal=true"],
}
MODELS = CAUSAL | {name: OPTIONS[name] for name in ("snac", "stereo-vae")}
MODELS |= {"dac": [], "spectral": [SPECTRAL], "griffin-lim": [SPECTRAL, "model.griffin_lim=2"]}
MODELS |= {"example": ["model={type: 'fsq_codec:FsqCodec', width: 4}"]}
pytestmark = pytest.mark.slow


def new_decoder(init="causal-snac.st", out="new.st", rate=16000):
    write("in/a.wav", speech(0.5))
    store = hvdac.tokenize(init, make_store(f"store-{rate}", "in", sample_rate=rate), track="codes")
    sizes = "model={width: 8, hop_width: 8, mel_bands: 16}", "data.seconds=0.2", "batch_size=1"
    hvdac.train(
        "decoder-new", init=init, train=store, out=out, steps=1, overrides=sizes, compile=False
    )


@torch.no_grad()
def test_every_family_gives_one_pass_at_any_batch_and_length_and_in_ragged_chunks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    wanted = {}
    for name in (*MODELS, "new"):
        saved_model(MODELS[name], f"{name}.st") if name in MODELS else new_decoder()
        hvdac.export(f"{name}.st", name, format="onnx")
        codec = hvdac.load(f"{name}.st")
        audio = np.stack([[speech(0.231, n + c) for c in range(codec.channels)] for n in range(3)])
        module = encoder_of(codec.module)
        missing = -audio.shape[2] % (module.hop_length * module.frame_multiple)
        codes = module.encode(torch.nn.functional.pad(torch.tensor(audio), (0, missing))).mT.numpy()
        np.save(f"{name}/audio", audio), np.save(f"{name}/codes", codes)
        wanted[name] = codes, np.stack([*map(np.atleast_2d, codec.decode(codes))])
        inputs = onnxruntime.InferenceSession(f"{name}/decoder.onnx").get_inputs()
        assert (len(inputs) > 1) == (name in (*CAUSAL, "new")) and inputs[0].name == "codes"
    run(sys.executable, ROOT / "tests/formats/stream_onnx.py", *wanted)
    for name, (codes, audio) in wanted.items():
        np.testing.assert_allclose(np.load(f"{name}/found-audio.npy"), audio, 0, 1e-4, err_msg=name)
        found = np.load(f"{name}/found-codes.npy")
        assert (found.dtype, found.shape) == (codes.dtype, codes.shape), name
        np.testing.assert_allclose(found, codes, 0, 1e-4, err_msg=name)

    published.small_hub_codec("encodec")
    new_decoder("encodec", "for-encodec", 24000)
    hvdac.export("for-encodec", "dac", format="onnx")
    assert [path.name for path in Path("dac").glob("*.onnx")] == ["decoder.onnx"]
    cards = [Path(name, "README.md").read_text() for name in ("dac", "new")]
    assert ["Only its decoder" in card for card in cards] == [True, False]


def test_the_metadata_has_the_level_and_the_rates_and_only_an_export_is_replaced(weights, capsys):
    for _ in range(2):
        said = cli(capsys, "export", weights, "--format=onnx", "--out=graphs").err
    assert "bring audio to -16 LUFS" in said
    found = onnxruntime.InferenceSession("graphs/encoder.onnx").get_modelmeta().custom_metadata_map
    assert [json.loads(found[key]) for key in ("loudness", "sample_rate")] == [-16, 16000]
    Path("graphs/decoder.onnx").write_text("mine")
    assert (
        "left as it is"
        in cli(capsys, "export", weights, "--format=onnx", "--out=graphs", status=2).err
    )


def test_a_trained_codec_with_griffin_lim_exports_and_holds_its_fourier_matrices_once(store):
    sizes = "model={width: 16, encoder_blocks: 1, decoder_blocks: 1}", "batch_size=2"
    hvdac.train("tiny-spectral", train=store, out="run", steps=20, overrides=sizes, compile=False)
    hvdac.export("run", "graphs", format="onnx")
    assert Path("graphs/decoder.onnx").stat().st_size < 4e6  # each of two takes 1 MB
    codes = (codec := hvdac.load("run")).encode(speech(1), 16000).codes
    [audio] = onnxruntime.InferenceSession("graphs/decoder.onnx").run(None, {"codes": codes[None]})
    assert np.linalg.norm(audio[0, 0] - codec.decode(codes)) < 0.05 * np.linalg.norm(audio)


@pytest.mark.parametrize("name", ["FixedLength", "Sorted"])
def test_a_graph_that_computes_something_else_is_not_kept(name):
    with pytest.raises(hvdac.UserError, match="Nothing was exported"):
        hvdac.export(saved_model([f"model.type=own_parts:{name}"]), "graphs", format="onnx")
    assert not Path("graphs").exists()


def test_the_manuals_program_streams_a_file():
    model = saved_model([*CAUSAL_SPECTRAL, "model={stft_hop: 128, stride: 5}"])
    hvdac.export(model, "graphs", format="onnx")
    write("speech.wav", audio := speech(0.5), subtype="FLOAT")
    program = (ROOT / "docs/deploying.md").read_text().split("```python")[-1].split("```")[0]
    assert len(program.strip().splitlines()) < 20
    exec(program, found := {})
    wanted = (codec := hvdac.load(model)).decode(codec.encode(audio, 16000))
    np.testing.assert_allclose(found["audio"][0, 0, : len(audio)], wanted, 0, 1e-4)
