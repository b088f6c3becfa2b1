"""The batch script, and real jobs on a private Slurm on loopback."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import HVDAC, TOY, Job, cli, losses, need_root, run, wait_until

pytestmark = pytest.mark.slow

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
        settings += ["NodeName=localhost CPUs=8", "PartitionName=main Nodes=ALL Default=YES"]
        settings += ["PartitionName=other Nodes=ALL", "SelectType=select/cons_tres"]
        settings += ["SelectTypeParameters=CR_CPU"]
        (home / "slurm.conf").write_text("\n".join(settings) + "\n")
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        files = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "seed", "log")]
        daemons.enter_context(Job("munged", "-F", "-f", f"--socket={home}/munge", *files))
        wait_until((home / "munge").exists)
        daemons.enter_context(Job("slurmctld", "-D"))
        daemons.enter_context(Job("slurmd", "-D", "-N", "localhost"))
        wait_until(lambda: "idle" in ask("sinfo", "-h", "-o", "%T"))
        try:
            yield
        finally:
            ask("scancel", "--user=root")
            wait_until(lambda: not ask("squeue", "-h"))


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def status(capsys, folder):
    return json.loads(cli(capsys, "status", folder, "--json").out)


def has_ended(capsys, folder):
    return status(capsys, folder)["job"]["state"] in ("COMPLETED", "FAILED")


def test_a_signalled_job_is_requeued_and_finishes_and_one_that_always_crashes_gives_up(
    slurm, store, capsys, monkeypatch, tmp_path
):
    """The three jobs run side by side, since each waits for Slurm to start it again."""
    train = [TOY, "--train", shutil.copytree(store, tmp_path / f"store {AWKWARD}")]
    cli(capsys, "train", *train, "--out", "unbroken")
    cli(capsys, "train", *train, "--out", "crashing", "--steps", 2)
    folders = {launcher: tmp_path / launcher / AWKWARD for launcher in ("mpirun", "srun")}
    monkeypatch.setenv("HOLD", "3")
    for name in ("SBATCH_EXPORT", "SLURM_EXPORT_ENV"):  # which would keep that from the ranks
        monkeypatch.setenv(name, "NONE")
    for name in ("SLURM_JOB_ID", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"):
        monkeypatch.setenv(name, "64")  # as in an allocation, from which the job is submitted
    for launcher, folder in folders.items():
        flags = ["--name", AWKWARD, "--ranks", 2, "--time", "1h", "--stage", tmp_path / "node disk"]
        flags += ["--launcher", launcher, "--comment", AWKWARD]
        cli(capsys, "submit", *flags, *train, "--out", folder)
    assert "already has a job" in cli(capsys, "submit", *train, "--out", folder, status=2).err
    assert ask("squeue", "-h", "-o", "%j|%k").splitlines() == [f"{AWKWARD}|{AWKWARD}"] * 2
    monkeypatch.delenv("HOLD")
    monkeypatch.setenv("FAULT", "raise:0:3")
    cli(capsys, "submit", "--retries", 1, *train, "--out", "crashing")

    for folder in folders.values():
        wait_until(lambda folder=folder: status(capsys, folder)["step"] == 2, 0.2)
        job = status(capsys, folder)["job"]
        assert job["state"] == "RUNNING"
        ask("scancel", "--batch", "--signal=USR1", job["id"])  # as before the time limit
        wait_until((folder / f".signalled-{job['id']}").exists)
    Path("release").touch()
    wait_until(lambda: all(has_ended(capsys, one) for one in (*folders.values(), "crashing")), 0.2)

    for folder in folders.values():
        log = run(*HVDAC, "logs", folder, "-n", 999)
        assert "Stopped by SIGUSR1" in log and "Requeueing" in log and "Resuming" in log, log
        assert "node disk" in log and status(capsys, folder)["state"] == "finished"
        np.testing.assert_allclose(losses(folder), losses("unbroken"), rtol=1e-9)
    assert not list(tmp_path.rglob("sprung"))
    log = Path("crashing/slurm.log").read_text()
    assert log.count("the toy broke\n") == 2 and "Giving up" in log
    assert status(capsys, "crashing")["job"]["state"] == "FAILED"


def test_what_is_typed_beats_sbatchs_variables_which_beat_our_defaults(
    slurm, store, capsys, monkeypatch
):
    def queued(out, *flags):
        cli(capsys, "submit", "--hold", *flags, TOY, "--train", store, "--out", out)
        shown = ask("scontrol", "show", "job", status(capsys, out)["job"]["id"])
        return dict(re.findall(r"(\w+)=(\S*)", shown))

    variables = {"ACCOUNT": "old", "PARTITION": "other", "TIMELIMIT": "7", "JOB_NAME": "old"}
    variables |= {"OUTPUT": "elsewhere", "ERROR": "elsewhere", "NO_REQUEUE": "1", "WAIT": "1"}
    for name, value in (variables | {"ARRAY_INX": "1-3", "GPUS": "4", "GRES": "gpu:4"}).items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    monkeypatch.setenv("SBATCH_CPUS_PER_GPU", "2")
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    typed = queued("a", "--account", "lab", "--partition", "main", "--time", "2h", "--name", "new")
    keys = "Account", "Partition", "TimeLimit", "JobName"
    assert [typed[key] for key in keys] == ["lab", "main", "02:00:00", "new"]
    assert status(capsys, "a")["job"]["state"] == "PENDING"
    untyped = queued("b")
    assert [untyped[key] for key in keys] == ["old", "other", "00:07:00", "old"]
    assert untyped["StdOut"] == untyped["StdErr"] == str(Path("b/slurm.log").absolute())
    assert untyped["Requeue"] == "1" and "ArrayJobId" not in untyped
    monkeypatch.delenv("SQUEUE_PARTITION")


def test_srun_by_hand_and_a_shell_from_it(slurm, store, capsys):
    train = ["hvdac", "train", TOY, "--train", store, "--out"]
    assert "on 2 ranks" in run("srun", "--mpi=pmix", "-n", 2, *train, "ranks")
    run("srun", "--mpi=none", "-n", 2, *train, "apart", status=None)
    assert not Path("apart").exists()  # where each would have acted as rank 0
    typed = shlex.join(map(str, [*train, "shell"])) + "; true"  # or bash would become the command
    terminal = "import pty, sys; pty.spawn(sys.argv[1:], stdin_read=lambda _: b'')"
    said = run("python", "-c", terminal, "srun", "-n", 2, "--pty", "bash", "-c", typed)
    assert "on 1 rank" in said, said
    np.testing.assert_allclose(losses("ranks"), losses("shell"), rtol=1e-9)


def test_a_banner_and_a_held_job_do_not_let_a_second_one_in(slurm, store, capsys, monkeypatch):
    wrapper = Path("site/sbatch").absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\necho "Welcome! 12 hours left"\n{shutil.which("sbatch")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    submit = ["submit", "--hold", TOY, "--train", store, "--out", "run"]
    cli(capsys, *submit)
    assert status(capsys, "run")["job"]["id"] == ask("squeue", "-h", "-o", "%i").strip()
    assert "already has a job" in cli(capsys, *submit, status=2).err
    Path("run/job.json").write_text("")
    assert "job.json is damaged" in cli(capsys, *submit, status=2).err


def test_a_site_with_only_srun_gets_a_script(store, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    options = ["--qos", "high", "--constraint=a100&ib", "--exclusive", "--mem-per-cpu", "2G"]
    train = [TOY, "--train", store, "--out", "run"]
    script = cli(capsys, "submit", "--dry-run", "--ranks", 2, *options, *train).out
    for line in ("qos=high", 'constraint="a100&ib"', "exclusive", "mem-per-cpu=2G"):
        assert f"#SBATCH --{line}\n" in script
    assert "launch=(srun " in script
    with_gpus = ["submit", "--dry-run", "--gpus", 2, "--hint=nomultithread", *train]
    assert "--gres=gpu:2,scratch:9\n" in cli(capsys, *with_gpus, "--gres=scratch:9").out
    for gres in ("--gres=gpu:a100:2", "--gres=gpu:a100:1,gpu:v100"):
        assert f"{gres}\n" in cli(capsys, *with_gpus, gres).out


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
    subprocess.run(["bash", "-n"], input=script, text=True, check=True, timeout=60)
    for mistake, message in [
        (["--name", "a\ntouch sprung"], "control character"),
        (["--set", "rat=1"], "Did you mean rate?"),
        (["--valid", "nowhere"], "does not exist"),
        (["--nodes", 33], "raise --batch-size"),
        (["--time", "90"], "no duration"),
        (["--output", "log"], "depends on its own --output"),
        (["--gres", "gpu:8"], "Give --gpus too"),
        (["--gpus", 8, "--gres", "gpu:a100:4"], "Give one count"),
        (["--gpus", 8, "--gres", "gpu:a100"], "Give one count"),
        (["--gpus", 8, "--gpus-per-node", "2"], "Give one count"),
        (["--stepz", "1"], "No such option"),
    ]:
        assert message in cli(capsys, "submit", "--dry-run", *train, *mistake, status=2).err
