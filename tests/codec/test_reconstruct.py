from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from dac import DAC
from support import as_ours, cli, voice, write

from hvdac.audio.loudness import loudness
from hvdac.codec import inference


@pytest.fixture
def model():
    torch.manual_seed(0)
    return DAC(2, [2, 4, 5], None, 16, [5, 4, 2], 2, 16, sample_rate=16000).eval()


@torch.no_grad()
def test_chunks_equal_one_whole_pass(model, monkeypatch):
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.3)
    samples = voice(1.234)
    whole = model(torch.from_numpy(samples)[None, None])["audio"][0, 0].numpy()
    ours = as_ours(model)
    chunks = inference.codes_in_chunks(ours, np.array_split(samples, 5))
    found = np.concatenate([*inference.audio_in_chunks(ours, chunks)])
    np.testing.assert_allclose(found[: len(whole)], whole, atol=1e-6)


def test_audio_keeps_its_rate_channels_length_and_level(model, capsys, tmp_path):
    model.save("weights.pth", package=False)
    stereo = np.stack([voice(1.003, 22050), 0.1 * voice(1.003, 22050, 300)], 1)
    write("in/song.flac", stereo, 22050)
    write("in/click.wav", voice(0.001, 8000), 8000)
    cli(capsys, "reconstruct", "weights.pth", "in/song.flac", "in/click.wav", "--out", "out")
    found, rate = soundfile.read("out/song.wav")
    assert (found.shape, rate) == (stereo.shape, 22050)
    for ours, theirs in zip(found.T, stereo.T, strict=True):
        assert loudness(ours, rate) == pytest.approx(loudness(theirs, rate), abs=1)
    assert soundfile.info("out/click.wav").frames == 8
    said = cli(capsys, "reconstruct", "weights.pth", "in/click.wav", "--out", "in", status=2).err
    assert "is an input" in said


def test_a_folder_keeps_its_tree_and_fewer_codebooks_change_the_sound(weights, capsys):
    for name in ("in/a/take.flac", "in/b/take.wav"):
        write(name, voice(0.2))
    Path("in/notes.txt").write_text("not audio")
    cli(capsys, "reconstruct", weights, "in", "--out", "all")
    cli(capsys, "reconstruct", weights, "in", "--out", "one", "--codebooks", 1)
    assert sorted(map(str, Path("all").rglob("*.*"))) == ["all/a/take.wav", "all/b/take.wav"]
    assert not np.allclose(*(soundfile.read(f"{out}/a/take.wav")[0] for out in ("all", "one")))
    for flags, message in [
        (("--out", "in/out"), "among the inputs"),
        (("--out", "out", "--codebooks", 4), "has 3 codebooks"),
    ]:
        assert message in cli(capsys, "reconstruct", weights, "in", *flags, status=2).err


def test_a_stale_table_in_a_folder_gets_a_warning_and_the_audio_is_still_coded(weights, capsys):
    write("in/here.wav", voice(0.2))
    Path("in/metadata.csv").write_text("file_name,text\nhere.wav,one\ngone.wav,two\n")
    said = cli(capsys, "reconstruct", weights, "in", "--out", "out").err
    assert "gone.wav is skipped: there is no such file" in said
    assert [path.name for path in Path("out").iterdir()] == ["here.wav"]
