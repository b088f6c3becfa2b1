"""What does the recipe of `tiny-fast` gain? Each question is answered on 2 cores.

`speed` gives the training time, without start-up and validation, to `tiny`'s final mel distance:
for `tiny`, for the new recipe on its model, and for the stock recipe at its best learning rate.
`width` compares Muon with AdamW on that model, and on one twice as wide for four times as long.
`adversarial` ends the runs that presets.py has left in OUT with an adversarial phase.
"""

import argparse
import json
import math
import time
import warnings

import torch
from presets import parse_paths, score, train_on_two_ranks, train_side_by_side

from hvdac import Store
from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import load_config
from hvdac.engine.metrics import gather
from hvdac.report.history import read_run
from hvdac.runs.plan import make_context
from hvdac.tasks.codec.task import CodecTask
from hvdac.workflows.benchmarking.stock import StockStep

TINY = load_config("tiny").settings
NEW_RECIPE = [
    "tiny-fast",
    f"--set=model={json.dumps(TINY.model)}",
    "--set=data.seconds=0.38",
    "--valid-every=1000",
]
LENGTHS = 200, 280, 400, 560, 800  # of the new recipe's runs, which are tried in turn
STOCK_RATES = 3e-4, 1e-3, 3e-3
TRIAL_SECONDS = 50  # for each of those, after which the best carries on
PATIENCE = 4.2  # the stock recipe is given up after so many times the new one's time
RATES = {"adamw": 1e-3, "muon": 3e-3}
ADVERSARIAL_FROM = {"tiny-fast": 1250, "tiny-spectral": 3500}


class StockRun:
    """The paper's recipe in the `dac` package's classes, with a thread for each core."""

    def __init__(self, args: argparse.Namespace, rate: float) -> None:
        changes = f"optimizer.learning_rate={rate}", "average=null", "precision=fp32", "device=cpu"
        config = load_config("tiny", changes)
        self._context = make_context(OneProcess(), config, [Store(args.train)], Store(args.valid))
        self._task = CodecTask(config.settings, self._context)  # for its batches and validation
        self._step = StockStep(config.settings, torch.device("cpu"))
        self.figures = {"learning_rate": rate, "steps": 0, "seconds": 0.0, "mel_distance": math.inf}

    def train(self, seconds: float) -> None:
        """Trains for so much longer, and then validates."""
        began = time.monotonic()
        while time.monotonic() < began + seconds:
            self._step(self._task.finished_audio(self._task.batch(self.figures["steps"])))
            self.figures["steps"] += 1
        self.figures["seconds"] += time.monotonic() - began
        self._task.generator.load_state_dict(self._step.generator.state_dict())
        latest = gather(self._context.cluster, self._task.evaluate())[0]["mel_distance"]
        self.figures["mel_distance"] = min(self.figures["mel_distance"], latest)
        print(json.dumps({"recipe": "stock", "latest": latest} | self.figures), flush=True)


def result(args: argparse.Namespace, name: str) -> dict[str, float]:
    run = read_run(args.out / name)
    seconds = float(run.history.seconds_at(run.step))
    figures = {"steps": run.step, "seconds": seconds, "mel_distance": run.score.values[-1]}
    print(json.dumps({"run": name} | figures), flush=True)
    return figures


def speed(args: argparse.Namespace) -> None:
    train_on_two_ranks(args, "tiny-0", "tiny")
    target = result(args, "tiny-0")["mel_distance"]
    for steps in LENGTHS:
        train_on_two_ranks(args, f"new-{steps}", *NEW_RECIPE, f"--steps={steps}")
        new = result(args, f"new-{steps}")
        if new["mel_distance"] <= target:
            break
    trials = [StockRun(args, rate) for rate in STOCK_RATES]
    for trial in trials:
        trial.train(TRIAL_SECONDS)
    best = min(trials, key=lambda trial: trial.figures["mel_distance"])
    stock = best.figures
    while stock["mel_distance"] > target and stock["seconds"] < PATIENCE * new["seconds"]:
        best.train(TRIAL_SECONDS)
    reached = {
        "new": bool(new["mel_distance"] <= target),
        "stock": bool(stock["mel_distance"] <= target),
    }
    print(json.dumps({"reached": reached, "stock_over_new": stock["seconds"] / new["seconds"]}))


def width(args: argparse.Namespace) -> None:
    for factor, steps in ((1, 100), (2, 400)):
        sizes = (
            f"--set=model.{key}={factor * TINY.model[key]}"
            for key in ("encoder_dim", "decoder_dim")
        )
        shared = [*NEW_RECIPE, *sizes, f"--steps={steps}", "--batch-size=4"]
        runs = {
            f"{kind}-{factor}x": [
                *shared,
                f"--set=optimizer={{type: {kind}, learning_rate: {rate}}}",
            ]
            for kind, rate in RATES.items()
        }
        train_side_by_side(args, runs)
        for name in runs:
            result(args, name)


def adversarial(args: argparse.Namespace) -> None:
    runs = {}
    for preset, step in ADVERSARIAL_FROM.items():
        phases = {"reconstruction": step, "adversarial_freeze": ["encoder", "quantizer"]}
        branch = f"--branch={args.out / preset}-0", f"--checkpoint={step}"
        runs[f"{preset}-adversarial"] = [preset, *branch, f"--set=phases={json.dumps(phases)}"]
    train_side_by_side(args, runs)
    scores = score(args, [str(args.out / name) for name in runs], "--codebooks=8")
    print(json.dumps(dict(zip(runs, scores, strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    questions = {"speed": speed, "width": width, "adversarial": adversarial}
    parser.add_argument("question", choices=questions)
    args = parse_paths(parser)
    warnings.simplefilter("ignore")
    questions[args.question](args)


if __name__ == "__main__":
    main()
