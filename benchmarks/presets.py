"""How good are the small presets, and how long do they take?

Each preset's first seed is trained on 2 Horovod ranks, and the whole command is timed. The ranks
change a run only by rounding, so its other seeds are trained side by side, one process each, which
is quicker. Every run is then scored on the validation store, beside Opus and Mimi. Finished runs
are kept in OUT, so the same command carries on.

TRAIN and VALID are stores of speech at 16 kHz. Where VALID has no transcripts, word errors are
counted against what the recogniser hears in the originals.
"""

import argparse
import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hvdac.config.loading import load_config

SEEDS = {"tiny": 1, "tiny-spectral": 3, "tiny-fast": 3}
BASELINES = {"opus:6": [], "kyutai/mimi": ["--codebooks=12"]}
METRICS = "mel_distance", "stoi", "pesq", "wer"
RECOGNISER = "facebook/wav2vec2-base-960h"


def parse_paths(parser: argparse.ArgumentParser) -> argparse.Namespace:
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def train_command(args: argparse.Namespace, name: str) -> list[str | Path]:
    return [
        "hvdac",
        "train",
        "--train",
        args.train,
        "--valid",
        args.valid,
        "--out",
        args.out / name,
    ]


def train_on_two_ranks(args: argparse.Namespace, name: str, *arguments: str) -> float:
    """Trains the run OUT/NAME unless that has been done, and returns the seconds that it took."""
    timing = args.out / f"{name}.seconds"
    if not timing.exists():
        if (args.out / name).exists():
            raise SystemExit(f"{args.out / name} was interrupted, so it has no time. Remove it.")
        launcher, began = ["timeout", "3600", "horovodrun", "-np", "2"], time.monotonic()
        subprocess.run([*launcher, *train_command(args, name), *arguments], check=True)
        timing.write_text(str(time.monotonic() - began))
    return float(timing.read_text())


def train_side_by_side(
    args: argparse.Namespace,
    runs: dict[str, list[str]],
    stores: dict[str, argparse.Namespace] | None = None,
) -> None:
    """Trains each named run, two at a time, on one thread each. `stores` replace `args`."""

    def train(name: str) -> None:
        command = train_command(stores[name] if stores else args, name)
        subprocess.run([*command, *runs[name], "--set=threads=1"], check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, runs))


def score(args: argparse.Namespace, models: list[str], *flags: str) -> list[dict]:
    """Returns the models' scores, with all of their codebooks unless the flags say otherwise."""
    result = args.out / f"{Path(models[0]).name}.json"
    if not result.exists():
        command = ["hvdac", "evaluate", *models, args.valid, "--recogniser", RECOGNISER, "--json"]
        command += [*(f"--metric={name}" for name in METRICS), *flags]
        result.write_bytes(subprocess.check_output(command))
    found = json.loads(result.read_text())
    scores = found["models"].values() if len(models) > 1 else [found]
    return [{key: own[key] for key in ("bitrate", *own["unscored"])} for own in scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", action="append", choices=[*SEEDS, *BASELINES])
    args = parse_paths(parser)
    for system in args.system or [*SEEDS, *BASELINES]:
        if system in BASELINES:
            print(json.dumps({"system": system} | score(args, [system], *BASELINES[system])[0]))
            continue
        runs = {f"{system}-{seed}": [system, f"--set=seed={seed}"] for seed in range(SEEDS[system])}
        first, *others = runs
        seconds = train_on_two_ranks(args, first, *runs[first])
        train_side_by_side(args, {name: runs[name] for name in others})
        codebooks = load_config(system).settings.model["n_codebooks"]
        seeds = score(args, [str(args.out / name) for name in runs], f"--codebooks={codebooks}")
        means = {key: statistics.mean(seed[key] for seed in seeds) for key in seeds[0]}
        print(json.dumps({"system": system, "seconds": seconds} | means | {"seeds": seeds}))


if __name__ == "__main__":
    main()
