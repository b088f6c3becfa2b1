"""Compares this checkout's training step with that of an earlier revision.

Both run `hvdac benchmark` at the same time, on one core each, so that they meet the same machine.
Each further round swaps the cores. Arguments after the revision go to `hvdac benchmark`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def start(tree: Path, core: int, arguments: list[str]) -> subprocess.Popen[bytes]:
    command = ["taskset", "-c", str(core), sys.executable, "-m", "hvdac", "benchmark", *arguments]
    command += ["--baseline", "none", "--set", "threads=1", "--json"]
    return subprocess.Popen(command, cwd=tree, stdout=subprocess.PIPE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--rounds", type=int, default=2)
    args, arguments = parser.parse_known_args()
    cores, results = sorted(os.sched_getaffinity(0))[:2], {"earlier": [], "now": []}
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", args.revision, "hvdac"], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for _ in range(args.rounds):
            jobs = [start(Path(earlier), cores[0], arguments), start(CHECKOUT, cores[1], arguments)]
            for found, job in zip(results.values(), jobs, strict=True):
                found.append(json.loads(job.communicate()[0])["hvdac"])
            cores.reverse()
    for key in ("step_seconds", "peak_gib"):
        means = {
            side: statistics.mean(one[key] for one in found) for side, found in results.items()
        }
        print(json.dumps({"figure": key} | means | {"ratio": means["now"] / means["earlier"]}))


if __name__ == "__main__":
    main()
