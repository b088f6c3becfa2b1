"""A new, streaming decoder for the codes of another codec."""

import json
import shutil
from pathlib import Path

import numpy as np
import published
import pytest
import soundfile
import torch
from families import CAUSAL_SPECTRAL, OPTIONS, saved_model
from support import MICRO, ROOT, cli, final_digest, make_store, saved, speech, write

import hvdac
from hvdac import UserError

SMALL = {"batch_size": 2, "steps": 2, "device": "cpu", "compile": False, "score": "mel_distance"}
SIZES = "model={width: 8, hop_width: 8, decoder_blocks: 1, hop_blocks: 1, mel_bands: 16}"
SHORT = "data.seconds=0.2", "data.valid_seconds=0.3", "data.valid_clips=1"
ORIGINAL = "original.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:.*a stream does not level")


def store_for(original, rate=None, codebooks=None, source_rate=None):
    codec = hvdac.load(original)
    rate = rate or codec.output_rate
    for number, seconds in enumerate([0.12, 0.7]):
        audio = speech(seconds * (source_rate or rate) / 16000, number)
        write(f"in/{number}.wav", np.stack([audio] * codec.channels, 1), source_rate or rate)
    make_store("store", "in", sample_rate=rate, channels="keep")
    hvdac.tokenize(original, "store", track="codes", codebooks=codebooks).close()
    return codec


def train(init=ORIGINAL, out="run", **settings):
    overrides = SIZES, *SHORT
    hvdac.train(
        "decoder-new", init=init, train="store", out=out, overrides=overrides, **SMALL | settings
    )
    return hvdac.load(out)


@pytest.mark.parametrize("family", [*OPTIONS, "dac", "stream", "example", "mimi", "encodec"])
@pytest.mark.slow
def test_it_takes_the_tokens_of_any_codec_and_streams_them(family, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    changes = OPTIONS | {"dac": [], "stream": CAUSAL_SPECTRAL}
    changes["example"] = ["model={type: 'fsq_codec:FsqCodec', width: 4}"]
    if family in changes:
        name = saved_model(changes[family], ORIGINAL)
    else:
        published.small_hub_codec(name := family)
    original, new = store_for(name), train(name)
    audio = np.stack([speech(0.4)] * original.channels)
    tokens = original.encode(audio, 16000)
    assert new.encode(audio, 16000).to_bytes() == tokens.to_bytes()
    assert new.decode(new.from_bytes(tokens.to_bytes())).shape == original.decode(tokens).shape
    stream, whole = new.stream(), new.decode(tokens.codes)
    played = np.concatenate([stream.decode(part) for part in np.array_split(tokens.codes, 5)], -1)
    assert np.linalg.norm(played - whole) < 1e-3 * np.linalg.norm(whole)
    assert new.module.config.original.has_codebooks == bool(original.codebook_sizes)


@torch.no_grad()
def test_its_vectors_are_the_codebooks_but_for_a_rotation_and_stay_so():
    original = store_for(saved_model([], ORIGINAL), codebooks=2).module
    new = train().module
    assert new.codebook_sizes == (16, 16)
    codes = torch.randint(16, (1, 2, 30))
    theirs = original.to_latents(codes)[0].T
    ours = new.vectors(codes + new.first_rows).sum(1)[0]
    distances = [torch.pdist(x) / torch.pdist(x).mean() for x in (theirs, ours)]
    torch.testing.assert_close(*distances, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_it_resumes_and_decodes_without_the_original_and_encodes_only_through_it(capsys):
    store_for(saved_model([], ORIGINAL))
    train(valid="store", allow_overlap=True, keep=3, save_every=1)
    shutil.copytree("run", "resumed")
    saved("resumed")[-1].path.unlink()
    train(out="resumed", valid="store", allow_overlap=True, keep=3, save_every=1)
    assert "Resum" in capsys.readouterr().err and final_digest("run") == final_digest("resumed")
    cli(capsys, "encode", ORIGINAL, "in", "--out", "coded")
    scores = hvdac.evaluate(["run", ORIGINAL], "store", metrics=["si_sdr"])["models"]
    assert scores["run"]["info"]["encoder"] == scores[ORIGINAL]["info"]["encoder"]

    hvdac.export("run", "new.safetensors")
    assert str(Path.cwd()).encode() not in Path("new.safetensors").read_bytes()
    assert hvdac.load("new.safetensors").encode(speech(0.1), 16000).codes.size
    shutil.move(ORIGINAL, "moved.safetensors")
    train("moved.safetensors", valid="store", allow_overlap=True, steps=3)
    assert "--original" in cli(capsys, "export", "new.safetensors", "--out=a.onnx", status=2).err
    cli(capsys, "decode", "new.safetensors", "coded", "--out", "out")
    assert len([*Path("out").iterdir()]) == 2
    facts = json.loads(cli(capsys, "info", "new.safetensors", "--json").out)
    assert facts["encoder"]["parameters"] is None and facts["decoder"]["flops_per_second"]
    with pytest.raises(UserError, match=r"original cannot be loaded.*--original PATH"):
        hvdac.load("new.safetensors").encode(speech(0.1), 16000)
    saved_model([], ORIGINAL, seed=1)
    with pytest.raises(UserError, match="is not the codec whose codes"):
        hvdac.load("new.safetensors").encode(speech(0.1), 16000)
    cli(capsys, "export", "new.safetensors", "--original=moved.safetensors", "--out=b.safetensors")
    cli(capsys, "encode", "b.safetensors", "in", "--out", "again")
    assert Path("again/1.hvc").read_bytes() == Path("coded/1.hvc").read_bytes()
    with pytest.raises(UserError, match="Only this codec's decoder streams"):
        hvdac.load("b.safetensors").stream().encode(speech(0.1))


@pytest.mark.parametrize("source_rate", [16000, 32000])
def test_it_writes_the_stores_rate_and_says_if_the_audio_lacks_that_band(source_rate, capsys):
    store_for(saved_model([], ORIGINAL), 32000, source_rate=source_rate)
    new = train()
    assert ("no sound above 8 kHz" in capsys.readouterr().err) == (source_rate == 16000)
    assert new.decode(new.encode(speech(0.5), 16000)).shape == (16000,)


def test_it_needs_an_original_and_its_codes():
    saved_model([], ORIGINAL)
    write("in/a.wav", speech(0.5))
    make_store("store", "in")
    with pytest.raises(UserError, match="Name that with --init"):
        train(init=None)
    with pytest.raises(UserError, match="hvdac features tokenize original"):
        train()


def test_it_takes_the_first_codebooks_of_a_run_that_trains_on(capsys):
    write("in/a.wav", speech(0.5))
    first = {
        "train": make_store("first", "in"),
        "out": "first-run",
        "phases": {"reconstruction": None},
    }
    hvdac.train(MICRO, steps=1, **first)
    original = store_for("first-run", codebooks=1)
    hvdac.tokenize("first-run", "store", "tokens").close()
    cli(capsys, "encode", "first-run", "in/1.wav", "--out", "coded")
    new, tokens = train("first-run"), original.encode(audio := soundfile.read("in/1.wav")[0], 16000)
    hvdac.tokenize("first-run", "store", track="all").close()
    with pytest.raises(UserError, match="several tracks"):
        train("first-run", "other")
    hvdac.train(MICRO, steps=2, **first)

    wanted = new.decode(new.encode(audio, 16000))
    assert tokens.codes.shape[1] == 3 and np.array_equal(new.decode(tokens), wanted)
    for source in ("tokens", "coded"):
        cli(capsys, "decode", "run", source, "--out", f"from-{source}")
        found = soundfile.read(next(Path(f"from-{source}").rglob("1.wav")))[0]
        np.testing.assert_allclose(found, wanted, 0, 1e-5)
