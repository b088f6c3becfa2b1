"""The codec on real Horovod ranks."""

from pathlib import Path

import numpy as np
import pytest
from support import LIGHT, MICRO, final_digest, final_state, logged, losses, mpirun, run

import hvdac

pytestmark = pytest.mark.slow


def gradients(run_folder, model):
    """After one step, AdamW's first moment is a fifth of the reduced and clipped gradient."""
    state = final_state(run_folder, "1")
    return np.concatenate(
        [v.ravel() for k, v in state.items() if k.startswith(f"{model}_adamw/mean")]
    )


def train_here(store, out, changes, **settings):
    hvdac.train(MICRO, train=store, valid=store, out=out, overrides=changes, **settings)


def train_on_three_ranks(store, changes):
    """Trains `three`, and from its first step a resumed copy and a branch, in one launch.

    Rank 2 is on another kind of node. The ranks' weights are compared at each save.
    """
    Path("three.py").write_text(f"""
import shutil, hvdac
from pathlib import Path
from hvdac.engine.checkpoints import Checkpoints
from hvdac.torchkit import optimizer

optimizer.BUCKET = 500  # so that several buckets are in flight at once

def train(out, **settings):
    stores = dict.fromkeys(["train", "valid"], {str(store)!r})
    threads = 2 if cluster.rank == 2 else 1
    hvdac.train({str(MICRO)!r}, out=out, overrides={changes}, threads=threads, **stores, **settings)

with hvdac.joined() as cluster:
    train("three")
    if cluster.rank == 0:
        shutil.copytree("three", "resumed")
        for later in Checkpoints(Path("resumed")).list()[2:]:
            later.path.unlink()
    train("resumed")
    train("branch", branch="three", checkpoint=2)
""")
    odd = "env", "ATEN_CPU_CAPABILITY=avx2", "python", "three.py"
    assert "Resuming from step 1" in run(*mpirun(2), "python", "three.py", ":", "-np", 1, *odd)
    assert losses("resumed") == losses("three")
    assert final_digest("resumed") == final_digest("branch") == final_digest("three")


COMMON = [*LIGHT, "batch_size=5", "steps=3", "keep=9", "save_every=1", "data.valid_clips=2"]


def test_ranks_and_micro_batches_change_nothing_and_a_resume_not_a_bit(store):
    changes = [*COMMON, "clip.discriminator=0.1"]
    train_here(store, "one", changes)
    train_here(store, "micro", changes, micro_batch=1, recompute=True)
    train_on_three_ranks(store, [*changes, "micro_batch=1"])

    wanted = logged("one")[0]
    for other in ("micro", "three"):
        for key, value in logged(other)[0].items():
            if key.startswith(("loss", "gradient_norm", "usage", "entropy")):
                assert value == pytest.approx(wanted[key], rel=2e-4), (other, key)
        for model in ("generator", "discriminator"):
            found, whole = gradients(other, model), gradients("one", model)
            assert np.linalg.norm(found - whole) < 1e-3 * np.linalg.norm(whole)
        np.testing.assert_allclose(losses(other), losses("one"), rtol=5e-3)
        scores = (logged(one)[-1]["valid/mel_distance"] for one in (other, "one"))
        assert next(scores) == pytest.approx(next(scores), rel=5e-3)


def test_the_options_for_learning_faster_are_decided_by_all_ranks_and_resume_exactly(store):
    changes = [*COMMON, "optimizer={type: muon, warmup: 2, schedule: cosine}", "average=0.9"]
    changes += ["phases={reconstruction: 2, adversarial_freeze: [encoder]}"]
    changes += ["codebooks.revive_after=2", "model.codebook_size=512"]
    train_here(store, "one", changes)
    train_on_three_ranks(store, changes)

    start, one, three = (final_state(*at) for at in (("one", "0"), ("one", "2"), ("three", "2")))
    key = "generator/quantizer.quantizers.0.codebook.weight"
    assert (np.abs(one[key] - start[key]).max(1) > 1e-3).sum() > 10  # revived, and not just nudged
    assert (np.abs(one[key] - three[key]).max(1) > 1e-3).sum() == 0
    # Each of Muon's matrices is orthogonalised on one of the ranks.
    for key in (key for key in one if key.startswith("generator/decoder") and "weight_v" in key):
        assert np.linalg.norm(three[key] - one[key]) < 0.1 * np.linalg.norm(one[key] - start[key])


def test_horovodrun_with_eight_ranks_and_no_other_flag(store):
    train = ["hvdac", "train", MICRO, "--train", store, "--out", "run", "--batch-size", 8]
    said = run("horovodrun", "-np", 8, *train, "--steps", 1)
    assert said.count("Starting on 8 ranks") == 1
    assert [line["step"] for line in logged("run")] == [1]
