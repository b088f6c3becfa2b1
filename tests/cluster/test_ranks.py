"""Real Horovod ranks under real MPI, with the NumPy task: agreement, failure and launching."""

import os
import re
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from support import (
    HVDAC,
    ROOT,
    TOY,
    Job,
    cli,
    final_state,
    is_gone,
    logged,
    losses,
    mpirun,
    run,
    saved,
    sets,
    wait_until,
)

from hvdac.cluster.build import mpi_version
from hvdac.engine.stragglers import Stragglers

pytestmark = pytest.mark.slow

LAUNCH = [*HVDAC, "launch"]


@pytest.fixture
def train(store):
    return ["hvdac", "train", TOY, "--train", store, "--valid", store, "--out", "run"]


@pytest.fixture
def alone(train, capsys):
    cli(capsys, *train[1:-1], "alone")
    return "alone"


def assert_same_run(found, wanted):
    np.testing.assert_allclose(losses(found), losses(wanted), rtol=1e-9)
    np.testing.assert_allclose(final_state(found)["weights"], final_state(wanted)["weights"], 1e-9)


def test_a_stop_on_one_rank_and_a_resume_from_two_ranks_to_three(train, alone):
    said = run(*mpirun(2), *train, env={"FAULT": "SIGUSR1:1:5"}, status=75)
    assert said.count("Stopped by SIGUSR1 at step 5") == 1 and saved("run")[-1].step == 5
    assert "Resuming from step 5 on 3 ranks" in run(*mpirun(3), *train)
    assert_same_run("run", alone)
    # Two validation examples: rank 2 had none, and neither was counted twice.
    assert logged("run")[-1]["valid/error"] == pytest.approx(logged(alone)[-1]["valid/error"])


def test_faults_that_a_job_outlives(train):
    """A poisoned batch, a rank that stays slow, and a validation that outlasts both time limits."""
    faults = "poison:1:3 slow:1:1-30 slow-validation:1:4"
    env = {"FAULT": faults, "HVDAC_SILENCE_SECONDS": "4"}
    said = run(*mpirun(2), *train, "--steps", 30, *sets(step_timeout=2), env=env)
    assert said.count("Step 3 was skipped") == 1
    assert [line["step"] for line in logged("run") if line["skipped"]] == [3]
    assert np.isfinite(final_state("run")["weights"]).all()
    assert said.count(f"rank 1 on {socket.gethostname()} has been slow") == 1 and "Finished" in said


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raise:1:3", 1, r"(?s)Error on rank 1 \(.*ZeroDivisionError: the toy broke"),
        ("raise:0:3", 1, r"Error on rank 0 \("),
        ("mistake:1:3", 2, r"Error on rank 1 \(.*\): The toy is misused"),
        ("SIGKILL:1:3", None, r"rank 1 .*\ssignal 9|(?i:exit string): Killed|RANK 1 .*\n.*: 9"),
        ("SIGSTOP:0:3", 255 if "I_MPI_ROOT" in os.environ else 1, r"Error on rank 0 \(.*silent"),
        ("hang:1:3", 1, r"(?s)Error on rank 1 \(.*frozen.*in misbehave"),
        ("drift:1:3", 1, r"ranks \[1\] differ"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_names_it(train, fault, status, message):
    env = {"FAULT": fault, "HVDAC_SILENCE_SECONDS": "4", "HOLD": "2"}
    limit = sets(step_timeout=3) if "hang" in fault else []
    with Job(*mpirun(2), *train, *limit, env=env) as job:
        job.wait_for("held")
        ranks = job.family()
        Path("release").touch()
        found = job.wait()
    # Each MPI has a status of its own for a rank that it had to kill. It must count as a crash.
    assert found == status if status else found not in (0, 2, 75), (found, job.output)
    assert len(re.findall(message, job.output)) == 1, job.output
    assert ("Traceback" in job.output) == fault.startswith(("raise", "drift"))
    wait_until(lambda: all(map(is_gone, ranks)))
    assert saved("run")[-1].step == 0


def test_a_rank_that_is_slow_now_and_then_is_not_named():
    stragglers, even = Stragglers(), [(1.0, "a"), (1.1, "b")]
    first, second = [(2.0, "a"), (1.0, "b")], [(1.0, "a"), (2.0, "b")]
    lines = [first, first, even, first, second, first, second, second]
    assert not any(stragglers.check(ranks, 50) for ranks in lines)
    assert "rank 1 on b" in stragglers.check(second, 50)
    tilts = 0.01, -0.01, 0.01  # another rank is the slowest each time
    whole_node = [
        [(1.0, "a")] * 8 + [(2 + rank * tilt, "b") for rank in range(8)] for tilt in tilts
    ]
    assert "rank 15 on b" in [stragglers.check(ranks, 50) for ranks in whole_node][-1]


ARRAYS = """
import jax.numpy as jnp, ml_dtypes, numpy as np, pytest, torch, hvdac

class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

with hvdac.joined() as cluster:
    own = cluster.rank + 1.0
    plain, wide, lent = np.full(3, own), np.full((3, 2), own), np.full(3, own)
    half, tensor = np.full(3, own, ml_dtypes.bfloat16), torch.full((3,), own).bfloat16()
    for number, array in enumerate([plain, wide[:, 0], Foreign(lent), half, tensor]):
        cluster.allreduce(str(number), array)()
    assert all(one.tolist() == [3, 3, 3] for one in (plain, wide[:, 0], lent, half, tensor))
    assert wide[:, 1].tolist() == [own] * 3
    plain.flags.writeable = False
    for array in (plain, Foreign(plain), jnp.ones(3), [1.0], np.array(["a"])):
        with pytest.raises(hvdac.UserError, match="cannot sum this"):
            cluster.allreduce("refused", array)
    print("summed or refused")
"""


def test_an_allreduce_sums_in_place_or_refuses():
    pytest.importorskip("jax")
    assert run(*mpirun(2), "python", "-c", ARRAYS).count("summed or refused") == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(["--batch-size", "1"], "raise --batch-size"), (["--stepz", "1"], "No such option")],
)
def test_a_mistake_is_reported_once_for_the_job(train, mistake, message):
    said = run(*mpirun(2), *train, *mistake, status=2)
    # Only Open MPI ends the other ranks when one exits before it has joined them.
    repeats = "--stepz" in mistake and "Open MPI" not in mpi_version()
    assert said.count(message) == (2 if repeats else 1) and "Traceback" not in said


def test_ranks_with_different_configs_are_refused(train):
    said = run(*mpirun(1), *train, ":", "-np", 1, *train, *sets(seed=5), status=2)
    assert said.count("differ in seed: 0 on rank 0, 5 on rank 1") == 1


def test_a_launcher_without_a_working_horovod_is_an_error(train, tmp_path):
    (tmp_path / "horovod.py").write_text("raise ImportError('undefined symbol')")
    said = run(*mpirun(2), *train, env={"PYTHONPATH": str(tmp_path)}, status=2)
    assert said.count("hvdac install-horovod") == 1 and not Path("run").exists()


def test_a_launcher_that_mpi_does_not_know_is_an_error(train):
    said = run(*train, env={"WORLD_SIZE": "8", "RANK": "0"}, status=2)
    assert "each would act as rank 0" in said and not Path("run").exists()


def test_a_kill_in_the_middle_of_a_save(train, capsys):
    large = sets(ballast=1_000_000, keep=1)
    run(*mpirun(2), *train, *large, env={"FAULT": "die-saving:0:3"}, status=None)
    assert any(Path("run/checkpoints").glob(".tmp*")) and saved("run")[-1].step < 12
    said = cli(capsys, *train[1:], *large).err
    assert "Resuming" in said and "damaged" not in said
    assert not any(Path("run/checkpoints").glob(".*"))
    cli(capsys, *train[1:-1], "alone", *large)
    assert_same_run("run", "alone")


def test_launch_restarts_a_crash_but_not_a_mistake(train, alone):
    env = {"FAULT": "SIGKILL:1:7", "FAULT_ONCE": "struck"}
    said = run(*LAUNCH, "-np", 2, "--restarts", 2, *train, "--save-every", 3, env=env)
    assert said.count("Restart") == 1 and "Resuming from step" in said
    assert_same_run("run", alone)
    assert "Restart" not in run(*LAUNCH, "--restarts", 2, "-np", 1, "sh", "-c", "exit 2", status=2)
    said = run(*LAUNCH, "--restarts", 2, "-np", 1, "sh", "-c", "exit 1", status=1)
    assert said.count("Restart") == 2


@pytest.mark.parametrize(
    ("launcher", "number"), [([], signal.SIGINT), (["--horovodrun"], signal.SIGTERM)]
)
def test_launch_turns_a_signal_into_a_saved_stop(train, launcher, number):
    with Job(*LAUNCH, *launcher, "-np", 2, *train, env={"HOLD": "3"}) as job:
        job.wait_for("held")
        family = job.family()
        job.process.send_signal(number)
        assert job.wait() == 75, job.output
    assert all(map(is_gone, family))
    assert saved("run")[-1].step == logged("run")[-1]["step"] <= 3
    assert "aborted" not in job.output and "Stopped by" in job.output.splitlines()[-1], job.output


def test_a_killed_launch_leaves_no_orphans():
    with Job(ROOT / "bin/launch", "-np", 2, "sh", "-c", "echo up; exec sleep infinity") as job:
        job.wait_for("up\nup")
        family = job.family()
        job.process.kill()
        wait_until(lambda: all(map(is_gone, family)))


def test_doctor_finds_this_machine_well():
    assert "2 ranks summed an array on cpu" in run(*HVDAC, "doctor")
