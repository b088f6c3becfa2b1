"""What goes wrong on a machine that hvdac has never met. A GPU's answers are stood in for."""

import json
import sys
from pathlib import Path

import pytest
import torch
from support import MICRO, TOY, cli, mpirun, run

from hvdac import UserError
from hvdac.cluster import build, gpus
from hvdac.cluster.protocol import OneProcess
from hvdac.cluster.supervisor import mpirun_flags
from hvdac.tasks.codec.task import CodecTask
from hvdac.workflows.benchmarking import acceptance, timing

pytestmark = pytest.mark.slow

BUILT_FOR = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def program(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\necho '{text}'\n")
    Path(path).chmod(0o755)


def test_too_old_a_driver_is_refused_and_the_cpu_is_not_used_instead(store, capsys, monkeypatch):
    program("bin/nvidia-smi", "550.54.15")
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=":")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    train = "train", MICRO, "--train", store, "--out", "run", "--steps", 1, "--set"
    said = cli(capsys, *train, "device=auto", status=2).err
    assert "550.54.15" in said and "driver to 580" in said and "torch==2.8" in said
    assert [one.cure is not None for one in acceptance.examine_training()] == [True]
    cli(capsys, *train, "device=cpu")


@pytest.mark.parametrize(
    ("capability", "built_for", "cure"),
    [
        ((8, 9), BUILT_FOR, None),
        ((13, 0), BUILT_FOR, None),
        ((7, 0), BUILT_FOR, "torch==2.8"),
        ((6, 1), BUILT_FOR, "CUDA 12.6"),
        ((12, 0), ["sm_70", "sm_80", "sm_90a"], "a newer torch"),
    ],
)
def test_a_gpu_that_torch_has_no_code_for_is_refused(capability, built_for, cure, monkeypatch):
    answers = {"device_count": 1, "is_available": True, "get_device_name": "Card"}
    for name, value in (
        answers | {"get_device_capability": capability, "get_arch_list": built_for}
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert cure in gpus.gpu_problem() if cure else gpus.gpu_problem() is None


def test_a_first_allreduce_that_hangs_ends_the_job_with_the_cure():
    code = """
import contextlib, io, time, torch, hvdac
from hvdac.torchkit import allreduce
allreduce._START_SECONDS = 2
with hvdac.joined() as cluster, contextlib.redirect_stderr(io.StringIO()):  # as the doctor does
    if cluster.rank == 1:
        cluster.allreduce = lambda *_: time.sleep(600)
    allreduce.check_allreduce(cluster, torch.device("cpu"))
"""
    said = run(*mpirun(2), sys.executable, "-c", code, status=1)
    assert (
        said.count("finished in 2 s") == 1 and "NCCL_SOCKET_IFNAME" in said and "NCCL_DEBUG" in said
    )


def test_the_toolkit_is_checked_before_the_build_and_is_part_of_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    program("cuda/include/cuda_runtime.h", "")
    keys = []
    for version in ("13.1", "12.4"):
        program("cuda/bin/nvcc", f"Cuda compilation tools, release {version}, V{version}.99")
        keys.append(build.Variant(True).key())
    assert keys[0] != keys[1]
    with pytest.raises(UserError, match=r"is CUDA 12\.4, but torch is built for CUDA 13\.0"):
        build.build_wheel(build.Variant(True), lambda *_: None)
    assert not Path("cache").exists()

    monkeypatch.setattr(build, "installed_variant", lambda: f"{keys[0]}.sm90")
    assert not build.Variant(True).is_installed()
    monkeypatch.setattr(build, "cuda_toolkit", lambda: None)
    assert build.Variant(True).is_installed()  # on a node with no toolkit, the build stands


def test_a_job_with_gpus_needs_nccl_and_gets_cores_and_memory(store, capsys, monkeypatch):
    monkeypatch.setattr(build, "installed_variant", lambda: "cpu.h0")
    submit = "submit", "--gpus", 4, TOY, "--train", store, "--out", "run"
    assert "install-horovod --nccl" in cli(capsys, *submit, status=2).err
    script = cli(capsys, *submit, "--dry-run").out
    assert "--cpus-per-task=4\n" in script and "--mem=64G\n" in script and not Path("run").exists()


def test_the_gpus_variables_reach_other_nodes_and_a_typed_flag_is_not_repeated(monkeypatch):
    names = "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "FI_PROVIDER", "TRITON_CACHE_DIR"
    for name in names:
        monkeypatch.setenv(name, "x")
    monkeypatch.setattr("hvdac.cluster.supervisor.mpi_version", lambda: "Open MPI")
    assert {*names, "--bind-to", "--oversubscribe"} < set(mpirun_flags())
    typed = mpirun_flags(typed=["--bind-to", "socket", "--nooversubscribe", "-x", "FI_PROVIDER=a"])
    assert not {"--bind-to", "--oversubscribe", "FI_PROVIDER"} & set(typed)
    Path("tuned").write_text("-x FI_PROVIDER=a\n")
    assert "FI_PROVIDER" not in mpirun_flags(typed=["--tune", "tuned"])
    assert "-x" not in mpirun_flags(typed=["--mca", "mca_base_env_list", "A=1"])
    monkeypatch.setenv("SLURM_JOB_ID", "1")  # which has given each node its own GPUs
    assert set(names) - set(mpirun_flags()) == {"CUDA_VISIBLE_DEVICES"}


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 60, dtype=torch.uint8), None])
def test_running_out_of_memory_is_a_mistake_with_a_cure(store, capsys, monkeypatch, allocate):
    def run_out(*_):
        if allocate:
            allocate()
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(CodecTask, "run", run_out)
    train = "train", MICRO, "--train", store, "--out", "run", "--batch-size", 9
    assert "Add --micro-batch 5" in cli(capsys, *train, status=2).err
    assert "recompute=true" in cli(capsys, *train, "--micro-batch", 1, status=2).err


def too_large(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_the_benchmark_goes_on_if_a_baseline_does_not_fit(capsys, monkeypatch):
    monkeypatch.setattr(timing, "_run_stock", too_large)
    lines = cli(capsys, "benchmark", MICRO, "--steps", 1, "--batch-size", 1).out.splitlines()
    assert lines[-2].startswith("hvdac fp32") and "out of memory" in lines[-1]


SMALLER = ["discriminator.periods=[]", "model={encoder_dim: 2, decoder_dim: 16}"]


def test_the_acceptance_test_passes_on_two_cpu_ranks():
    code = f"""
import runpy
from hvdac.workflows.benchmarking import acceptance
acceptance._SMALL += {SMALLER}
runpy.run_module("hvdac", run_name="__main__")
"""
    doctor = sys.executable, "-c", code, "doctor", "--train", "--json"
    said = run(*mpirun(2), *doctor, env={"CUDA_VISIBLE_DEVICES": ""})
    (report,) = (json.loads(line) for line in said.splitlines() if line.startswith("{"))
    parts = [check["part"] for check in report["checks"]]
    assert report["ok"] and parts[2:] == ["allreduce", "stock step", "resume", "fast step"]


def test_a_check_that_fails_with_no_message_is_reported():
    def check():
        raise AssertionError

    assert acceptance._attempt(check, OneProcess()) == ("AssertionError", False)


def test_the_acceptance_test_notices_a_wrong_step(tmp_path, monkeypatch):
    from hvdac.torchkit.layers import Snake

    monkeypatch.setattr(Snake, "forward", lambda self, x: x + self.alpha * x.sin())
    monkeypatch.setattr(acceptance, "_SMALL", acceptance._SMALL + SMALLER)
    trial = acceptance._Trial(OneProcess(), torch.device("cpu"), tmp_path)
    assert not trial.against_stock()[1]
