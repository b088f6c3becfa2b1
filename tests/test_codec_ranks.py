"""The codec on real Horovod ranks."""

import shutil

import numpy as np
import pytest
from support import (
    MICRO,
    Job,
    cli,
    final_digest,
    final_state,
    logged,
    losses,
    mpirun,
    run,
    saved,
    sets,
)


def gradients(run_folder, model):
    """After one step, AdamW's first moment is a fifth of the reduced and clipped gradient."""
    state = final_state(run_folder, "1")
    return np.concatenate(
        [v.ravel() for k, v in state.items() if k.startswith(f"{model}_adamw/mean")]
    )


def test_ranks_and_micro_batches_change_nothing_and_a_resume_not_a_bit(store, capsys):
    train = ["train", MICRO, "--train", store, "--valid", store, "--batch-size", 5, "--steps", 4]
    # A period discriminator is large enough for several buckets to be in flight at once.
    train += sets(discriminator__periods=[2], milestones={"first": 1}, clip__discriminator=0.1)
    cli(capsys, *train, "--out", "one")
    cli(capsys, *train, "--out", "micro", "--micro-batch", 1, *sets(recompute=True))

    # Rank 2 is on another kind of node. The ranks' weights are compared at each save.
    def on_three(*own):
        odd = ["env", "ATEN_CPU_CAPABILITY=avx2", "hvdac", *own, *sets(threads=2)]
        return [*mpirun(2), "hvdac", *own, ":", "-np", 1, *odd]

    train += ["--micro-batch", 1]
    run(*on_three(*train, "--out", "three"))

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

    with Job(*on_three(*train, "--out", "broken")) as job:
        job.wait_for("step 1/")
        cli(capsys, "stop", "broken")
        assert job.wait() == 75, job.output
    assert "Resuming" in run(*on_three(*train, "--out", "broken"))
    assert losses("broken") == losses("three")
    assert final_digest("broken") == final_digest("three")


def test_the_options_for_learning_faster_are_decided_by_all_ranks_and_resume_exactly(store, capsys):
    train = ["train", MICRO, "--train", store, "--valid", store, "--batch-size", 5, "--steps"]
    options = sets(phases__reconstruction=3, optimizer__warmup=2, average=0.9, keep=9, save_every=1)
    options += sets(codebooks__revive_after=2, model__codebook_size=512)
    cli(capsys, *train, 2, *options, "--out", "one")
    run(*mpirun(3), "hvdac", *train, 5, *options, "--out", "three")
    key = "generator/quantizer.quantizers.0.codebook.weight"
    start, one, three = (
        final_state(*at)[key] for at in (("one", "0"), ("one", "2"), ("three", "2"))
    )
    assert (np.abs(one - start).max(1) > 1e-3).sum() > 10  # revived, and not just nudged
    assert (np.abs(one - three).max(1) > 1e-3).sum() == 0

    shutil.copytree("three", "broken")
    for later in saved("broken")[2:]:
        later.path.unlink()
    assert "from step 1" in run(*mpirun(3), "hvdac", *train, 5, *options, "--out", "broken")
    assert final_digest("broken") == final_digest("three")


def test_horovodrun_with_eight_ranks_and_no_other_flag(store):
    train = ["hvdac", "train", "tiny", "--train", store, "--out", "run", "--steps", 2]
    said = run("horovodrun", "-np", 8, *train, *sets(phases__reconstruction=1))
    assert said.count("Starting on 8 ranks") == 1
    assert [line["step"] for line in logged("run")] == [2]
