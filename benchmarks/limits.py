"""How near is each part of a CPU's step to the limit of its arithmetic or its memory?

One step is profiled, and another has its FLOP and bytes counted, by the kind of operation. The
limits are those of one large matrix product and one large copy, on the same threads.
"""

import argparse
import json
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import hvdac
from hvdac.config.loading import load_config
from hvdac.runs.plan import make_context
from hvdac.torchkit.kernels.products import multiply
from hvdac.workflows.common import workflow

KINDS = {
    "matrix products": r"(add|badd)?b?mm_?|_linear_pointwise",
    "oneDNN's convolutions": r".*convolution.*",
    "copies": r"copy_|cat|clone|stack|constant_pad_nd|fill_|zero_",
}


def kind_of(name: str) -> str:
    own = name.rpartition("::")[2]
    return next((kind for kind, names in KINDS.items() if re.fullmatch(names, own)), "the rest")


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flop, self.bytes = Counter(), Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, kind = operator(*args, **kwargs or {}), kind_of(operator.overloadpacket.__name__)
        if kind == "matrix products":  # of which the last two tensors are the factors
            left = [x for x in args if isinstance(x, torch.Tensor)][-2]
            self.flop[kind] += 2 * result.numel() * left.shape[-1]
        elif formula := flop_registry.get(operator.overloadpacket):
            self.flop[kind] += formula(*args, **kwargs or {}, out_val=result)
        elif kind == "copies":
            self.bytes[kind] += 2 * sum(x.nbytes for x in pytree.tree_leaves(result))
        return result


def least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="at 44.1 kHz")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    config = load_config("dac-44khz", ["batch_size=4", "precision=fp32", *args.overrides])
    with workflow() as cluster, hvdac.Store(args.store) as store:
        task = config.task_class(config.settings, make_context(cluster, config, [store], None))
        with torch.compiler.set_stance("force_eager"), Counting() as counted:
            task.train_batch(0, task.batch(0))
        task.train_batch(1, task.batch(1))
        with torch.profiler.profile() as profile:
            task.train_batch(2, task.batch(2))
        square, long, other = torch.ones(3072, 3072), torch.ones(1 << 26), torch.ones(1 << 26)
        flops = 2 * 3072**3 / least_seconds(lambda: multiply(square, square))
        speed = 2 * long.nbytes / least_seconds(lambda: other.copy_(long))
    print(json.dumps({"GFLOP/s": flops / 1e9, "GB/s": speed / 1e9}))
    seconds: Counter[str] = Counter()
    for event in profile.key_averages():
        seconds[kind_of(event.key)] += event.self_cpu_time_total / 1e6
    for kind, own in seconds.most_common():
        least = counted.flop[kind] / flops + counted.bytes[kind] / speed
        print(json.dumps({"kind": kind, "seconds": own, "of its limit": least / own or None}))
    print(profile.key_averages().table("self_cpu_time_total", row_limit=20))


if __name__ == "__main__":
    main()
