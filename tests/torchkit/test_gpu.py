"""The whole step on real GPUs. `bin/test -m gpu` runs these, and the kernels' tests."""

import json

import numpy as np
import pytest
import torch
from support import HVDAC, MICRO, cli, final_state, logged, losses, mpirun, run, sets

import hvdac

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]
SETTINGS = sets(device="cuda", compile=True, discriminator__periods=[2], average=0.9)
SETTINGS += sets(phases__reconstruction=2, codebooks__revive_after=2, optimizer__warmup=3)


def test_the_acceptance_test_passes():
    found = json.loads(run(*HVDAC, "doctor", "--train", "--json").splitlines()[-1])
    assert found["ok"] and "passed its check" in found["checks"][-1]["found"]


@pytest.mark.parametrize(
    "more", [[], ["--micro-batch", 3], sets(recompute=True), sets(precision="bf16")]
)
def test_the_fast_step_passes_its_check_and_follows_the_cpu(store, more, capsys):
    train = "train", MICRO, "--train", store, "--valid", store, *SETTINGS, *more
    assert "WARNING" not in cli(capsys, *train, "--out", "gpu").err
    cli(capsys, *train, "--out", "cpu", *sets(device="cpu", compile=False))
    np.testing.assert_allclose(losses("gpu"), losses("cpu"), rtol=0.05)
    scores = [logged(out)[-1]["valid/mel_distance"] for out in ("gpu", "cpu")]
    assert scores[0] == pytest.approx(scores[1], rel=0.05)


def test_a_run_resumes_under_graphs_and_its_codes_are_a_cpus(store, capsys):
    train = "train", MICRO, "--train", store, *SETTINGS, *sets(deterministic=True)
    cli(capsys, *train, "--out", "whole", "--steps", 6)
    for steps in (3, 6):
        cli(capsys, *train, "--out", "resumed", "--steps", steps)
    np.testing.assert_allclose(losses("resumed"), losses("whole"), rtol=1e-3)
    assert final_state("resumed")["generator_adamw/updates"] == 6
    audio = hvdac.Store(store).audio(4)
    on_gpu, on_cpu = (
        hvdac.load("whole", device=d).encode(audio, 16000).codes for d in ("cuda", "cpu")
    )
    assert (on_gpu != on_cpu).mean() < 0.005


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_two_gpus_follow_one(store, capsys):
    train = "train", MICRO, "--train", store, *SETTINGS
    cli(capsys, *train, "--out", "one")
    assert "WARNING" not in run(*mpirun(2), "hvdac", *train, "--out", "two")
    np.testing.assert_allclose(losses("two"), losses("one"), rtol=0.05)
