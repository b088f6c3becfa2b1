"""What does a teacher gain? Trains a preset with neither loss, with each and with both.

    python benchmarks/teachers.py tiny-taught TRAIN VALID OUT [--seeds 1] [--variants NAME...]

First the variants take steps in turns under `horovodrun -np 2`, which gives the time of each one's
step on the same machine. The preset then trains for its own steps, and every other variant for as
many as take the same time. Whisper teaches, and wav2vec2 judges. Run it again to carry on after an
interruption.

With --side-by-side, the long runs are single processes, one to a core. That gives the same models
up to rounding, and sooner.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hvdac
from hvdac.config.loading import load_config
from hvdac.models.teachers import DEFAULT_TEACHER
from hvdac.runs.plan import make_context
from hvdac.util.files import write_json
from hvdac.workflows.common import workflow

HVDAC = [sys.executable, "-m", "hvdac"]
LAUNCH = [*HVDAC, "launch", "--horovodrun", "-np", "2"]
VARIANTS = {
    "neither": (),
    "output": ("teacher",),
    "tokens": ("distillation",),
    "both": ("teacher", "distillation"),
}
OWN_PRESETS = {"teacher": "tiny-taught", "distillation": "tiny-semantic"}  # for a missing weight
TIMED_STEPS, TIMES, JUDGE = 40, "step-seconds.json", "facebook/wav2vec2-base-960h"


def changes_for(preset: str, variant: str) -> list[str]:
    own, changes = load_config(preset).settings.loss, []
    for name, lender in OWN_PRESETS.items():
        loss = own.get(name) or load_config(lender).settings.loss[name]
        changes.append(f"loss.{name}={json.dumps(loss if name in VARIANTS[variant] else None)}")
    return changes


def time_steps(args: argparse.Namespace) -> None:
    """Writes the median seconds of each variant's step. It runs under the launcher."""
    with workflow(horovod=True) as cluster, hvdac.Store(args.train) as store:
        tasks, times = {}, {variant: [] for variant in VARIANTS}
        for variant in VARIANTS:
            config = load_config(args.preset, changes_for(args.preset, variant))
            context = make_context(cluster, config, [store], None)
            tasks[variant] = config.task_class(config.settings, context)
        for step, (variant, task) in itertools.product(range(TIMED_STEPS), tasks.items()):
            began = time.perf_counter()
            task.train_batch(step, task.batch(step))
            times[variant].append(time.perf_counter() - began)
        if cluster.rank == 0:
            write_json(args.out / TIMES, {x: statistics.median(own) for x, own in times.items()})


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
    parser.add_argument("--time-steps", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time_steps:
        return time_steps(args)
    config = load_config(args.preset)
    taught = tuple(name for name in OWN_PRESETS if name in config.settings.loss)
    [itself] = (variant for variant, losses in VARIANTS.items() if losses == taught)
    hvdac.embed(DEFAULT_TEACHER, args.train, track="teacher").close()
    if not (args.out / TIMES).exists():
        subprocess.run([*LAUNCH, sys.executable, *sys.argv, "--time-steps"], check=True)
    print(json.dumps(seconds := json.loads((args.out / TIMES).read_text())))
    steps = {x: round(config.schedule.steps * seconds[itself] / own) for x, own in seconds.items()}

    def trained(variant: str, seed: int) -> dict[str, float]:
        run, launch = args.out / f"{variant}-{seed}", [] if args.side_by_side else LAUNCH
        changes = [*changes_for(args.preset, variant), f"steps={steps[variant]}", f"seed={seed}"]
        command = [*launch, *HVDAC, "train", args.preset, "--train", args.train, "--out", run]
        if not (run / "scores.json").exists():
            subprocess.run([*command, *(f"--set={x}" for x in [*changes, "threads=1"])], check=True)
        return scores(args, run)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if args.side_by_side else 1) as pool:
        jobs = [
            (x, pool.submit(trained, x, seed)) for seed in range(args.seeds) for x in args.variants
        ]
    for variant in args.variants:
        seeds = [job.result() for own, job in jobs if own == variant]
        means = {key: round(statistics.mean(one[key] for one in seeds), 4) for key in seeds[0]}
        cost = {"variant": variant, "steps": steps[variant]}
        print(json.dumps(cost | means | {"seeds": seeds}))


if __name__ == "__main__":
    main()
