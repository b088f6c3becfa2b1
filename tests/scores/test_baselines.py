"""Opus, transformers' other codecs and folders of decoded files, beside a trained codec."""

import json
from pathlib import Path

import numpy as np
import published
import pytest
import scipy.signal
import soundfile
import soxr
import torch
from support import cli, make_store, voice, write

import hvdac
from hvdac.codec.systems import Opus, Piece

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100])
def test_opus_is_aligned_and_spends_about_its_bitrate(rate):
    noise = np.random.default_rng(0).normal(0, 0.1, 2 * rate + 7).astype(np.float32)
    coded = Opus("64").code(Piece(noise, 1, 0, 0), rate)
    assert len(coded.audio[None]) == len(noise)
    assert scipy.signal.correlate(coded.audio[None], noise).argmax() == len(noise) - 1
    assert coded.bits[None] / 2 == pytest.approx(64000, rel=0.25)


def test_opus_keeps_the_waveform_of_speech_at_a_low_bitrate(shared):
    path = shared / "audio/valid/librispeech-train-clean/103-1240-0000.flac"
    real = soundfile.read(path, 80000, dtype="float32")[0]
    fake = Opus("6").code(Piece(real, 1, 0, 0), 16000).audio[None]
    assert abs(scipy.signal.correlate(fake, real).argmax() - (len(real) - 1)) <= 1
    assert hvdac.score(fake, real, 16000, metrics=["si_sdr"])["si_sdr"] > 1


def test_several_systems_give_one_table_and_one_plot(weights, capsys):
    for name, pitch in (("a/one", 110), ("two", 170), ("three", 230)):
        write(f"talk/{name}.wav", voice(0.6, pitch=pitch))
        write(f"theirs/{name}.flac", soxr.resample(voice(0.6, pitch=pitch), 16000, 48000), 48000)
    models, store = ("opus:6", weights, "decoded:theirs"), make_store("store", "talk")
    command = "evaluate", *models, store, "--metric", "si_sdr"
    found = json.loads(cli(capsys, *command, "--json", "--plot", "rd.svg").out)
    opus, ours, theirs = found["models"].values()
    assert theirs["si_sdr"] > 25 > opus["si_sdr"] > ours["si_sdr"]
    assert theirs["bitrate"] is None and 4000 < opus["bitrate"] < 8000
    gain = found["differences"]["decoded:theirs"]["si_sdr"]
    assert gain["mean"] == pytest.approx(theirs["si_sdr"] - opus["si_sdr"])
    assert 0 < gain["interval"][0] < gain["mean"] < gain["interval"][1]
    assert "opus:6" in Path("rd.svg").read_text()
    table = cli(capsys, *command).out
    assert all(str(model) in table for model in models) and "minus opus:6" in table

    write("theirs/two.flac", voice(2))
    assert "lasts 2.00 s" in cli(capsys, *command, status=2).err


def test_the_papers_protocol_takes_ten_seconds_and_forgives_the_level():
    write("talk/a.wav", voice(12))
    write("quieter/a.wav", voice(12) * 0.85, subtype="FLOAT")
    arguments = "decoded:quieter", make_store("store", "talk")
    whole = hvdac.evaluate(*arguments, metrics=["mel_distance"])
    paper = hvdac.evaluate(*arguments, metrics=["mel_distance"], protocol="paper", csv="rows.csv")
    assert (
        whole["mel_distance"] > 0.4 and paper["mel_distance"] < 0.1
    )  # too small a gain to be clear
    assert ",10.0," in Path("rows.csv").read_text()


@pytest.mark.parametrize("name", ["kyutai/mimi", "encodec"])
@torch.no_grad()
def test_a_codec_of_transformers_is_scored_and_tokenizes_at_its_own_rate(name):
    from transformers import AutoModel

    if name == "encodec":
        published.small_hub_codec(name)
    write("talk/a.wav", voice(0.8))
    store = make_store("store", "talk")
    tokens = hvdac.tokenize(name, store, "codes", keep_level=True)
    audio = soxr.resample(hvdac.Store(store).audio(0), 16000, 24000)
    options = {"bandwidth": 3.0} if name == "encodec" else {}
    theirs = AutoModel.from_pretrained(name).encode(torch.from_numpy(audio)[None, None], **options)
    wanted = theirs.audio_codes.squeeze().T.numpy()
    assert tokens.codes(0).shape == wanted.shape and len(np.unique(wanted)) > 4
    assert np.mean(tokens.codes(0)[:, :4] == wanted[:, :4]) > 0.95

    found = hvdac.evaluate(name, store, metrics=["mel_distance"], codebooks=[2, 4])
    assert found["bitrate"] == (3000 if name == "encodec" else 550)
    if name != "encodec":  # whose weights are random
        assert found["mel_distance"] < found["codebooks"]["2"]["mel_distance"]
