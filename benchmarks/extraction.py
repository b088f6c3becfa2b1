"""Extraction beside a bare decode-and-resample loop, from archives, and at large sizes.

Each measurement is a process of its own, and its time includes its start.

throughput: the FOLDERs once and ten times over, at 44.1 kHz. Beyond the bare loop's work, hvdac
            measures loudness, scales to 16 bits, and writes and checksums the store.
archives:   the same files and transcripts from a folder, from tars and from Parquet files. With
            --against, another checkout extracts each of them too.
long:       the memory for one recording of 10 minutes, and for one of 10 hours.
million:    the time and memory for a manifest of a million segments.
"""

import argparse
import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

RATE = 44100
HERE = Path(__file__).parents[1]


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


def measure(*command: object, **environment: str) -> dict[str, float]:
    """Returns the time, the CPU time of all its processes, and the peak memory of the largest."""
    began = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    times = {"seconds": time.perf_counter() - began, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    return times | {"peak_mb": usage.ru_maxrss / 1e3}


def extract(source: Path, store: Path, rate: int = RATE, code: Path = HERE) -> dict[str, float]:
    command = ["features", "extract", source, "--out", store, "--sample-rate", rate]
    return measure(sys.executable, "-P", "-m", "hvdac", *command, PYTHONPATH=str(code.resolve()))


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
    print(json.dumps(extract(work / "million.csv", work / "store", 16000)))


def pack(members: list[tuple[str, Path]], archive: Path) -> None:
    """Writes a WebDataset tar, or a Parquet file with the 100 rows a group that datasets uses."""
    if archive.suffix == ".parquet":
        import pyarrow.parquet

        writer = None
        for start in range(0, len(members), 100):
            rows = [
                {"audio": {"bytes": path.read_bytes(), "path": name}, "text": "some words"}
                for name, path in members[start : start + 100]
            ]
            table = pyarrow.Table.from_pylist(rows)
            writer = writer or pyarrow.parquet.ParquetWriter(archive, table.schema)
            writer.write_table(table)
        writer.close()
        return
    options = {"compresslevel": 1} if archive.suffix == ".tgz" else {}
    with tarfile.open(archive, "w:gz" if options else "w", **options) as tar:
        for name, path in members:
            tar.add(path, name)
            label = tarfile.TarInfo(f"{Path(name).stem}.txt")
            label.size = len(b"some words")
            tar.addfile(label, io.BytesIO(b"some words"))


def archives(
    folders: list[Path], work: Path, copies: int, repeats: int, other: Path | None
) -> None:
    """The same files and transcripts in a folder, in one archive, and in 32, at 16 kHz."""
    files = sorted(path for folder in folders for path in folder.rglob("*.*") if path.is_file())
    members = [(f"{n:06}{path.suffix}", path) for n, path in enumerate(files * copies)]
    (work / "folder").mkdir()
    for name, path in members:
        shutil.copy(path, work / "folder" / name)
    rows = "".join(f"{name},some words\n" for name, _ in members)
    (work / "folder/metadata.csv").write_text(f"file_name,text\n{rows}")
    sources = ["folder"]
    for kind in ("tar", "tgz", "parquet"):
        sources += [f"one.{kind}", f"32-{kind}s"]
        (work / sources[-1]).mkdir()
        parts = {work / sources[-1] / f"{n}.{kind}": members[n::32] for n in range(32)}
        # In another process, since a child's peak memory starts from that of its parent.
        with multiprocessing.Pool(1) as pool:
            pool.starmap(pack, [(members, work / sources[-2]), *((v, k) for k, v in parts.items())])
    os.sync()
    for source in sources:
        runs = {code: [] for code in (HERE, other) if code}
        for code in [*runs] * repeats:
            runs[code].append(extract(work / source, work / "store", 16000, code))
            shutil.rmtree(work / "store")
        ours, *theirs = (
            {key: round(np.median([run[key] for run in own]), 1) for key in own[0]}
            for own in runs.values()
        )
        against = (
            {"other": theirs[0], "ratio": theirs[0]["seconds"] / ours["seconds"]} if other else {}
        )
        print(json.dumps({"source": source, "files": len(members)} | ours | against), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["throughput", "archives", "long", "million", "bare"])
    parser.add_argument("paths", nargs="*", type=Path, help="folders of audio, for the first two")
    parser.add_argument("--copies", type=int, default=10, help="of each file, in the archives")
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--against", type=Path, help="the checkout of another version")
    args = parser.parse_args()
    if args.what == "bare":
        with multiprocessing.Pool(len(os.sched_getaffinity(0))) as pool:
            sum(pool.imap_unordered(bare, args.paths[0].read_text().splitlines(), 4))
        return
    with tempfile.TemporaryDirectory() as work:
        if args.what == "throughput":
            throughput(args.paths, Path(work))
        elif args.what == "archives":
            archives(args.paths, Path(work), args.copies, args.repeats, args.against)
        else:
            {"long": long_recording, "million": million}[args.what](Path(work))


if __name__ == "__main__":
    main()
