"""Does bf16 learn as well as fp32? Trains `tiny` for 600 steps with three seeds in each.

Runs one process a core. Run it again to carry on after an interruption.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def mel_distance(args: argparse.Namespace, precision: str, seed: int) -> float:
    run = args.out / f"{precision}-{seed}"
    command = [sys.executable, "-m", "hvdac", "train", "tiny", "--out", run, "--steps", "600"]
    command += ["--train", args.train, "--valid", args.valid, "--precision", precision]
    subprocess.run([*command, "--set", f"seed={seed}", "--set", "threads=1"], check=True)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return float(last["valid/mel_distance"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = {
            precision: [pool.submit(mel_distance, args, precision, seed) for seed in range(3)]
            for precision in ("bf16", "fp32")
        }
    scores = {name: [run.result() for run in seeds] for name, seeds in runs.items()}
    print(json.dumps({k: {"seeds": v, "mean": statistics.mean(v)} for k, v in scores.items()}))


if __name__ == "__main__":
    main()
