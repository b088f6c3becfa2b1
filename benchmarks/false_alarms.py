"""How often does the check of the fast step reject a right step? It is asked at each of some steps.

The model trains between the checks, so each meets other weights and batches. On a CPU, each
kernel's formula stands in for it, and a recording for the graphs.
"""

import argparse
import functools
import json
import time
from contextlib import ExitStack
from pathlib import Path

from hvdac.config.loading import load_config
from hvdac.runs.plan import plan_run
from hvdac.runs.request import Request
from hvdac.runs.training import build_task
from hvdac.torchkit.kernels import formulas, fused
from hvdac.torchkit.step.runner import StepRunner
from hvdac.workflows.common import workflow


def use_formulas() -> None:
    def kernel(name: str, *arguments: object) -> None:
        summed = arguments[6:8] if name == "activate_backward" else ()  # a bias's and an alpha's
        for output, values, _ in getattr(formulas, name)(*arguments):
            adds = name == "weight_norm_backward" or any(output is one for one in summed)
            output.add_(values) if adds else output.copy_(values)

    for name in "activate activate_backward weight_norm weight_norm_backward l1_distances".split():
        getattr(fused, f"_{name}")._backend_fns[None] = functools.partial(kernel, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("store", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--init", help="trained weights to start from")
    parser.add_argument("--checks", type=int, default=50)
    args = parser.parse_args()
    request = Request(
        [args.store], Path("/nonexistent"), None, None, args.init, False, None, "latest"
    )
    with workflow() as cluster, ExitStack() as stores:
        config = load_config(args.config, args.overrides)
        task = build_task(plan_run(config, request, cluster, 1, stores))
        if task.device.type == "cpu":
            use_formulas()
            own = task, task.allreduces, task.device, "auto"
            task.runner = StepRunner(*own, graphs=True, fused=True)
        for step in range(args.checks):
            task.runner.prepared.clear()
            task.runner.is_fast, task.runner.problem, began = True, None, time.perf_counter()
            task.train_batch(step, task.batch(step))
            seconds = round(time.perf_counter() - began, 1)
            print(json.dumps({"step": step, "seconds": seconds, "alarm": task.runner.problem}))


if __name__ == "__main__":
    main()
