"""How far is the audio of a training step in bf16 from the same weights' in fp32?

It prints the mel distance between the two, from the same codes, for each number of `fp32_stages`.
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

import torch

from hvdac.config.loading import load_config
from hvdac.runs.plan import plan_run
from hvdac.runs.request import Request
from hvdac.runs.training import build_task
from hvdac.scores.spectral import mel_distance
from hvdac.torchkit.device import autocast
from hvdac.torchkit.settings import default_settings
from hvdac.workflows.common import workflow


def distance(args: argparse.Namespace, stages: int) -> float:
    request = Request(
        [args.store], Path("/nonexistent"), None, None, args.init, False, None, "latest"
    )
    changes = "precision=bf16", "compile=false", "batch_size=8", "phases.reconstruction=null"
    with workflow() as cluster, ExitStack() as stores:
        config = load_config(args.config, [*changes, f"fp32_stages={stages}"])
        task = build_task(plan_run(config, request, cluster, 1, stores))
        codec, [batch] = task.generator.eval(), task._batches.split(task.batch(0))
        missing = codec.padded_length(length := batch.audio.shape[2]) - length
        with task.sparing(), default_settings(tf32=False), torch.no_grad():
            codes = codec.encode(torch.nn.functional.pad(batch.audio.to(task.device), (0, missing)))
            wanted = codec.decode(codes)
        with autocast(task.device, torch.bfloat16), torch.no_grad():
            found = codec.decode(codes).float()
        return float(mel_distance(found, wanted, codec.output_rate).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("store", type=Path)
    parser.add_argument("--init", help="trained weights")
    args = parser.parse_args()
    print(json.dumps({stages: round(distance(args, stages), 4) for stages in (0, 1, 2)}))


if __name__ == "__main__":
    main()
