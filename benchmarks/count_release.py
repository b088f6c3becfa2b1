"""Counts the GPU step of release 0.1.0, with the counter of `hvdac benchmark --count`.

That release knows no meta device, so this script tells its code that such a tensor is on a GPU.
"""

import json
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch

CHECKOUT = Path(__file__).resolve().parents[1]
counter = runpy.run_path(str(CHECKOUT / "hvdac/torchkit/counting.py"))["WorkCounter"]
warnings.simplefilter("ignore")

with tempfile.TemporaryDirectory() as folder:
    archive = subprocess.check_output(["git", "archive", "1ec4164", "hvdac"], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for file in Path(folder, "hvdac/tasks/codec/fast").glob("*.py"):
        file.write_text(file.read_text().replace("x.is_cuda", "x.is_meta"))
    sys.path.insert(0, folder)
    from hvdac.cli.benchmarking import _noise_store
    from hvdac.cli.training import make_context
    from hvdac.data.store import Store
    from hvdac.tasks.torchkit.kernels import Kernel

    from hvdac.cluster.protocol import OneProcess
    from hvdac.config import load_config
    from hvdac.tasks.codec import task as module

    config = load_config("dac-44khz", {"batch_size": 9, "precision": "bf16", "compile": False})
    context = make_context(OneProcess(), config, [Store(_noise_store(Path(folder), 44100))], None)
    with mock.patch.object(module, "choose_device", return_value=torch.device("meta")):
        task = module.CodecTask(config.settings, context)
    for step in range(2):  # the first fills the caches of windows and filters
        counted = counter()

        def as_compiled(kernel, _, *tensors, counted=counted):
            return counted.as_one_launch("compiled", kernel._eager, *tensors)

        batch = task.batch(step)
        with mock.patch.object(Kernel, "__call__", as_compiled), counted:
            task.train_batch(step, batch)
print(json.dumps(counted.totals()))
