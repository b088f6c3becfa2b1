"""How much of a blocking allreduce does overlap hide? Needs root, to make two nodes.

One job trains dac-44khz on two nodes joined by a rate-capped link. Its steps alternate between
reducing during backward, as usual, and only after it, so that both see the same machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from hvdac import Schedule, Store, Trainer
from hvdac.cluster.launcher import joined
from hvdac.config.loading import load_config
from hvdac.runs.plan import make_context
from hvdac.tasks.codec.task import CodecTask
from hvdac.torchkit.device import choose_device
from hvdac.torchkit.optimizer import Optimizer
from hvdac.workflows.benchmarking.timing import time_stock

WARM_UP, PAIRS = 2, 4
overlapping = Optimizer.reduce_during_backward


class Alternating(CodecTask):
    def train_batch(self, step, batch):
        Optimizer.reduce_during_backward = (lambda _: None) if step % 2 else overlapping
        return super().train_batch(step, batch)


def on_each_rank(store: Path, run: Path) -> None:
    config = load_config("dac-44khz", batch_size=4, threads=1, precision="fp32")
    with joined(horovod=True) as cluster:
        context = make_context(cluster, config, [Store(store)], None)
        stock = time_stock(config, context, choose_device(cluster, "cpu"), 2, "stock")
        schedule = Schedule(steps=WARM_UP + 2 * PAIRS, log_every=1, keep=1)
        Trainer(Alternating(config.settings, context), run, schedule, cluster=cluster).run()
    if cluster.rank == 0:
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()[1:]]
        overlapped, blocking = (
            {
                part: statistics.median(line[f"time/{part}"] for line in lines[WARM_UP + i :: 2])
                for part in ("step", "communication")
            }
            for i in range(2)
        )
        hidden = (blocking["step"] - overlapped["step"]) / blocking["communication"]
        found = {"stock_ddp": stock, "overlapped": overlapped, "blocking": blocking}
        print(json.dumps(found | {"hidden": hidden}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="at 44.1 kHz")
    parser.add_argument("--rate", default="2800mbit")
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        on_each_rank(args.store, args.run)
        return
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from nodes import two_nodes

    with tempfile.TemporaryDirectory() as folder, two_nodes(folder) as nodes:
        nodes.cap(args.rate)
        own = [sys.executable, Path(__file__).resolve(), args.store.resolve(), "--run"]
        subprocess.run([*nodes.launch(), *own, f"{folder}/run"], check=True, timeout=1800)


if __name__ == "__main__":
    main()
