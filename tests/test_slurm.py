"""The batch script, and real jobs on a private Slurm on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import HVDAC, TOY, Job, cli, losses, need_root, run, wait_until

AWKWARD = 'it\'s "a" $(touch sprung) `touch sprung` 100%j #é;'


def two_free_ports():
    """Both are held at once, or the kernel may give the same one twice."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch):
    need_root("slurmctld", "slurmd", "sbatch", "munged")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as daemons:
        home = Path(name)
        home.chmod(0o755)
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o600)
        controller, node = two_free_ports()
        settings = f"""
            ClusterName=test SlurmctldHost=localhost SlurmUser=root
            SlurmctldPort={controller} SlurmdPort={node}
            AuthInfo=socket={home}/munge,cred_expire=5 CommunicationParameters=NoInAddrAny
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            StateSaveLocation={home}/state SlurmdSpoolDir={home}/spool
            SlurmctldPidFile={home}/ctld.pid SlurmdPidFile={home}/d.pid
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
        """.split()
        settings += ["NodeName=localhost CPUs=2", "PartitionName=main Nodes=ALL Default=YES"]
        (home / "slurm.conf").write_text("\n".join(settings) + "\n")
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "seed", "log")]
        daemons.enter_context(Job("munged", "-F", "-f", f"--socket={home}/munge", *files))
        wait_until((home / "munge").exists)
        daemons.enter_context(Job("slurmctld", "-D"))
        daemons.enter_context(Job("slurmd", "-D", "-N", "localhost"))
        wait_until(lambda: "idle" in ask("sinfo", "-h", "-o", "%T"), timeout=60)
        try:
            yield
        finally:
            ask("scancel", "--partition=main")
            wait_until(lambda: not ask("squeue", "-h"), timeout=60)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def status(capsys, folder):
    return json.loads(cli(capsys, "status", folder, "--json").out)


def test_a_job_is_signalled_requeued_and_finishes(slurm, store, capsys, monkeypatch, tmp_path):
    folder, named = tmp_path / AWKWARD, shutil.copytree(store, tmp_path / f"store {AWKWARD}")
    train = [TOY, "--train", named, "--steps", 40]
    cli(capsys, "train", *train, "--out", "unbroken")
    monkeypatch.setenv("PAUSE", "0.15")
    flags = ["--name", AWKWARD, "--ranks", 2, "--time", "1h", "--stage", tmp_path / "node disk"]
    cli(capsys, "submit", *flags, *train, "--out", folder)
    assert "already has a job" in cli(capsys, "submit", *train, "--out", folder, status=2).err
    assert ask("squeue", "-h", "-o", "%j").strip() == AWKWARD

    wait_until(lambda: status(capsys, folder)["step"] >= 2)
    job = status(capsys, folder)["job"]
    assert job["state"] == "RUNNING"
    ask("scancel", "--batch", "--signal=USR1", job["id"])  # as Slurm does before the time limit
    wait_until(lambda: status(capsys, folder)["job"]["state"] in ("COMPLETED", "FAILED"))

    log = run(*HVDAC, "logs", folder, "-n", 999)
    assert "Stopped by SIGUSR1" in log and "Requeueing" in log and "Resuming" in log, log
    assert "node disk" in log
    assert status(capsys, folder)["state"] == "finished"
    np.testing.assert_allclose(losses(folder), losses("unbroken"), rtol=1e-9)
    assert not list(tmp_path.rglob("sprung"))


def test_a_job_that_always_crashes_gives_up(slurm, store, capsys, monkeypatch):
    train = [TOY, "--train", store, "--out", "run"]
    cli(capsys, "train", *train, "--steps", 2)
    monkeypatch.setenv("FAULT", "raise:0:3")
    cli(capsys, "submit", "--retries", 1, *train)
    wait_until(lambda: status(capsys, "run")["job"]["state"] in ("COMPLETED", "FAILED"))
    log = Path("run/slurm.log").read_text()
    assert log.count("the toy broke\n") == 2 and "Giving up" in log
    assert status(capsys, "run")["job"]["state"] == "FAILED"


def test_a_dry_run_prints_the_request_and_writes_nothing(store, capsys):
    flags = (
        "--nodes 4 --gpus 8 --cpus 6 --memory 200G --time 1-12:00:00 --partition gpu --account a"
    )
    train = [TOY, "--train", store, "--out", "run", "--batch-size", 32]
    script = cli(capsys, "submit", "--dry-run", *flags.split(), *train).out
    wanted = "nodes=4 ntasks-per-node=8 gres=gpu:8 cpus-per-task=6 mem=200G time=36:00:00"
    for directive in f"{wanted} partition=gpu account=a signal=B:USR1@300 job-name=run".split():
        assert f"#SBATCH --{directive}\n" in script
    assert "-np 32" in script and not Path("run").exists()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for mistake, message in [
        (["--name", "a\ntouch sprung"], "control character"),
        (["--set", "rat=1"], "Did you mean rate?"),
        (["--valid", "nowhere"], "does not exist"),
        (["--nodes", 33], "raise --batch-size"),
        (["--time", "90"], "no duration"),
    ]:
        assert message in cli(capsys, "submit", "--dry-run", *train, *mistake, status=2).err
