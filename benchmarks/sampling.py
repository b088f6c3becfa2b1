"""Finished excerpts a second on one core: hvdac's sampler beside audiotools' loader.

    python benchmarks/sampling.py FOLDER...

An excerpt is 0.38 s at 44.1 kHz, and both sides choose, read, level and phase-shift it, in batches
of 72. hvdac reads a store, whose extraction is not timed. audiotools reads the files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import soundfile
import threadpoolctl
import torch
from audiotools.core import util
from audiotools.data import datasets, transforms

from hvdac import Store
from hvdac.sampling.sampler import Excerpts, Sampling

RATE, BATCH = 44100, 72


def per_second(make_batch: Callable[[range], object], batches: int) -> float:
    make_batch(range(BATCH))
    began = time.perf_counter()
    for start in range(BATCH, (batches + 1) * BATCH, BATCH):
        make_batch(range(start, start + BATCH))
    return batches * BATCH / (time.perf_counter() - began)


def stock_loader(folders: list[str]) -> Callable[[range], object]:
    def header(path: str) -> util.Info:
        with soundfile.SoundFile(path) as file:
            return util.Info(file.samplerate, file.frames)

    util.info = header  # its own needs a function that torchaudio no longer has
    steps = (
        transforms.VolumeNorm(("const", -16)),
        transforms.RescaleAudio(),
        transforms.ShiftPhase(),
    )
    finish = transforms.Compose(*steps)
    groups = []
    for folder in folders:
        files = datasets.AudioLoader([folder], ext=[".flac", ".ogg", ".wav"])
        groups.append(
            datasets.AudioDataset(files, RATE, duration=Sampling.seconds, transform=finish)
        )
    mix = datasets.ConcatDataset(groups)

    def make_batch(positions: range) -> object:
        batch = mix.collate([mix[position] for position in positions])
        return finish(batch["signal"], **batch["transform_args"])

    return make_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", help="one group each")
    folders = parser.parse_args().folders
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as store:
        extract = ["features", "extract", *folders, "--out", store, "--sample-rate", str(RATE)]
        subprocess.run([sys.executable, "-m", "hvdac", *extract], check=True)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        threadpoolctl.threadpool_limits(1)
        excerpts = Excerpts([Store(store)], Sampling(), seed=0)
        ours = per_second(excerpts.batch, 60)
        stock = per_second(stock_loader(folders), 4)
    print(json.dumps({"hvdac": ours, "stock": stock, "ratio": ours / stock}))


if __name__ == "__main__":
    main()
