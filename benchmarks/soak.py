"""Two long checks of reliability, on the tests' smallest codec. Exits with 1 if one fails.

kills:  a 3-rank run, killed 50 times, must end bit-identical to an unbroken one.
memory: a Horovod rank's memory must stay flat over 5,000 steps.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import (
    MICRO,
    Job,
    final_digest,
    logged,
    make_store,
    mpirun,
    saved,
    wait_until,
    write_corpus,
)


def train(ranks: int, out: str, steps: int, *more: object) -> Job:
    flags = ["--train", "store", "--valid", "store", "--out", out, "--steps", steps]
    return Job(*mpirun(ranks), "hvdac", "train", MICRO, *flags, "--batch-size", ranks, *more)


def results(run: str) -> list[dict[str, float]]:
    measured = ("time/", "memory/", "audio_per_second")
    return [{k: v for k, v in line.items() if not k.startswith(measured)} for line in logged(run)]


def kills(count: int, seed: int) -> bool:
    choices, flags = random.Random(seed), ("--batch-size", 4, "--valid-every", 20)
    mid_save = 0
    for number in range(1, count + 1):
        rank, early, delay = choices.randrange(3), choices.random() < 0.15, choices.uniform(0, 2.5)
        with train(3, "broken", 10**6, *flags, "--save-every", 2) as job:
            if early:  # while it imports, joins or restores
                wait_until(lambda: len(job.family()) >= 3)
                delay = 0.5 + 4 * delay
            else:
                job.wait_for("s/step")  # so that a slow machine gets somewhere too
            time.sleep(delay)
            job.rank(rank).kill()
            assert job.wait(60) != 0 and "damaged" not in job.output, job.output
        mid_save += any(Path("broken/checkpoints").glob(".*"))
        at = saved("broken")[-1].step if saved("broken") else None
        print(f"Kill {number}: rank {rank}; the newest checkpoint is step {at}.", file=sys.stderr)
    steps = saved("broken")[-1].step + 10
    for out in ("broken", "unbroken"):
        with train(3, out, steps, *flags) as job:
            assert job.wait(3600) == 0, job.output
    same = {
        "same_state": final_digest("broken") == final_digest("unbroken"),
        "same_metrics": results("broken") == results("unbroken"),
    }
    print(json.dumps({"kills": count, "during_a_save": mid_save, "steps": steps} | same))
    return all(same.values())


def memory(steps: int) -> bool:
    with train(
        1, "run", steps, "--log-every", 10, "--valid-every", 250, "--save-every", 100
    ) as job:
        assert job.wait(7200) == 0, job.output
    peaks = [1024 * line["memory/host_gib"] for line in logged("run")]
    tenth = len(peaks) // 10
    early, late = statistics.median(peaks[tenth : 2 * tenth]), peaks[-1]
    print(json.dumps({"steps": steps, "peak_mib_early": early, "peak_mib_at_the_end": late}))
    return late < 1.02 * early


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "memory"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_store("store", write_corpus(Path("corpus")))
        passed = kills(args.kills, args.seed) if args.what == "kills" else memory(args.steps)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
