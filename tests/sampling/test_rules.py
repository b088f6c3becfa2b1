"""The defaults that have changed: a new run takes them, and a run that has begun keeps its own."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import (
    LIGHT,
    MICRO,
    cli,
    final_digest,
    final_state,
    logged,
    losses,
    make_store,
    make_task,
    saved,
    speech,
    write,
)

import hvdac
from hvdac import Store
from hvdac.engine import checkpoints
from hvdac.models.dac.discriminator import DacDiscriminator
from hvdac.sampling.mix import Mix
from hvdac.sampling.sampler import Clips, Sampling
from hvdac.tasks.codec import validation


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """One group has a long recording, with a long pause, among short ones. The other is even."""
    folder = tmp_path_factory.mktemp("lopsided")
    talk = np.tile(speech(2), 30)
    talk[16000 * 20 : 16000 * 40] = 0
    write(folder / "uneven/long.wav", talk)
    for seed in range(4):
        write(folder / f"uneven/short{seed}.wav", speech(0.5, seed))
        write(folder / f"even/{seed}.wav", speech(0.5 + 0.2 * seed, seed))
    return make_store(folder / "store", folder / "uneven", folder / "even")


def test_only_a_lopsided_group_is_drawn_by_duration(lopsided):
    mix = Mix([Store(lopsided)], {}, 0, Sampling().by)
    drawn = Counter(mix[position][1] for position in range(800))
    assert drawn[0] / 400 == pytest.approx(60 / 62, abs=0.03)
    assert [drawn[number] for number in range(5, 9)] == [100] * 4
    assert "Drawn by duration: uneven." in str(make_task(lopsided, *LIGHT))


def test_one_long_recording_among_many_short_ones_is_lopsided():
    """The short ones are then drawn about rightly, and the long one far too rarely."""
    for number in range(60):
        write(f"in/{number}.wav", speech(0.5))
    write("in/long.wav", np.tile(speech(2), 6))
    mix = Mix([Store(make_store("store", "in"))], {}, 0, Sampling().by)
    drawn = Counter(mix[position][1] for position in range(1000))
    assert drawn[60] / 1000 == pytest.approx(12 / 42, abs=0.04)


def test_the_earlier_rule_gives_the_clips_of_release_0_2_0(lopsided):
    sizes = {"valid_clips": 8, "valid_seconds": 0.6, "loudness_range": (-30, -12)}
    clips = Clips(Store(lopsided), Sampling(**sizes, valid_by="recording"), 2048)
    assert list(clips.recordings) == [3, 8, 2, 7, 1, 5, 0, 6]
    wanted = [0.0023, 0.00087, -0.00464, 0.03725, -0.04487, -0.02742, -0.05736, 0.09606]
    assert [clips[number][1000] for number in range(8)] == pytest.approx(wanted, abs=1e-5)


@given(st.integers(1, 40), st.sampled_from([0.9, 1.0]))
def test_validation_fills_its_clips_from_a_long_recording_without_overlap_or_pauses(
    lopsided, count, seconds
):
    clips = Clips(Store(lopsided), Sampling(valid_clips=count, valid_seconds=seconds), 2048)
    assert len(clips) == count
    draws = map(clips._draw, clips._parts)
    starts = np.sort([draw.start for draw in draws if draw.recording == 0]) / 16000
    assert (np.diff(starts) >= seconds).all() and not ((starts > 20) & (starts < 39)).any()
    assert sum(number >= 5 for number in clips.recordings) == min(count // 2, 4)


def test_validation_scores_at_one_level(store, monkeypatch):
    def flawed(codec, clip, rate, settings, codes):  # whose result is the same at any level
        fake = clip * (1 + 0.5 * np.sin(np.arange(len(clip), dtype=np.float32)))
        return dict.fromkeys(settings, fake), at_bitrates(codec, clip, rate, settings)[1]

    def score(*changes):
        return float(make_task(store, *LIGHT, *changes).evaluate()["mel_distance"].total)

    at_bitrates = validation.at_bitrates
    monkeypatch.setattr(validation, "at_bitrates", flawed)
    assert score("data.loudness=-60") == pytest.approx(score(), rel=1e-3)
    assert score("data.loudness=-60", "data.valid_by=recording") < 0.99 * score()


@pytest.mark.parametrize(
    "lacking", [["data.valid_by"], ["data.valid_by", "data.by", "fp32_stages"]]
)
@pytest.mark.slow
def test_a_run_of_an_earlier_release_and_its_branches_keep_their_rules(lacking, lopsided, capsys):
    def train(out, *changes, **more):
        overrides = [*LIGHT, "data.valid_clips=12", "precision=bf16", *changes]
        hvdac.train(MICRO, train=lopsided, valid=lopsided, out=out, overrides=overrides, **more)
        return losses(out)[-1], logged(out)[-1]["valid/mel_distance"]

    old = "data={by: recording, valid_by: recording}", f"fp32_stages={int(len(lacking) == 1)}"
    wanted = train("whole", *old, steps=3)
    train("run", *old, steps=1)
    for one in saved("run"):  # releases 0.2.0 and 0.1.0 knew no such settings
        checkpoint = checkpoints.read(one.path)
        for key in lacking:
            del checkpoint.definition[key]
        checkpoints.write(one.path, checkpoint)
    assert train("branch", branch="run", steps=3) == wanted
    assert checkpoints.peek(Path("branch")).definition["--branch"][0]["changed"] == ["steps"]
    assert "data.valid_by=recording, which is kept" in capsys.readouterr().err
    assert "data." not in cli(capsys, "compare", "run", "whole").out
    train("run", steps=2)
    assert train("run", steps=3) == wanted != train("new", steps=3)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["by"] == "recording"


def test_a_run_with_no_adversarial_phase_has_no_discriminator_and_a_branch_adds_one(
    store, monkeypatch, capsys
):
    def train(out, *changes, **more):
        hvdac.train(MICRO, train=store, out=out, overrides=changes, **more)
        return [name for name in final_state(out) if name.startswith("discriminator")]

    with monkeypatch.context() as patch:
        patch.setattr(DacDiscriminator, "__init__", None)
        assert train("run", "phases.reconstruction=null", steps=2) == ["discriminator"]  # settings
        train("bare", "phases.reconstruction=null", "discriminator.fft_sizes=[]", steps=2)
        assert len(train("tuned", "phases.reconstruction=null", init="run", steps=1)) == 1
    assert losses("bare") == losses("run")
    assert len(train("branch", "phases.reconstruction=2", branch="run", steps=3)) > 9
    train("whole", "phases.reconstruction=2", steps=3)
    assert final_digest("branch") == final_digest("whole")
    assert len(train("back", "phases.reconstruction=null", branch="whole", steps=4)) == 1
    said = cli(capsys, "config", MICRO, "--set", "discriminator.fft_sizes=[]", status=2).err
    assert "phases.reconstruction to null" in said
