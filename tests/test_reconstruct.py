import numpy as np
import pytest
import soundfile
import torch
from dac import DAC
from support import cli, voice, write

from hvdac.data.loudness import loudness
from hvdac.tasks.codec import inference
from hvdac.tasks.codec.generator import reconstruct
from hvdac.torchkit.kernels.layers import Layers


@pytest.fixture
def model():
    torch.manual_seed(0)
    return DAC(2, [2, 4, 5], None, 16, [5, 4, 2], 2, 16, sample_rate=16000).eval()


@torch.no_grad()
def test_chunks_equal_one_whole_pass(model, monkeypatch):
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.3)
    samples = voice(1.234)
    whole = reconstruct(Layers(), model, torch.from_numpy(samples)[None])[0][0].numpy()
    np.testing.assert_allclose(inference.round_trip(model, samples), whole, atol=1e-6)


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
    assert "over an input" in said
