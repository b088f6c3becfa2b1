"""Extraction beside a bare decode-and-resample loop, and how stores scale.

Each measurement is a process of its own, and its time includes its start.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

RATE = 44100
OPEN_AND_DRAW = """
import sys, time, psutil
from hvdac import Store
from hvdac.data.sampler import Excerpts, Sampling
before, began = psutil.Process().memory_info().rss, time.perf_counter()
excerpts = Excerpts([Store(sys.argv[1])], Sampling(), 0)
excerpts[0]
seconds = time.perf_counter() - began
for position in range(3000):
    excerpts[position]
own = psutil.Process()
print([seconds, (own.memory_info().rss - before) / 1e6, own.num_fds()])
"""


def bare(path: Path) -> float:
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError:
        with av.open(str(path)) as file:
            rate, to_float = file.streams.audio[0].rate, av.AudioResampler("fltp")
            frames = [out for frame in file.decode(audio=0) for out in to_float.resample(frame)]
            samples = np.concatenate([frame.to_ndarray() for frame in frames], 1).T
    mono = samples @ np.full(samples.shape[1], 1 / samples.shape[1], np.float32)
    return len(soxr.resample(mono, rate, RATE) if rate != RATE else mono) / RATE


def measure(*command: object) -> dict[str, float]:
    """Seconds, and the peak memory of the largest process."""
    began = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return {"seconds": time.perf_counter() - began, "peak_mb": usage.ru_maxrss / 1e3}


def extract(source: Path, store: Path, rate: int = RATE) -> dict[str, float]:
    command = ["features", "extract", source, "--out", store, "--sample-rate", rate]
    return measure(sys.executable, "-m", "hvdac", *command)


def throughput(folders: list[Path], work: Path) -> None:
    files = sorted(path for folder in folders for path in folder.rglob("*.*") if path.is_file())
    for copies in (1, 10):
        listing, store = work / "files.txt", work / "store"
        listing.write_text("".join(f"{path.resolve()}\n" for path in files * copies))
        loop, ours = measure(sys.executable, __file__, "bare", listing), extract(listing, store)
        info = [sys.executable, "-m", "hvdac", "features", "info", store, "--json"]
        hours = json.loads(subprocess.check_output(info))["seconds"] / 3600
        for figures in (loop, ours):
            figures["hours_a_minute"] = 60 * hours / figures["seconds"]
        ratio = loop["seconds"] / ours["seconds"]
        print(json.dumps({"hours": hours, "bare": loop, "hvdac": ours, "ratio": ratio}))
        shutil.rmtree(store)


def long_recording(work: Path) -> None:
    minute = np.random.default_rng(0).normal(0, 0.1, 60 * 16000)
    for minutes in (10, 600):
        with soundfile.SoundFile(work / "long.wav", "w", 16000, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        print(json.dumps({"minutes": minutes} | extract(work / "long.wav", work / "store", 16000)))
        shutil.rmtree(work / "store")


def million(work: Path) -> None:
    """A million segments of 16 ms, from a thousand names for one file."""
    soundfile.write(work / "noise.wav", np.random.default_rng(0).normal(0, 0.1, 16 * 16000), 16000)
    with (work / "million.csv").open("w") as table:
        table.write("path,offset,duration,text\n")
        for file in range(1000):
            os.link(work / "noise.wav", work / f"{file}.wav")
            table.writelines(f"{file}.wav,{i * 0.016:.3f},0.016,some words\n" for i in range(1000))
    figures = extract(work / "million.csv", work / "store", 16000)
    opened = subprocess.check_output([sys.executable, "-c", OPEN_AND_DRAW, work / "store"])
    names = "open_seconds", "reader_mb", "open_files"
    print(json.dumps({"extraction": figures} | dict(zip(names, json.loads(opened), strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["throughput", "long", "million", "bare"])
    parser.add_argument("paths", nargs="*", type=Path, help="for throughput: folders of audio")
    args = parser.parse_args()
    if args.what == "bare":
        with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
            sum(pool.imap_unordered(bare, args.paths[0].read_text().splitlines(), 4))
        return
    with tempfile.TemporaryDirectory() as work:
        if args.what == "throughput":
            throughput(args.paths, Path(work))
        else:
            {"long": long_recording, "million": million}[args.what](Path(work))


if __name__ == "__main__":
    main()
