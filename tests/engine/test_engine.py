"""The loop and the run folder, in one process, with the NumPy task."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import (
    HVDAC,
    TOY,
    Job,
    cli,
    final_digest,
    flip_a_byte,
    logged,
    losses,
    make_store,
    run,
    saved,
    sets,
    tmpfs,
    wait_until,
)
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from toy import Toy

from hvdac import Context, Mean, Schedule, Store, Trainer, UserError
from hvdac.cluster.protocol import OneProcess
from hvdac.engine import checkpoints
from hvdac.engine.trainer import Outcome


@pytest.fixture
def train(store, capsys):
    def train(*arguments, out="run", status=0):
        stores = [] if "--train" in arguments else ["--train", store, "--valid", store]
        return cli(capsys, "train", TOY, *stores, "--out", out, *arguments, status=status).err

    return train


def toy(store, scores=None):
    context = Context(cluster=OneProcess(), train=[Store(store)], batch_size=4)
    task = Toy(Toy.Config(), context)
    if scores:
        task.evaluate = lambda: {"error": Mean(scores[task.step])}
    return task


def steps(run_folder="run"):
    return [one.step for one in saved(run_folder)]


@pytest.mark.slow
def test_the_engine_trains_a_numpy_task_without_torch(store):
    code = (
        "import sys; from hvdac.cli.main import run; status = run(); "
        "assert not {'torch', 'dac', 'mpi4py'} & set(sys.modules); sys.exit(status)"
    )
    run(sys.executable, "-c", code, "train", TOY, "--train", store, "--out", "run", "--steps", 200)
    found = [loss for _, loss in losses("run")]
    assert len(found) == 200 and np.mean(found[-20:]) < 0.1 * np.mean(found[:5])


def test_a_resumed_run_is_the_unbroken_one_and_logs_no_step_twice(train):
    train(out="unbroken")
    train("--steps", 8, "--save-every", 5)
    saved("run")[-1].path.unlink()  # as if it was killed after logging step 8, and before saving
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"step": 9, "lo')
    assert "Resuming from step 5" in train("--save-every", 3)
    assert losses("run") == losses("unbroken")
    assert final_digest("run") == final_digest("unbroken")
    files = sorted(Path("run/tensorboard").iterdir())
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    assert [event.step for event in events if event.HasField("summary")] == list(range(13))


def test_a_finished_run_is_left_as_it_is(train):
    train()
    before = losses("run"), [(one.path, one.path.stat().st_mtime_ns) for one in saved("run")]
    assert "Finished at step 12" in train()
    assert before == (losses("run"), [(s.path, s.path.stat().st_mtime_ns) for s in saved("run")])


def test_it_keeps_the_last_the_best_and_the_milestones(store, capsys):
    scores = [5, 4, 3, 3.5, 1.25, 2, 2, 2, 2, 2, 2]
    schedule = Schedule(steps=10, valid_every=1, save_every=1, keep=2, milestones={"early": 2})
    Trainer(toy(store, scores), "run", schedule).run()
    assert [one.path.name.removesuffix(".safetensors") for one in saved("run")] == [
        "step-00000002.milestone-early",
        "step-00000004.best-1.2500",
        "step-00000009",
        "step-00000010",
    ]
    status = json.loads(cli(capsys, "status", "run", "--json").out)
    assert (status["state"], status["step"], len(status["checkpoints"])) == ("finished", 10, 4)
    assert (status["best"]["step"], status["best"]["score"]) == (4, 1.25)
    assert "1.2500 at step 4" in cli(capsys, "status", "run").out
    assert checkpoints.Checkpoints(Path("run")).find("early").step == 2


def test_it_saves_every_ten_minutes_and_stops_at_the_time_limit(store):
    task = toy(store)
    schedule = Schedule(steps=100, keep=9, max_time=25 * 60)
    outcome = Trainer(task, "run", schedule, clock=lambda: 60.0 * task.step).run()
    assert outcome == Outcome(25, False)
    assert steps() == [0, 10, 20, 25]


def test_epochs_end_with_a_validation_and_a_checkpoint(train):
    train("--epochs", 3, "--valid-every", 99, *sets(keep=9))
    assert steps() == [0, 5, 10, 15]
    assert [line["step"] for line in logged("run") if "valid/error" in line] == [5, 10, 15]


def test_patience_survives_a_resume_and_ends_the_run_for_good(store):
    scores = [5, 4, 4, float("nan"), 4.5, 1]
    for limit, wanted in ((2, 2), (5, 4), (5, 4)):
        schedule = Schedule(steps=limit, valid_every=1, patience=3)
        assert Trainer(toy(store, scores), "run", schedule).run() == Outcome(wanted, True)
    assert checkpoints.Checkpoints(Path("run")).best().step == 1


def test_the_test_store_scores_the_best_checkpoint(train, store):
    train("--test", store)
    best = checkpoints.Checkpoints(Path("run")).best()
    found = json.loads(Path("run/test.json").read_text())
    assert found == {"step": best.step, "error": pytest.approx(best.best, abs=1e-4)}


def test_training_goes_on_while_a_checkpoint_of_its_own_step_is_written(store, monkeypatch):
    Trainer(toy(store), "short", Schedule(steps=3)).run()
    task, write, later = toy(store), checkpoints.write, []

    def slow_write(path, checkpoint):
        if checkpoint.step == 3:
            wait_until(lambda: task.step == 5)
            later.append(path)
        write(path, checkpoint)

    monkeypatch.setattr(checkpoints, "write", slow_write)
    Trainer(task, "run", Schedule(steps=5, save_every=3)).run()
    assert checkpoints.digest(checkpoints.read(*later).state) == final_digest("short")


@pytest.mark.parametrize("damage", ["data", "header", "key", "cut", "empty"])
def test_a_damaged_checkpoint_is_named_and_set_aside(train, damage):
    train(out="unbroken")
    train("--steps", 6, "--save-every", 1)
    newest = saved("run")[-1].path
    if damage in ("data", "header"):
        flip_a_byte(newest, 0.99 if damage == "data" else 0.2)
    elif damage == "key":  # which leaves the header valid JSON
        newest.write_bytes(newest.read_bytes().replace(b'\\"digest\\"', b'\\"digesu\\"', 1))
    else:
        newest.write_bytes(newest.read_bytes()[: -9 if damage == "cut" else 0])
    said = train()
    assert f"{newest} is damaged" in said and "Resuming from step 5" in said
    assert newest.with_name(newest.name + ".damaged").exists()
    assert losses("run") == losses("unbroken")


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_the_checkpoint_of_another_trainer_is_left_as_it_is(train, metadata):
    theirs = Path("run/checkpoints/step-100.safetensors")
    theirs.parent.mkdir(parents=True)
    safetensors.numpy.save_file({"weight": np.ones(3)}, theirs, metadata)
    assert f"{theirs} is not a checkpoint of hvdac" in train(status=2)
    assert list(theirs.parent.iterdir()) == [theirs]


def test_a_start_removes_only_its_own_temporary_files(train):
    own, *others = paths = [
        Path("run", name) for name in (".a.hvdac.partial", ".a.partial", ".b.hvdac.partial/c")
    ]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("some work")
    train()
    assert not own.exists() and all(path.exists() for path in others)


def test_with_no_good_checkpoint_it_never_starts_over(train):
    train("--steps", 4)
    for one in saved("run"):
        flip_a_byte(one.path, 0.99)
    for _ in range(2):
        assert "Every checkpoint" in train(status=2)
    shutil.rmtree("run/checkpoints")
    assert "checkpoints are gone" in train(status=2)
    assert len(logged("run")) == 4


def test_a_checkpoint_is_plain_safetensors_and_keeps_every_kind_of_value(tmp_path):
    arrays = {
        "bytes": np.arange(3, dtype=np.uint8),
        "scalar": np.array(2.5, np.float32),
        "flags": np.array([True, False]),
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "empty": np.zeros((0, 2), np.int64),
    }
    state = arrays | {"plain": {"a": [1, "é", None]}}
    checkpoints.write(tmp_path / "c", checkpoints.Checkpoint(7, {"seed": 1}, {}, state))
    np.testing.assert_equal(safetensors.numpy.load_file("c"), arrays)
    np.testing.assert_equal(checkpoints.read(tmp_path / "c").state, state)


def test_a_later_format_is_refused_and_left_alone(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 2)
        train()
    assert "Upgrade hvdac" in train(status=2)
    assert steps()[-1] == 12


def test_what_defines_a_run_cannot_change(train, store, corpus):
    train("--steps", 4)
    assert "seed: 0 in the run, 1 now" in train(*sets(seed=1), status=2)
    assert "batch_size: 7 in the run, 8 now" in train("--batch-size", 8, status=2)
    assert "rate: 0.5 in the run, 0.1 now" in train(*sets(rate=0.1), status=2)
    other = make_store("other", corpus / "low")
    assert "--train:" in train("--train", other, "--valid", store, status=2)
    assert "--valid:" in train("--train", store, "--valid", other, status=2)
    assert len(logged("run")) == 4
    moved = shutil.copytree(store, "moved")
    assert "Resuming" in train(
        "--train", moved, "--valid", moved, "--micro-batch", 2, "--log-every", 3
    )


def test_a_skipped_update_is_named_and_a_streak_stops_the_run(train, monkeypatch):
    monkeypatch.setenv("FAULT", "poison:0:3")
    said = train("--log-every", 12, out="once")
    assert said.count("was skipped") == 1 and "examples of update 3" in said
    monkeypatch.setenv("FAULT", "poison:0:5-99")
    assert "3 updates in a row" in train("--save-every", 4, *sets(max_skips=3), status=2)
    assert steps()[-1] == 4


def test_a_streak_never_pushes_out_the_last_good_checkpoint(train, monkeypatch):
    monkeypatch.setenv("FAULT", "poison:0:5-99")
    train("--valid-every", 99, "--save-every", 1, *sets(max_skips=6, keep=1), status=2)
    assert steps()[-1] == 4


@pytest.mark.slow
def test_one_job_a_folder_and_stop(train, store, capsys):
    command = [*HVDAC, "train", TOY, "--train", store, "--valid", store, "--out", "run"]
    with Job(*command, env={"HOLD": "4"}) as job:
        job.wait_for("held")
        assert "Another job is writing" in train(status=2)
        status = json.loads(cli(capsys, "status", "run", "--json").out)
        assert status["state"] == "running" and status["eta_seconds"] > 0
        cli(capsys, "stop", "run")
        Path("release").touch()
        assert job.wait() == 75
    assert "stopped" in cli(capsys, "status", "run").out
    assert "Stopped by `hvdac stop`" in run(*HVDAC, "logs", "run", "-n", 1)
    Path("release").unlink()
    with Job(*command, env={"HOLD": "6"}) as job:
        job.wait_for("held")
    assert "failed" in cli(capsys, "status", "run").out
    assert "No job is training" in cli(capsys, "stop", "run", status=2).err
    train("--steps", steps()[-1] + 1)  # the killed job's lock is gone with it


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
@pytest.mark.slow
def test_a_signal_saves_and_stops(store, name):
    command = [*HVDAC, "train", TOY, "--train", store, "--out", "run"]
    assert f"Stopped by {name} at step 3" in run(*command, env={"FAULT": f"{name}:0:3"}, status=75)
    assert steps()[-1] == 3


@pytest.mark.slow
def test_a_disk_that_is_or_gets_full(train, tmp_path, monkeypatch):
    train(*sets(ballast=250_000), out="unbroken")
    with tmpfs(tmp_path / "small", "8m") as disk:
        assert "too full" in train(*sets(ballast=1_000_000), out=disk / "large", status=2)
        train("--steps", 4, *sets(ballast=250_000), out=disk / "run")
        train_batch = Toy.train_batch

        def fill(self, step, batch):
            if step == 5:
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 100_000))
            return train_batch(self, step, batch)

        with monkeypatch.context() as patch:
            patch.setattr(Toy, "train_batch", fill)
            assert "the disk is full" in train(*sets(ballast=250_000), out=disk / "run", status=2)
        assert sorted((disk / "run/checkpoints").iterdir()) == [s.path for s in saved(disk / "run")]
        (disk / "filler").unlink()
        assert "Resuming from step 4" in train(*sets(ballast=250_000), out=disk / "run")
        assert final_digest(disk / "run") == final_digest("unbroken")


def test_a_folder_that_cannot_be_written(train):
    Path("file").touch()
    assert "Cannot write file/run" in train(out="file/run", status=2)


def test_another_tools_files_are_left_alone(train):
    Path("run/tensorboard").mkdir(parents=True)
    Path("run/tensorboard/events.out.tfevents.1.host").write_text("theirs")
    Path("run/metrics.jsonl").write_text('{"epoch": 1}\n')
    train(status=2)
    assert Path("run/metrics.jsonl").read_text() == '{"epoch": 1}\n'
    Path("run/metrics.jsonl").unlink()
    train()
    assert Path("run/tensorboard/events.out.tfevents.1.host").read_text() == "theirs"


def test_events_zeroed_by_a_power_cut_do_not_block_a_resume(train):
    train("--steps", 4)
    (events,) = Path("run/tensorboard").iterdir()
    with events.open("ab") as file:
        file.write((40).to_bytes(8, "little") + bytes(100))
    assert "Finished at step 12" in train()


def test_a_fault_that_may_pass_is_worth_a_restart(train, monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, "")

    monkeypatch.setattr(os, "fsync", stale)
    assert "Stale file handle" in train(status=1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("score", "eror", "'eror', but its `evaluate` gives only error"),
        ("ballast", np.zeros(1, complex), "has ballast as complex128"),
        ("ballast", np.float32(1), "has ballast as float32"),
    ],
)
def test_a_tasks_own_mistake_is_named(store, name, value, message):
    task = toy(store, [1.0] * 9)
    setattr(task, name, value)
    with pytest.raises(UserError, match=message):
        Trainer(task, "run", Schedule(steps=1)).run()


def test_a_state_may_hold_bf16(tmp_path):
    state = {"weights": np.array([1.5, -3e30], ml_dtypes.bfloat16)}
    checkpoints.check_state(state)
    checkpoints.write(tmp_path / "step.safetensors", checkpoints.Checkpoint(1, {}, {}, state))
    found = checkpoints.read(tmp_path / "step.safetensors").state["weights"]
    read = "import pathlib, hvdac.engine.checkpoints as c; c.read(pathlib.Path('step.safetensors'))"
    run(sys.executable, "-c", read)  # in a process that has not yet met the type
    assert found.dtype == ml_dtypes.bfloat16 and found.tobytes() == state["weights"].tobytes()
