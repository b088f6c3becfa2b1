"""Each score beside its reference, and `hvdac evaluate`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import scipy.stats
import torch
from audiotools import AudioSignal
from dac import DAC
from dac.nn import loss
from support import cli, make_store, mpirun, run, voice, write

from hvdac import Store
from hvdac.audio.loudness import loudness
from hvdac.codec.levels import StoredInput
from hvdac.scores.table import SCORES
from hvdac.workflows.benchmarking.stock import stock_mel_distance


def syllables(rate):
    samples = voice(3, rate)
    return samples * (np.sin(2 * np.pi * 1.5 * np.arange(len(samples)) / rate) > -0.5)


def pair(rate):
    real = syllables(rate)
    noise = np.random.default_rng(1).normal(size=len(real)).astype(np.float32)
    return 0.7 * real + 0.01 * noise + 0.002, real


def signals(rate, *arrays):
    return [AudioSignal(torch.from_numpy(array)[None, None], rate) for array in arrays]


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("rate", [16000, 44100])
def test_the_distances_and_si_sdr_are_the_packages(rate):
    fake, real = pair(rate)
    wanted = {
        "mel_distance": stock_mel_distance()(*signals(rate, fake, real)),
        "stft_distance": loss.MultiScaleSTFTLoss()(*signals(rate, fake, real)),
        "si_sdr": -loss.SISDRLoss()(*signals(rate, real, fake)),
    }
    for name, value in wanted.items():
        assert SCORES[name].load()(fake, real, rate) == pytest.approx(float(value), rel=1e-4), name
    assert (
        10 < SCORES["si_sdr"].load()(fake, real, rate) < SCORES["si_sdr"].load()(real, real, rate)
    )


@pytest.mark.slow
def test_the_perceptual_scores_are_their_librarys_at_its_own_rate():
    import pesq
    import pystoi
    import visqol

    def at(rate):
        return [scipy.signal.resample_poly(x, rate, 44100, window=("kaiser", 9)) for x in given]

    fake, real = pair(44100)
    given, meter = (real.astype(float), fake.astype(float)), visqol.VisqolApi()
    meter.create(mode="audio")
    wanted = {
        "stoi": pystoi.stoi(*at(10000), 10000),
        "pesq": pesq.pesq(16000, *at(16000), "wb"),
        "visqol": meter.measure_from_arrays(*at(48000), 48000).moslqo,
    }
    for name, value in wanted.items():
        found = SCORES[name].load()(fake, real, 44100)
        assert found == pytest.approx(value, rel=0.02), name
        assert found < SCORES[name].load()(real, real, 44100)


@torch.no_grad()
@pytest.mark.slow
def test_a_store_by_group_and_codebooks_alone_and_on_ranks(weights, capsys):
    write("talk/=1+1.wav", syllables(16000)[:19990])
    write("talk/click.wav", voice(0.01))
    write("hum/a.wav", voice(0.3))
    store = make_store("store", "talk", "hum")
    command = ["evaluate", weights, store, "--metric", "mel_distance", "--metric", "stoi"]
    found = json.loads(cli(capsys, *command, "--json", "--csv", "out/scores.csv").out)
    assert found["unscored"] == {"mel_distance": 1, "stoi": 2} and found["recordings"] == 3
    assert found["groups"]["hum"]["stoi"] is None
    assert {k: one["bitrate"] for k, one in found["codebooks"].items()} == {
        "1": 3200,
        "2": 6400,
        "3": 9600,
    }

    model, opened = DAC.load(weights).eval(), Store(store)
    real = opened.audio(0) * StoredInput(opened, 0, 1).gain(-16)
    assert loudness(real, 16000) == pytest.approx(-16, abs=0.2)
    outputs = {k: model(torch.from_numpy(real)[None, None], n_quantizers=k) for k in (1, 3)}
    rows = list(csv.DictReader(Path("out/scores.csv").read_text().splitlines()))
    assert len(rows) == 9 and rows[0]["id"] == "'=1+1.wav" and rows[3]["mel_distance"] == ""
    for kept, output in outputs.items():
        wanted = SCORES["mel_distance"].load()(output["audio"][0, 0].numpy(), real, 16000)
        talk = found["codebooks"][str(kept)]["groups"]["talk"]
        assert talk["mel_distance"] == pytest.approx(wanted, rel=1e-4)
        assert float(rows[kept - 1]["mel_distance"]) == talk["mel_distance"]
    bits = [scipy.stats.entropy(np.bincount(codes), base=2) for codes in outputs[3]["codes"][0]]
    assert talk["bitrate_efficiency"] == pytest.approx(np.mean(bits) / 4, abs=0.01)

    assert "not in the means: mel_distance 1, stoi 2" in cli(capsys, *command).out
    said = run(*mpirun(2), "hvdac", *command, "--json")
    assert [json.loads(line) for line in said.splitlines() if line.startswith("{")] == [found]


def test_mistakes_are_named(weights, store, capsys):
    Path("slow").mkdir()
    for arguments, message in [
        ((weights, store, "--codebooks", 4), "has 3 codebooks"),
        ((weights, store, "--csv", "slow"), "is a folder"),
        ((weights, store, "--checkpoint", "best"), "is not a run's folder"),
        (("opus:1", store), "5 to 256 kbit/s"),
        (("opus:6", "opus:6", store), "only once"),
        (("opus:6", store, "--save"), "no model is one"),
        (("opus:6", store, "--plot", "a.txt"), "is no picture"),
        (("decoded:slow", store), "0 files for 0.wav"),
        ((store, store), "holds no checkpoint"),
    ]:
        assert message in cli(capsys, "evaluate", *arguments, status=2).err
