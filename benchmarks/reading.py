"""Reading excerpts at scale: from many shards, from a slow file system, and from a huge index.

    python benchmarks/reading.py shards|latency|index [--against CHECKOUT]

shards:  the same recordings are read from few shards and from many.
latency: a preloaded library delays every open and read, as a network file system would.
index:   the time to the first batch, and the memory, with a synthetic index of 40 million
         recordings. Its shards are links to one file, and neither figure includes torch.

Each measurement is a process of its own. With --against, the hvdac in that checkout also writes
and reads the same audio, in the same run.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import psutil
import soundfile

import hvdac
from hvdac import Store


def module(name: str) -> ModuleType:
    """Imports one of hvdac's modules. A checkout of release 0.2.0 has them all in `data`."""
    if Path(hvdac.__file__).with_name("data").joinpath("store.py").exists():
        name = f"data.{name.partition('.')[2]}"
    return importlib.import_module(f"hvdac.{name}")


Excerpts, Sampling = module("sampling.sampler").Excerpts, module("sampling.sampler").Sampling
RATE, RECORDINGS, SECONDS = 44100, 2000, 2

# Adds 2 ms to every call that opens or reads one of a store's files, as a network would.
SLOW_FILES = """
#include <dlfcn.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>
static bool is_slow[1 << 16];
#define REAL(name, ...) static auto real = (long (*)(__VA_ARGS__))dlsym(RTLD_NEXT, #name)
#define OPEN(name) extern "C" int name(const char *path, int flags, int mode) { \\
    REAL(name, const char *, int, int); \\
    bool slow = strstr(path, ".h5") || strstr(path, "store.json"); \\
    if (slow) usleep(2000); \\
    int file = real(path, flags, mode); \\
    if (file >= 0) is_slow[file] = slow; \\
    return file; }
#define PREAD(name) extern "C" ssize_t name(int file, void *to, size_t count, off_t at) { \\
    REAL(name, int, void *, size_t, off_t); \\
    if (file >= 0 && is_slow[file]) usleep(2000); \\
    return real(file, to, count, at); }
OPEN(open) OPEN(open64) PREAD(pread) PREAD(pread64)
extern "C" ssize_t read(int file, void *to, size_t count) {
    REAL(read, int, void *, size_t);
    if (file >= 0 && is_slow[file]) usleep(2000);
    return real(file, to, count);
}
"""


def child(*arguments: object, checkout: Path | None = None, **environment: str) -> dict:
    environment |= {"OPENBLAS_NUM_THREADS": "1"}
    if checkout:
        environment["PYTHONPATH"] = str(checkout.resolve())
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def write_store(audio: str, out: str, shards: str) -> dict:
    """Extracts in this process, with the cut into shards forced."""
    planner = module("extraction.plan")
    planner._MAX_ENTRIES = -(-RECORDINGS // int(shards))  # the sizes alone would give about 32
    recipes = module("corpus.recipe")
    recipe = recipes.Recipe(RATE, {"audio": recipes.Group([audio])})
    module("extraction.extract").extract_here(Path(out), recipe, Path())
    return {"shards": len(Store(out).header["files"]) - 1}


def read_batches(store: str, size: str, seconds: str, *tracks: str) -> dict:
    """Reads batches as a rank's prefetching thread does, from a store that was just opened.

    So nearly every read is the first from its shard, which is the slowest.
    """
    sampling = Sampling(tracks=tracks) if tracks else Sampling()
    excerpts, batch, done = Excerpts([Store(store)], sampling, seed=0), int(size), 0
    read = getattr(excerpts, "batch", lambda positions: [excerpts[at] for at in positions])
    began, cpu_began = time.perf_counter(), time.process_time()
    while time.perf_counter() - began < float(seconds):
        read(range(done, done + batch))
        done += batch
    wall, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    return {"a_second": round(done / wall), "a_cpu_second": round(done / cpu)}


def wait_for_the_gil(store: str) -> dict:
    """Measures how late the main thread wakes from sleeps of 1 ms, while another thread reads."""
    reader = threading.Thread(target=read_batches, args=(store, "9", "4"))
    reader.start()
    late = []
    while reader.is_alive():
        began = time.perf_counter()
        time.sleep(0.001)
        late.append(1000 * (time.perf_counter() - began) - 1)
    return {"mean_wait_ms": round(np.mean(late), 2), "p99_ms": round(np.percentile(late, 99), 2)}


def first_batch(by: str, *stores: str) -> dict:
    """The time counts from the start of the process, so it includes the imports."""
    own = psutil.Process()
    excerpts = Excerpts([Store(store) for store in stores], Sampling(by=by), seed=0)
    excerpts.batch(range(72))
    seconds = time.time() - own.create_time()
    for start in range(72, 3000, 72):
        excerpts.batch(range(start, start + 72))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "recordings": sum(len(group) for group in excerpts.mix.groups),
        "hours": round(excerpts.mix.total_samples() / RATE / 3600),
        "seconds": round(seconds, 2),
        "peak_resident_mb": int(status["VmHWM"].split()[0]) // 1000,
    }


def store_of(work: Path, count: int, seconds: int, shards: int, checkout: Path | None) -> Path:
    """Returns a store of noise that `checkout` has written, in this run or an earlier one."""
    audio = work / f"audio-{count}"
    store = work / f"store-{count}-{shards}{'-other' if checkout else ''}"
    if not audio.exists():
        audio.mkdir(parents=True)
        random = np.random.default_rng(0)
        for number in range(count):
            soundfile.write(audio / f"{number}.wav", random.normal(0, 0.1, seconds * RATE), RATE)
    if not (store / "store.json").exists():
        assert child("write_store", audio, store, shards, checkout=checkout)["shards"] == shards
    return store


def shards(work: Path, against: Path | None) -> None:
    for writer, reader in dict.fromkeys([(None, None), (against, against), (against, None)]):
        stores = [store_of(work, RECORDINGS, SECONDS, count, writer) for count in (32, 2000)]
        runs = [child("read_batches", store, 72, 4, checkout=reader) for store in 3 * stores]
        few, many = np.median(np.reshape([run["a_cpu_second"] for run in runs], (3, 2)), axis=0)
        case = {"writer": str(writer or "this"), "reader": str(reader or "this")}
        print(json.dumps(case | {"32 shards": few, "2000 shards": many, "ratio": many / few}))


def latency(work: Path, against: Path | None) -> None:
    library = work / "slow.so"
    compiler = ["c++", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-xc++", "-", "-o", library, "-ldl"]
    subprocess.run(compiler, input=SLOW_FILES.encode(), check=True)
    for writer, reader in dict.fromkeys([(None, None), (against, against), (against, None)]):
        store = store_of(work, RECORDINGS, SECONDS, 2000, writer)
        slow = {"checkout": reader, "LD_PRELOAD": str(library)}
        case = {"writer": str(writer or "this"), "reader": str(reader or "this")}
        for batch in (9,) if writer else (9, 72):
            local = child("read_batches", store, batch, 5, checkout=reader)["a_second"]
            delayed = child("read_batches", store, batch, 5, **slow)["a_second"]
            print(json.dumps(case | {"batch": batch, "local": local, "delayed": delayed}))
        print(json.dumps(case | child("wait_for_the_gil", store, **slow)))
    store, frames = (
        store_of(work, RECORDINGS, SECONDS, 2000, None),
        np.ones((50 * SECONDS, 768), "f2"),
    )
    hvdac.add_track(store, "teacher", lambda number: frames, hop=RATE // 50, overwrite=True).close()
    for batch in 9, 72:
        found = child("read_batches", store, batch, 5, "teacher", LD_PRELOAD=str(library))
        print(
            json.dumps(
                {"track": "768 values at 50 Hz", "batch": batch, "delayed": found["a_second"]}
            )
        )


def enlarge(small: Path, large: Path, recordings: int, shard_count: int) -> None:
    """Writes a store whose index has these many rows, and whose shards are links to one file.

    The columns of text stay empty. Drawing and reading an excerpt never touches them.
    """
    from hvdac.extraction.jobs import file_facts
    from hvdac.store.folder import shard_name
    from hvdac.store.index import IndexWriter
    from hvdac.store.writer import new_hdf5

    large.mkdir()
    store = Store(small)
    names = [shard_name(number) for number in range(shard_count)]
    for name in names:
        os.link(small / shard_name(0), large / name)
    with new_hdf5(large / "index.h5") as file:
        index = IndexWriter(file, mel=False, codes=False)
        for start in range(0, recordings, 500_000):
            rows = np.arange(start, min(start + 500_000, recordings))
            batch = {name: store.column(name)[rows % len(store)] for name in ("start", "length")}
            batch |= {"shard": rows * shard_count // recordings, "channels": np.ones_like(rows)}
            index.add(batch | {"group": np.zeros_like(rows)})
        index.flush()
    files = dict.fromkeys(names, store.header["files"][shard_name(0)])
    files["index.h5"] = file_facts(large / "index.h5")
    header = store.header | {"spans": index.spans, "files": files}
    (large / "store.json").write_text(json.dumps(header))


def index(work: Path, against: Path | None) -> None:
    """40 million recordings of 9 seconds, in 20,000 shards."""
    small = store_of(work, 1, 9, 1, None)
    for count in (1, 4):
        stores = [work / f"{number}-of-{count}" for number in range(count)]
        for store in stores:
            if not (store / "store.json").exists():
                enlarge(small, store, 40_000_000 // count, 20_000 // count)
        for by in ("recording", "duration"):
            print(json.dumps({"stores": count, "by": by} | child("first_batch", by, *stores)))


def main() -> None:
    functions = write_store, read_batches, wait_for_the_gil, first_batch
    steps = {step.__name__: step for step in functions}
    if sys.argv[1:2] and sys.argv[1] in steps:
        print(json.dumps(steps[sys.argv[1]](*sys.argv[2:])))
        return
    benchmarks = {benchmark.__name__: benchmark for benchmark in (shards, latency, index)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--against", type=Path, help="a checkout of release 0.2.0 or later")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the stores for reuse")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        benchmarks[arguments.what](arguments.keep or Path(work), arguments.against)


if __name__ == "__main__":
    main()
