"""How good are the small presets, and how long do they take? Trains each on 2 Horovod ranks.

Time is the whole command's, with start-up and validation. Every run is then scored on the
validation store, beside Opus and Mimi. Finished runs are kept in OUT, so the command carries on.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

from hvdac.config.loading import load_config

SEEDS = {"tiny": 1, "tiny-spectral": 3, "tiny-fast": 3}
METRICS = "mel_distance", "stoi", "pesq", "wer"
RECOGNISER = "facebook/wav2vec2-base-960h"
ON_TWO_RANKS = "timeout", "3600", "horovodrun", "-np", "2", "hvdac"


def parse_paths(parser: argparse.ArgumentParser) -> argparse.Namespace:
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def train(args: argparse.Namespace, name: str, *arguments: str) -> float:
    """Trains the run OUT/NAME unless that has been done, and returns the seconds that it took."""
    timing = args.out / f"{name}.seconds"
    if not timing.exists():
        if (args.out / name).exists():
            raise SystemExit(f"{args.out / name} was interrupted, so it has no time. Remove it.")
        stores = "--train", args.train, "--valid", args.valid, "--out", args.out / name
        began = time.monotonic()
        subprocess.run([*ON_TWO_RANKS, "train", *arguments, *stores], check=True)
        timing.write_text(str(time.monotonic() - began))
    return float(timing.read_text())


def score(args: argparse.Namespace, model: str, *flags: str) -> dict:
    result = args.out / f"{Path(model).name}.json"
    if not result.exists():
        command = [*ON_TWO_RANKS, "evaluate", model, args.valid, "--recogniser", RECOGNISER]
        command += [*(f"--metric={name}" for name in METRICS), *flags, "--json"]
        printed = subprocess.check_output(command, text=True)
        result.write_text(printed[printed.index("{") :])  # horovodrun puts the rank before it
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", action="append", choices=SEEDS)
    parser.add_argument("--seeds", type=int, default=3, help="The most seeds for each preset.")
    args = parse_paths(parser)
    for preset in args.preset or SEEDS:
        rows = []
        for seed in range(min(SEEDS[preset], args.seeds)):
            seconds = train(args, f"{preset}-{seed}", preset, f"--set=seed={seed}")
            flags = f"--codebooks={load_config(preset).settings.model['n_codebooks']}", "--save"
            scores = score(args, str(args.out / f"{preset}-{seed}"), *flags)
            rows.append({"seconds": seconds} | {name: scores[name] for name in METRICS})
        means = {key: statistics.mean(row[key] for row in rows) for key in rows[0]}
        print(json.dumps({"system": preset} | means | {"seeds": rows}), flush=True)
    if not args.preset:
        for name, *flags in (["opus:6"], ["kyutai/mimi", "--codebooks=12"]):
            scores = score(args, name, *flags)
            print(
                json.dumps({"system": name} | {key: scores[key] for key in ("bitrate", *METRICS)})
            )


if __name__ == "__main__":
    main()
