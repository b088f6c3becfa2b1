"""Finished excerpts a second on one core: hvdac's sampler beside audiotools' loader.

    python benchmarks/sampling.py FOLDER...

An excerpt is 0.38 s at 44.1 kHz, and both sides choose, read, level and phase-shift it, in batches
of 72. hvdac reads a store, whose extraction is not timed. audiotools reads the files. In
training, levelling and the shift are part of the step, so "loader" is the rate without them.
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

import numpy as np
import soundfile
import threadpoolctl
import torch
from audiotools.core import util
from audiotools.data import datasets, transforms

from hvdac import Store, add_track
from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import load_config
from hvdac.runs.plan import make_context
from hvdac.sampling.sampler import Sampling
from hvdac.tasks.codec.batches import Batches

RATE, BATCH, CPU = 44100, 72, torch.device("cpu")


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


def batches_of(store: Store, *changes: str) -> Batches:
    config = load_config("dac-44khz", changes)
    with torch.device("meta"):
        codec = config.settings.codec_part().build()
    return Batches(config.settings, codec, make_context(OneProcess(), config, [store], None))


def with_track(store: Store) -> Store:
    """Adds frames of the size of a base model's: 768 values at 50 Hz."""

    def frames(number: int) -> np.ndarray:
        return np.ones((store.lengths[number] // (RATE // 50) + 1, 768), np.float16)

    return add_track(store.path, "teacher", frames, hop=RATE // 50)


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
        plain = batches_of(Store(store))
        figures = {"loader": per_second(lambda at: plain.read(at.start // BATCH, CPU), 60)}
        ours = per_second(lambda at: plain.finish(plain.read(at.start // BATCH, CPU)), 60)
        taught = batches_of(with_track(Store(store)), "data.tracks=[teacher]")
        figures["with a track"] = per_second(lambda at: taught.read(at.start // BATCH, CPU), 60)
        stock = per_second(stock_loader(folders), 4)
    print(json.dumps(figures | {"finished": ours, "stock": stock, "ratio": ours / stock}))


if __name__ == "__main__":
    main()
