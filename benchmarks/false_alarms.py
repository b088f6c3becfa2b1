"""How often does the check of the fast step reject a right step? It is asked at each of some steps.

The model trains between the checks, so each meets other weights and batches. It needs a GPU.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path

from hvdac.config.loading import load_config
from hvdac.runs.plan import plan_run
from hvdac.runs.request import Request
from hvdac.runs.training import build_task
from hvdac.workflows.common import workflow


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
        for step in range(args.checks):
            task.runner.prepared.clear()
            task.runner.is_fast, task.runner.problem, began = True, None, time.perf_counter()
            task.train_batch(step, task.batch(step))
            seconds = round(time.perf_counter() - began, 1)
            print(json.dumps({"step": step, "seconds": seconds, "alarm": task.runner.problem}))


if __name__ == "__main__":
    main()
