"""Trackers, with their real libraries on local files, and what a run's folder records."""

import json
import shutil
import socket
import sys
import threading
import urllib.request
from pathlib import Path

import pytest
import yaml
from support import (
    HVDAC,
    LIGHT,
    MICRO,
    TOY,
    Job,
    cli,
    final_digest,
    logged,
    losses,
    make_store,
    run,
    wait_until,
)

import hvdac
from hvdac.engine import services, trackers

pytestmark = pytest.mark.slow


class Remembering:
    def __init__(self, failure=None):
        self.calls, self.failure = [], failure

    def begin(self, folder, step, definition):
        self.calls.append(("begin", step))

    def log(self, step, numbers, samples):
        self.calls.append((step, numbers.get("loss")))
        if self.failure:
            self.failure()

    def close(self, state):
        self.calls.append(state)


def test_a_tracker_gets_every_line_and_its_failure_stops_nothing(store, capsys, monkeypatch):
    def close(self, state):  # only the one that hangs is given up on
        monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0 if self._tracker is hung else 60)
        real_close(self, state)

    real_close = trackers.Guarded.close
    monkeypatch.setattr(trackers.Guarded, "close", close)
    release = threading.Event()
    good, bad, hung = Remembering(), Remembering(lambda: 1 / 0), Remembering(release.wait)
    hvdac.train(TOY, train=store, out="run", trackers=[bad, hung, good])
    release.set()
    said = capsys.readouterr().err
    assert said.count("ZeroDivisionError") == 1 and said.count("does not answer") == 1
    assert good.calls == [("begin", 0), (0, None), *losses("run"), "finished"]
    hvdac.train(TOY, train=store, out="alone")
    assert final_digest("run") == final_digest("alone")


def test_wandb_and_mlflow_continue_one_run_after_a_resume(store, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")  # and MLflow is given no server
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    command = *HVDAC, "train", TOY, "--train", store, "--out", tmp_path / "run"
    command += "--tracker=wandb", "--tracker=mlflow"
    assert "Warning" not in run(*command, "--steps", 3)
    assert "Warning" not in run(*command, "--steps", 6, cwd="run")  # from another folder

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # as the manual says, to read the folder
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("hvdac").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "loss")
    assert sorted((one.step, one.value) for one in history) == losses("run")
    assert tracked.info.status == "FINISHED" and tracked.data.params["batch_size"] == "7"

    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name  # which holds the run's id
    for file, (_, loss) in zip(files, losses("run")[2::3], strict=True):
        assert repr(loss).encode() in file.read_bytes()


def test_mlflow_with_no_server_keeps_every_number_of_a_codec(corpus):
    groups = [shutil.copytree(corpus / "low", name) for name in ("R&B (live)", "speech")]
    store = make_store("store", *groups)
    command = *HVDAC, "train", MICRO, "--train", store, "--valid", store, "--out", "run"
    assert "Warning" not in run(*command, "--steps", 1, f"--set={LIGHT[0]}", "--tracker=mlflow")
    (folder,) = Path("mlruns").glob("*/*/metrics")
    kept = {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}
    line = logged("run")[-1]
    assert float(kept["loss"].split()[1]) == line["loss"]
    assert float(kept["loss.mel"].split()[1]) == line["loss/mel"]
    assert sum(key.startswith("valid/") for key in kept) == sum("valid/" in key for key in line)


@pytest.mark.parametrize("damaged", [b"", b'{"id": "ab', bytes(20), b"[]"])
def test_a_damaged_id_of_a_tracked_run_is_named_with_the_cure(damaged):
    Path("wandb.json").write_bytes(damaged)
    with pytest.raises(hvdac.UserError, match=r"wandb\.json is damaged\. Remove it"):
        services._remembered(Path("wandb.json"))


def test_tensorboard_starts_and_serves_a_runs_scalars(store):
    hvdac.train(TOY, train=store, out="run")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?tag=loss&run=tensorboard"
    opener, points = urllib.request.build_opener(urllib.request.ProxyHandler({})), []

    def has_answered():
        assert job.process.poll() is None, job.output
        try:
            points[:] = json.load(opener.open(address, timeout=10))
        except OSError:
            return False
        return len(points) == 12

    program = Path(sys.executable).with_name("tensorboard")
    with Job(program, "--logdir=run", "--host=127.0.0.1", f"--port={port}") as job:
        wait_until(has_answered)
    assert [point[2] for point in points] == pytest.approx([loss for _, loss in losses("run")])


def test_a_run_records_its_start_its_config_and_its_commands(store, capsys):
    flags = "--train", store, "--valid", store, "--out", "run", "--log-every", 1
    said = cli(capsys, "train", MICRO, *flags, "--steps", 2).err
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert first["step"] == 0 and first["valid/mel_distance"] > 0
    lines = [line for line in said.splitlines() if " mel " in line and "valid" in line]
    assert lines and max(map(len, lines)) <= 100
    assert yaml.safe_load(Path("run/config.yaml").read_text())["steps"] == 2
    assert "Resum" in cli(capsys, "train", MICRO, *flags, "--steps", 3).err
    assert yaml.safe_load(Path("run/config.yaml").read_text())["steps"] == 3
    for config, note in (("run/config.yaml", ""), (MICRO, "# mine\n")):  # an input, then an edit
        Path("run/config.yaml").write_text(mine := Path("run/config.yaml").read_text() + note)
        assert "Resum" in cli(capsys, "train", config, *flags, "--steps", 4).err
        assert Path("run/config.yaml").read_text() == mine
    assert yaml.safe_load(Path("run/config.hvdac.yaml").read_text())["steps"] == 4
    assert Path("run/commands.txt").read_text().count(f"cd {Path.cwd()} && ") == 4
