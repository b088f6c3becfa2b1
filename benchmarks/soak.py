"""Two long checks of reliability, on the tests' smallest codec. Exits with 1 if one fails.

kills:  runs with AdamW and with Muon are killed 300 times in all, at random and inside saves. On
        the same ranks, a run must end bit-identical to an unbroken one. On a changing number of
        ranks, it must have seen the same examples. About a tenth of the kills come during
        start-up, and three tenths are aimed at rank 0 inside a save. It takes an hour on 2 cores.
memory: a Horovod rank's memory must stay flat over 5,000 steps.
"""

import argparse
import contextlib
import json
import operator
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support import (
    LIGHT,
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

# A loss with no weight, whose logged mean changes if any excerpt of the batch does.
WITNESS = """
import hvdac

class Examples(hvdac.Loss):
    def forward(self, output, batch):
        return ((batch.starts * 7 + batch.recordings * 131) % 1009).float()
"""
RANKS = 2
AIMED, EARLY = 0.3, 0.1  # the shares of the kills that are aimed at a save, and at the start-up


def train(ranks: int, out: str, steps: int, *more: object) -> Job:
    flags = ["--train", "store", "--valid", "store", "--out", out, "--steps", steps]
    return Job(*mpirun(ranks), "hvdac", "train", MICRO, *flags, *more)


def results(run: str) -> list[dict[str, float]]:
    measured = ("time/", "memory/", "audio_per_second")
    return [{k: v for k, v in line.items() if not k.startswith(measured)} for line in logged(run)]


def is_saving(run: str) -> bool:
    return any(Path(run, "checkpoints").glob(".tmp*"))


def is_caught_saving(writer: psutil.Process, run: str) -> bool:
    """Leaves the rank suspended if it is inside a save, and otherwise lets it go on."""
    writer.suspend()
    time.sleep(0.01)  # for a system call that is under way
    if not (is_caught := is_saving(run)):
        writer.resume()
    return is_caught


def kill_once(job: Job, run: str, ranks: int, choices: random.Random) -> bool:
    """Kills one rank, and returns whether that left a checkpoint half written."""
    draw, victim = choices.random(), choices.randrange(ranks)
    if draw < EARLY:  # while it imports, joins or restores
        wait_until(lambda: len(job.family()) >= ranks)
        time.sleep(choices.uniform(0.5, 5))
    else:
        job.wait_for("s/step")  # so that a slow machine gets somewhere too
        time.sleep(choices.uniform(0, 0.5))
    if draw > 1 - AIMED:
        victim, writer = 0, job.rank(0)
        wait_until(lambda: is_caught_saving(writer, run), pause=0.002)
    job.rank(victim).kill()
    assert job.wait(60) != 0 and not re.search("checkpoint.*damaged", job.output), job.output
    return draw >= EARLY and is_saving(run)


def kills(count: int, optimizer: str, resizing: bool, choices: random.Random) -> bool:
    flags = ["--valid-every=20", *(f"--set={change}" for change in LIGHT)]
    flags += [f"--set=optimizer.type={optimizer}"]
    flags += ["--set=loss.examples={type: 'witness:Examples', weight: 0}"]
    broken, unbroken = (f"{optimizer}-{resizing}-{name}" for name in ("broken", "unbroken"))
    in_saves = 0
    for number in range(1, count + 1):
        ranks = choices.randint(1, 3) if resizing else RANKS
        with train(ranks, broken, 10**6, *flags, "--save-every=2") as job:
            in_saves += kill_once(job, broken, ranks, choices)
        print(f"Kill {number} of {count}, on {ranks} ranks.", file=sys.stderr)
    steps = saved(broken)[-1].step + 10
    for out in (broken, unbroken):
        with train(RANKS, out, steps, *flags) as job:
            assert job.wait(3600) == 0, job.output
    found, wanted = results(broken), results(unbroken)
    examples = ([(line["step"], line["loss/examples"]) for line in one] for one in (found, wanted))
    same = {"same_examples": operator.eq(*examples)}
    if not resizing:
        same["same_state"] = final_digest(broken) == final_digest(unbroken)
        same["same_metrics"] = found == wanted
    facts = {"optimizer": optimizer, "resizing": resizing, "kills": count, "in_saves": in_saves}
    print(json.dumps(facts | {"steps": steps} | same), flush=True)
    return all(same.values()) and in_saves >= count / 6


def all_kills(count: int, seed: int) -> bool:
    Path("witness.py").write_text(WITNESS)
    choices = random.Random(seed)
    passed = [
        kills(count // 6 if resizing else count // 3, optimizer, resizing, choices)
        for optimizer in ("adamw", "muon")
        for resizing in (False, True)
    ]
    return all(passed)


def memory(steps: int) -> bool:
    flags = "--batch-size=1", "--log-every=10", "--valid-every=250", "--save-every=100"
    with train(1, "run", steps, *flags) as job:
        assert job.wait(7200) == 0, job.output
    peaks = [1024 * line["memory/host_gib"] for line in logged("run")]
    tenth = len(peaks) // 10
    early, late = statistics.median(peaks[tenth : 2 * tenth]), peaks[-1]
    print(json.dumps({"steps": steps, "peak_mib_early": early, "peak_mib_at_the_end": late}))
    return late < 1.02 * early


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "memory"])
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_store("store", write_corpus(Path("corpus")))
        passed = all_kills(args.kills, args.seed) if args.what == "kills" else memory(args.steps)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
