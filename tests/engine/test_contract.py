"""What the engine promises of every task, whatever its framework."""

import sys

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
    run_commands,
    sets,
    write_manifest,
)

pytestmark = pytest.mark.slow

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


def test_resumes_and_ranks_change_nothing_for_any_task_or_option_of_the_codec(
    words, stereo_store, capsys
):
    # Two recordings leave the third rank nothing to validate.
    valid = make_store("valid", write_manifest("two", ["abc d", "dab"]), mel=20)
    configs = {name: [*one, "--train", words, "--valid", valid] for name, one in TASKS.items()}
    for name, changes in OPTIONS.items():
        configs[name] = [MICRO, "--train", stereo_store, "--valid", stereo_store]
        configs[name] += [f"--set={change}" for change in (*LIGHT, *changes)]
    flags = "--batch-size", 4, "--log-every", 1, "--valid-every", 2, *sets(keep=9)

    def commands(ranks):
        for name, config in configs.items():
            for out, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
                yield "train", *config, *flags, "--steps", steps, "--out", f"{ranks}/{name}/{out}"

    said = "".join(cli(capsys, *command).err for command in commands("one"))
    assert said.count("Resuming from step 1") == len(configs)
    assert run_commands(mpirun(3), *commands("three")).count("step 1 on 3 ranks") == len(configs)
    for name in configs:
        for run_folder in (f"one/{name}", f"three/{name}"):
            resumed, whole = f"{run_folder}/resumed", f"{run_folder}/whole"
            assert final_digest(resumed) == final_digest(whole), name
            assert losses(resumed) == losses(whole), name
        assert_alike(f"one/{name}/whole", f"three/{name}/whole")


def test_the_trainer_from_python(words):
    command = sys.executable, ROOT / "examples/from_python.py", words, "run"
    assert "Finished at step 100." in run(*mpirun(2), *command)
    assert [step for step, _ in losses("run")] == [20, 40, 60, 80, 100]
    assert "Resuming from step 100" in run(*command)
