"""`--branch` carries on from another run's checkpoint, with changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import LIGHT, MICRO, TOY, cli, final_digest, final_state, losses, saved, sets

import hvdac
from hvdac.engine import checkpoints
from hvdac.sampling.sampler import Excerpts

OPTIONS = *LIGHT, "optimizer.type=muon", "average=0.9", "codebooks.revive_after=2", "batch_size=2"
OPTIONS += "phases.reconstruction=1", "data.valid_clips=1", "valid_every=2", "keep=9"


def train(store, out, *changes, **arguments):
    overrides = [*OPTIONS, *changes]
    return hvdac.train(MICRO, train=store, valid=store, out=out, overrides=overrides, **arguments)


@pytest.fixture(scope="module")
def parent(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "<b>parent"
    train(store, folder)
    return folder


@pytest.mark.slow
def test_with_nothing_changed_a_branch_is_its_parent_and_says_where_it_came_from(
    store, parent, capsys
):
    shutil.copytree(parent, copy := Path("<b>copy"))
    train(store, "child", branch=copy, checkpoint=2, steps=3)
    shutil.rmtree(copy)  # a branch that has begun needs its parent no more
    train(store, "child", branch=copy, checkpoint=2)
    assert final_digest("child") == final_digest(parent)
    assert losses("child") == losses(parent)[2:]
    assert saved("child")[0].step == 2

    train(store, "grandchild", "optimizer.learning_rate=1e-3", branch="child", steps=5)
    train(store, "grandchild", "optimizer.learning_rate=1e-3", steps=6)  # nor the flag
    lineage = json.loads(cli(capsys, "status", "grandchild", "--json").out)["lineage"]
    assert [(Path(one["run"]).name, one["step"], one["changed"]) for one in lineage] == [
        ("<b>copy", 2, ["steps"]),
        ("child", 4, ["optimizer.learning_rate", "steps"]),
    ]
    line = f"Branched from step 4 of {Path.cwd()}/child, changing optimizer.learning_rate, steps."
    assert line in cli(capsys, "status", "grandchild").out
    cli(capsys, "report", "grandchild")
    page = Path("grandchild/report.html").read_text()
    assert line in page and "&lt;b&gt;copy" in page and "<b>copy" not in page
    assert "child at step 4" in cli(capsys, "compare", "child", "grandchild").out


def test_another_batch_size_carries_on_with_the_next_example(store, parent, monkeypatch):
    drawn, batch = [], Excerpts.batch
    monkeypatch.setattr(Excerpts, "batch", lambda self, at: drawn.append(at) or batch(self, at))
    train(store, "child", "batch_size=3", branch=parent, steps=5)
    assert drawn[0] == range(8, 11)
    drawn.clear()
    train(store, "grandchild", "batch_size=1", branch="child", steps=6)
    assert drawn[0] == range(11, 12)


def test_a_branch_may_change_its_losses_stores_discriminator_and_frozen_parts(store, words, parent):
    loss = "loss={stft: 1, own: {type: 'own_parts:Distilled', weight: 1}}"
    changes = loss, "discriminator.stft.channels=3", "freeze=[encoder]"
    train(words, "child", *changes, branch=parent, steps=5)
    before, start, end = final_state(parent), final_state("child", "4"), final_state("child")
    kept = [name for name in start if name.startswith("generator") and "losses." not in name]
    kept = [name for name in kept if "encoder" not in name]
    assert len(kept) > 50 and all(np.array_equal(start[name], before[name]) for name in kept)
    assert (before["discriminator_adamw/updates"], end["discriminator_adamw/updates"]) == (3, 1)
    encoder = "generator/encoder.block.0.weight_v"
    ema = encoder.replace("/", "_adamw/average/")  # which gave the parent's codes
    assert np.array_equal(end[encoder], before[ema]) and (before[ema] != before[encoder]).any()

    train(store, "thawed", branch="child", steps=6)
    assert np.array_equal(final_state("thawed", "5")[ema], end[encoder])


def test_a_branch_of_a_fine_tuned_run_needs_no_init(store, weights):
    shutil.copy(weights, "start.pth")
    changes = "phases.discriminator=1", "freeze=[encoder]", "model.n_codebooks=3"
    train(store, "tuned", *changes, init="start.pth", steps=3)
    Path("start.pth").unlink()
    train(store, "child", *changes, branch="tuned", checkpoint=2, steps=3)
    assert final_digest("child") == final_digest("tuned")
    with pytest.raises(hvdac.UserError, match=r"model\.n_codebooks is 2, but the checkpoint has 3"):
        train(store, "other", "model.n_codebooks=2", branch="tuned", steps=9)


def test_a_branch_of_a_fine_tuned_run_never_silently_drops_a_setting(store, weights, capsys):
    train(store, "tuned", "data.loudness=-20", init=weights, steps=1)
    shared = {"train": store, "out": "child", "branch": "tuned", "steps": 2, "overrides": OPTIONS}
    with pytest.raises(hvdac.UserError, match=r"model\.causal is True, but the checkpoint has"):
        hvdac.train({"base": str(MICRO), "model": {"type": "rvq", "causal": True}}, **shared)
    hvdac.train({"base": str(MICRO), "model": {"n_codebooks": 2}}, **shared)
    said = capsys.readouterr().err
    assert "that of the checkpoint, and not the config's: n_codebooks 3" in said
    assert "The checkpoint was trained at -20" in said


def test_any_task_can_branch(store, capsys):
    command = "train", TOY, "--train", store, "--steps", 4, *sets(keep=9, save_every=1), "--out"
    cli(capsys, *command, "parent")
    cli(capsys, *command, "child", "--branch", saved("parent")[2].path)
    assert final_digest("child") == final_digest("parent")


def test_a_branch_that_was_killed_before_its_first_save_starts_again(store, parent):
    train(store, "child", branch=parent, checkpoint=2, steps=3)
    shutil.rmtree("child/checkpoints")
    with pytest.raises(hvdac.UserError, match="its checkpoints are gone"):
        train(store, "child", branch=parent, checkpoint=2, steps=3)
    log = Path("child/metrics.jsonl")
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    assert train(store, "child", branch=parent, checkpoint=2, steps=3).finished


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        (["model.decoder_dim=32"], {}, r"cannot change model\.decoder_dim, which is 16"),
        (["optimizer.type=adamw"], {}, r"cannot change optimizer\.type"),
        ([], {"steps": 4}, "--steps counts from step 0"),
        (["batch_size=3"], {"steps": None, "epochs": 9}, "no whole epochs"),
        ([], {"checkpoint": 3}, "no checkpoint '3'"),
        ([], {"branch": "nowhere"}, "nowhere does not exist"),
        ([], {"branch": None, "checkpoint": "best"}, "Give --branch too"),
    ],
)
def test_what_a_branch_refuses(store, parent, changes, arguments, message):
    with pytest.raises(hvdac.UserError, match=message):
        train(store, "child", *changes, **{"branch": parent, "steps": 9} | arguments)
    assert not Path("child").exists()


def test_other_runs_and_changed_resumes_are_refused(store, parent, weights):
    before = [checkpoints.read(one.path).step for one in saved(parent)]
    with pytest.raises(hvdac.UserError, match="did not branch from step 4"):
        train(store, parent, branch=parent, steps=9)
    with pytest.raises(hvdac.UserError, match=r"(?s)learning_rate.*also add --branch"):
        train(store, parent, "optimizer.learning_rate=1")
    with pytest.raises(hvdac.UserError, match="cannot change --init"):
        train(store, "child", branch=parent, init=weights, steps=9)
    with pytest.raises(hvdac.UserError, match="is no run of the task"):
        hvdac.train(TOY, train=store, out="child", branch=parent)
    assert [one.step for one in saved(parent)] == before
