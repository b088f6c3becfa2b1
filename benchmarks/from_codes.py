"""A step from stored codes, beside one that runs a frozen encoder.

Both have the same random codec, losses, batch size and excerpts' length, and take turns in one
process. Each is timed with the config's discriminators and with none.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import hvdac
from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import load_config
from hvdac.formats.export import export
from hvdac.formats.weights import Weights, build_codec
from hvdac.runs.plan import plan_run
from hvdac.runs.request import Request
from hvdac.runs.training import build_task
from hvdac.util.outputs import Outputs
from hvdac.workflows.benchmarking.inputs import noise_store

SIDES = {"frozen_encoder": "freeze=[encoder, quantizer]", "from_codes": "from_codes.track=auto"}
PHASES = {"adversarial": "phases.discriminator=0", "no discriminator": "phases.reconstruction=null"}


def compare(name: str, changes: list[str], request: Request, steps: int) -> dict[str, float]:
    times: dict[str, list[float]] = {side: [] for side in SIDES}
    with ExitStack() as opened:
        configs = {side: load_config(name, [*changes, own]) for side, own in SIDES.items()}
        tasks = {
            side: build_task(plan_run(config, request, OneProcess(), 1, opened))
            for side, config in configs.items()
        }
        for step in range(1 + steps):
            for side, task in tasks.items():
                batch, began = task.batch(step), time.perf_counter()
                float(task.train_batch(step, batch)["loss"].total)  # reading it waits for a GPU
                times[side].append(time.perf_counter() - began)
    seconds = {side: statistics.median(own[1:]) for side, own in times.items()}
    return seconds | {"ratio": seconds["frozen_encoder"] / seconds["from_codes"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="dac-44khz")
    parser.add_argument("--set", action="append", default=["batch_size=4"], metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=3, help="to time, after one of warm-up")
    args = parser.parse_args()
    settings = load_config(args.config, args.set).settings
    with tempfile.TemporaryDirectory() as scratch:
        folder, tensors = Path(scratch), build_codec(settings.model, args.config).state_dict()
        model, store = folder / "model.safetensors", noise_store(folder, settings.data_rate())
        export(Weights(settings.model, tensors, settings.data.level_rule()), model, None, Outputs())
        hvdac.tokenize(model, store, track="codes").close()
        request = Request([store], folder / "run", None, None, str(model), False, None, "latest")
        for phase, change in PHASES.items():
            figures = compare(args.config, [*args.set, change], request, args.steps)
            print(json.dumps({"phase": phase} | figures), flush=True)


if __name__ == "__main__":
    main()
