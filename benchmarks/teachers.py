"""What does a teacher gain? Trains a preset with neither loss, with each and with both.

    python benchmarks/teachers.py tiny-taught TRAIN VALID OUT [--seeds 1] [--variants NAME...]

First, a short run of each variant under `horovodrun -np 2` gives the time of its step. The preset
then trains for its own steps, and every other variant for as many as take the same time. Whisper
teaches, and wav2vec2 judges. Run it again to carry on after an interruption.

With --side-by-side, the long runs are single processes, one to a core. That gives the same models
up to rounding, and sooner.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hvdac
from hvdac.config.loading import load_config
from hvdac.models.teachers import DEFAULT_TEACHER

HVDAC = [sys.executable, "-m", "hvdac"]
LAUNCH = [*HVDAC, "launch", "--horovodrun", "-np", "2"]
VARIANTS = {
    "neither": (),
    "output": ("teacher",),
    "tokens": ("distillation",),
    "both": ("teacher", "distillation"),
}
OWN_PRESETS = {"teacher": "tiny-taught", "distillation": "tiny-semantic"}  # for a missing weight
TIMED_STEPS, JUDGE = 60, "facebook/wav2vec2-base-960h"


def train(args: argparse.Namespace, variant: str, run: Path, launch: list, **settings: int) -> None:
    own = load_config(args.preset).settings.loss
    for name, preset in OWN_PRESETS.items():
        loss = own.get(name) or load_config(preset).settings.loss[name]
        settings[f"loss.{name}"] = loss if name in VARIANTS[variant] else None
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    command = [*launch, *HVDAC, "train", args.preset, "--train", args.train, "--out", run, *flags]
    subprocess.run(command, check=True)


def step_seconds(args: argparse.Namespace, variant: str) -> float:
    run = args.out / f"timed-{variant}"
    train(args, variant, run, LAUNCH, steps=TIMED_STEPS, log_every=10)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return statistics.median(line["time/step"] for line in lines if line["step"] > 10)


def scores(args: argparse.Namespace, run: Path) -> dict[str, float]:
    if not (saved := run / "scores.json").exists():
        most = load_config(args.preset).settings.model["n_codebooks"]
        command = [*HVDAC, "evaluate", run, args.valid, "--json", "--recogniser", JUDGE]
        command += [f"--metric={name}" for name in ("wer", "pesq", "stoi", "pnmi", "token_bits")]
        command += ["--codebooks=1", f"--codebooks={most}"]
        saved.write_bytes(
            subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        )
    found = json.loads(saved.read_text())
    first = {
        f"{name} of codebook 1": found["codebooks"]["1"][name] for name in ("wer", "token_bits")
    }
    return {name: found[name] for name in ("wer", "pesq", "stoi", "pnmi")} | first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--side-by-side", action="store_true")
    args = parser.parse_args()
    config = load_config(args.preset)
    taught = tuple(name for name in OWN_PRESETS if name in config.settings.loss)
    [itself] = (variant for variant, losses in VARIANTS.items() if losses == taught)
    hvdac.embed(DEFAULT_TEACHER, args.train, track="teacher").close()
    seconds = {x: step_seconds(args, x) for x in dict.fromkeys([itself, *args.variants])}
    steps = {x: round(config.schedule.steps * seconds[itself] / own) for x, own in seconds.items()}

    def trained(variant: str, seed: int) -> dict[str, float]:
        run, settings = args.out / f"{variant}-{seed}", {"steps": steps[variant], "seed": seed}
        if not (run / "scores.json").exists():
            launch = [] if args.side_by_side else LAUNCH
            train(args, variant, run, launch, threads=1, **settings)
        return scores(args, run)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if args.side_by_side else 1) as pool:
        jobs = [
            (x, pool.submit(trained, x, seed)) for seed in range(args.seeds) for x in args.variants
        ]
    for variant in args.variants:
        seeds = [job.result() for own, job in jobs if own == variant]
        means = {key: round(statistics.mean(one[key] for one in seeds), 4) for key in seeds[0]}
        cost = {
            "variant": variant,
            "step_seconds": round(seconds[variant], 4),
            "steps": steps[variant],
        }
        print(json.dumps(cost | means | {"seeds": seeds}))


if __name__ == "__main__":
    main()
