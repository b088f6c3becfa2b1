"""What the engine promises of every task, whatever its framework."""

import sys
from pathlib import Path

import numpy as np
import pytest
from families import OPTIONS
from support import (
    LIGHT,
    MICRO,
    ROOT,
    TOY,
    cli,
    final_digest,
    final_state,
    logged,
    losses,
    make_store,
    mpirun,
    run,
    sets,
    write_manifest,
)

TASKS = {
    "codec": [MICRO],
    "ctc": ["ctc", *sets(model__width=16, model__layers=2, precision="fp32", device="cpu")],
    "jax": [ROOT / "examples/jax.yaml"],
    "numpy": [TOY],
}


def assert_alike(one, three):
    np.testing.assert_allclose(losses(three), losses(one), rtol=1e-3)
    scores = {k: v for k, v in logged(one)[-1].items() if k.startswith("valid/")}
    assert scores and {k: logged(three)[-1][k] for k in scores} == pytest.approx(scores, rel=1e-2)

    def learnt(state):
        arrays = (v for _, v in sorted(state.items()) if isinstance(v, np.ndarray))
        return np.concatenate([array.ravel() for array in arrays])

    start, alone, together = map(learnt, (final_state(one, "0"), *map(final_state, (one, three))))
    assert np.linalg.norm(together - alone) < 0.02 * np.linalg.norm(alone - start)


@pytest.mark.parametrize("task", TASKS)
def test_resumes_and_ranks_change_nothing(task, words, capsys):
    # Two recordings leave the third rank nothing to validate.
    valid = make_store("valid", write_manifest("two", ["abc d", "dab"]), mel=20)
    train = ["hvdac", "train", *TASKS[task], "--train", words, "--valid", valid, "--batch-size", 4]
    train += ["--log-every", 1, "--valid-every", 2, *sets(keep=9), "--out"]
    cli(capsys, *train[1:], "one", "--steps", 4)
    cli(capsys, *train[1:], "resumed", "--steps", 2)
    assert "Resuming from step 2" in cli(capsys, *train[1:], "resumed", "--steps", 4).err
    assert final_digest("resumed") == final_digest("one")
    assert losses("resumed") == losses("one")

    assert "Starting on 3 ranks" in run(*mpirun(3), *train, "three", "--steps", 4)
    assert_alike("one", "three")


def test_resumes_and_ranks_change_nothing_with_any_option_of_the_codec(stereo_store):
    """One launch trains them all, since starting the ranks takes longer than their steps."""
    Path("options.py").write_text(f"""
import sys, hvdac

with hvdac.joined():
    for name, changes in {OPTIONS}.items():
        for out, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
            hvdac.train(
                {str(MICRO)!r}, train={str(stereo_store)!r}, valid={str(stereo_store)!r}, keep=9,
                out=f"{{sys.argv[1]}}/{{name}}/{{out}}", steps=steps,
                overrides=[*{LIGHT}, *changes],
            )
""")
    run(sys.executable, "options.py", "one")
    run(*mpirun(3), sys.executable, "options.py", "three")
    for name in OPTIONS:
        for ranks in ("one", "three"):
            assert final_digest(f"{ranks}/{name}/resumed") == final_digest(f"{ranks}/{name}/whole")
        assert_alike(f"one/{name}/whole", f"three/{name}/whole")


def test_the_trainer_from_python(words):
    command = sys.executable, ROOT / "examples/from_python.py", words, "run"
    assert "Finished at step 100." in run(*mpirun(2), *command)
    assert [step for step, _ in losses("run")] == [20, 40, 60, 80, 100]
    assert "Resuming from step 100" in run(*command)
