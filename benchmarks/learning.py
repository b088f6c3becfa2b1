"""What makes `tiny` learn faster? Trains each variant with three seeds, one process a core.

Time is the processor time of the updates and their batches, without start-up and validation. A
variant whose steps cost what `tiny`'s do gets as many steps, since timing would only add noise.
Finished runs are kept in OUT, so the same command carries on.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import time
import warnings
from pathlib import Path

SEEDS = range(3)
WITHOUT = {
    "reconstruction": "phases.reconstruction=0",
    "warmup": "optimizer.warmup=0",
    "average": "average=null",
    "revival": "codebooks.revive_after=null",
}
VARIANTS = {
    "stock": [*WITHOUT.values(), "optimizer.learning_rate=1e-4"],  # in the package's own classes
    "tiny": [],
    **{f"no-{name}": [change] for name, change in WITHOUT.items()},
}
SECONDS = {"stock": 600, "tiny": 150, "no-reconstruction": 150}


def train(args: argparse.Namespace, variant: str, seed: int) -> dict[str, float]:
    result = args.out / f"{variant}-{seed}.json"
    if result.exists():
        return json.loads(result.read_text())
    warnings.simplefilter("ignore")
    import torch

    from hvdac import Store
    from hvdac.cluster.protocol import OneProcess
    from hvdac.config.loading import load_config
    from hvdac.engine.metrics import gather
    from hvdac.tasks.codec.stock import StockStep
    from hvdac.tasks.codec.task import CodecTask
    from hvdac.workflows.train import make_context

    changes = [*VARIANTS[variant], f"seed={seed}", "threads=1", "precision=fp32", "device=cpu"]
    config = load_config("tiny", changes)
    context = make_context(OneProcess(), config, [Store(args.train)], Store(args.valid))
    task = CodecTask(config.settings, context)
    stock = StockStep(config.settings, torch.device("cpu")) if variant == "stock" else None
    steps = math.inf if variant in SECONDS else train(args, "tiny", seed)["steps"]
    step, deadline = 0, time.process_time() + SECONDS.get(variant, math.inf)
    while step < steps and time.process_time() < deadline:
        batch = task.batch(step)
        stock(batch["audio"]) if stock else task.train_batch(step, batch)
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
        for variant in variants:
            found = pool.starmap(train, [(args, variant, seed) for seed in SEEDS], 1)
            means = {key: statistics.mean(one[key] for one in found) for key in found[0]}
            print(json.dumps({"variant": variant} | means | {"seeds": found}), flush=True)


if __name__ == "__main__":
    main()
