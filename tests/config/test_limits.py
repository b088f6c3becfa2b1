"""Input far beyond real use is refused, in a process with little memory, naming the limit."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run, write

pytestmark = pytest.mark.slow

# One process tries all the commands, since it takes seconds to import torch.
CAPPED = """
import contextlib, io, json, resource, sys, psutil
import hvdac.workflows.train, hvdac.tasks.codec.task
from hvdac.cli.main import run
most = psutil.Process().memory_info().data + (1 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (most, most))
results = []
for command in json.loads(sys.argv[1]):
    sys.argv = ["hvdac", *command.split()]
    with contextlib.redirect_stderr(io.StringIO()) as said:
        results.append((run(), said.getvalue()))
json.dump(results, open("results.json", "w"))
"""


def test_input_past_a_limit_is_refused_under_a_cap_on_memory(store):
    write("slow.wav", np.zeros(100_000), 1)
    Path("line.jsonl.gz").write_bytes(gzip.compress(b"a" * (1 << 24)) * 64)  # a line of 1 GiB
    Path("deep.jsonl").write_text('{"path": ' + "[" * 200_000 + "]" * 200_000 + "}")
    Path("deep.yaml").write_text("model: " + "[" * 2000)
    levels = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 10)}]" for n in range(12)]
    Path("aliases.yaml").write_text("\n".join(["k0: &k0 0", *levels]))
    extract = "features extract --sample-rate 16000 --out new"
    train = f"train tiny --train {store} --out run --set"
    limits = {
        f"{extract} slow.wav": "1,000 to 3,072,000 Hz",
        f"{extract} line.jsonl.gz": "16,777,216",
        f"{extract} deep.jsonl": "deep.jsonl, line 1: it is nested past",
        f"{extract} --recipe aliases.yaml": "1,000,000 values",
        "config aliases.yaml": "1,000,000 values",
        "config deep.yaml": "limit of 64",
        f"{train} model={'[' * 2000}": "limit of 64",
        f"{train} model.decoder_dim=10000000": "16384",
        f"{train} model.encoder_dim=16000": "2 billion",
        f"{train} model.n_codebooks=1000000": "1024",
        f"{train} batch_size=1000000000": "16777216",
        f"{train} batch_size=1000000": "limit is 2 for each rank",
        f"{train} data.seconds=1000000": "3600",
    }
    run(sys.executable, "-c", CAPPED, json.dumps([*limits]))
    results = json.loads(Path("results.json").read_text())
    for (command, limit), (status, said) in zip(limits.items(), results, strict=True):
        assert status == 2 and limit in said, (command[:200], said)
