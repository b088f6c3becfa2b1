"""What makes `tiny` learn faster? Trains each variant with three seeds, one process a core.

Time is the processor time of the updates and their batches, without start-up and validation.
Finished runs are kept in OUT, so the same command carries on.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
import warnings
from pathlib import Path

SEEDS = range(3)
STOCK_SECONDS, SECONDS = 600, 150
WITHOUT = {
    "reconstruction": "phases.reconstruction=0",
    "warmup": "optimizer.warmup=0",
    "average": "average=null",
    "from_data": "codebooks.from_data=false",
    "revival": "codebooks.revive_after=null",
}
VARIANTS = {
    "stock": [*WITHOUT.values(), "optimizer.learning_rate=1e-4"],  # in the package's own classes
    "tiny": [],
    "none": list(WITHOUT.values()),
    **{f"no-{name}": [change] for name, change in WITHOUT.items()},
}


def train(args: argparse.Namespace, variant: str, seed: int) -> dict[str, float]:
    result = args.out / f"{variant}-{seed}.json"
    if result.exists():
        return json.loads(result.read_text())
    warnings.simplefilter("ignore")
    import torch

    from hvdac import Store
    from hvdac.cli.training import make_context
    from hvdac.cluster.protocol import OneProcess
    from hvdac.config import load_config
    from hvdac.engine.metrics import gather
    from hvdac.settings import override
    from hvdac.tasks.codec.stock import StockStep
    from hvdac.tasks.codec.task import CodecTask

    changes = [*VARIANTS[variant], f"seed={seed}", "threads=1", "precision=fp32", "device=cpu"]
    config = load_config("tiny", *map(override, changes))
    context = make_context(OneProcess(), config, [Store(args.train)], Store(args.valid))
    task = CodecTask(config.settings, context)
    stock = StockStep(config.settings, torch.device("cpu")) if variant == "stock" else None
    step, deadline = 0, time.process_time() + (STOCK_SECONDS if stock else SECONDS)
    while time.process_time() < deadline:
        batch = task.batch(step)
        stock(batch.audio) if stock else task.train_batch(step, batch)
        step += 1
    if stock:
        task.generator.load_state_dict(stock.generator.state_dict())
    scores, _ = gather(context.cluster, task.evaluate())
    figures = {"steps": step} | {key: scores[key] for key in ("mel_distance", "bitrate_efficiency")}
    result.write_text(json.dumps(figures))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--variant", action="append", choices=VARIANTS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    variants = args.variant or list(VARIANTS)
    with multiprocessing.Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        runs = {v: [pool.apply_async(train, (args, v, seed)) for seed in SEEDS] for v in variants}
        for variant, seeds in runs.items():
            found = [run.get() for run in seeds]
            means = {key: statistics.mean(one[key] for one in found) for key in found[0]}
            print(json.dumps({"variant": variant} | means | {"seeds": found}), flush=True)


if __name__ == "__main__":
    main()
