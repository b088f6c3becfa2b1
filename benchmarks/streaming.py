"""How fast does a causal codec stream on one core, in torch and in onnxruntime, and how exactly?

The store's audio is repeated to so many minutes, and is encoded and decoded a frame at a time. Both
decode the codes of the whole recording, so that a tie cannot part their audio. They take turns, ten
seconds at a time, and so meet the same machine.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import torch

import hvdac

Step = Callable[[np.ndarray], np.ndarray]


def graph(path: Path) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    given, *states = session.get_inputs()
    state = {one.name: np.zeros((1, one.shape[1]), np.float32) for one in states}

    def step(chunk: np.ndarray) -> np.ndarray:
        result, *after = session.run(None, {given.name: chunk[None]} | state)
        state.update(zip(state, after, strict=True))
        return result[0]

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("store", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    codec, store = hvdac.load(args.model, device="cpu"), hvdac.Store(args.store)
    size, group = (stream := codec.stream()).latency, codec.module.frame_multiple
    count, rate = int(60 * args.minutes * codec.sample_rate / size), codec.sample_rate
    audio = np.resize(np.concatenate([*map(store.audio, range(len(store)))]), count * size)
    codes = codec.encode(audio, rate, keep_level=True).codes
    wanted = codec.decode(codes).reshape(count, -1)
    audio, codes = audio.reshape(count, 1, size), codes.reshape(count, group, -1)
    with tempfile.TemporaryDirectory() as work:
        folder = hvdac.export(args.model, Path(work, "graphs"), format="onnx")
        onnx = graph(folder / "encoder.onnx"), graph(folder / "decoder.onnx")
    systems = {"torch": (stream.encode, stream.decode), "onnxruntime": onnx}
    rows, memory = {name: np.ones((count, 3)) for name in systems}, []
    for turn in np.array_split(np.arange(count), max(round(6 * args.minutes), 1)):
        for name, (encode, decode) in systems.items():
            for frame in turn:
                began = time.perf_counter()
                found, played = encode(audio[frame]), decode(codes[frame])
                seconds, error = time.perf_counter() - began, abs(played - wanted[frame]).max()
                rows[name][frame] = seconds, (found == codes[frame]).mean(), error
        memory.append(psutil.Process().memory_info().rss / 2**20)
    for name, (seconds, same, error) in ((name, own.T) for name, own in rows.items()):
        figures = {"system": name, "times_real_time": size / rate / seconds.mean()}
        for label, share in ("median", 50), ("99%", 99), ("99.9%", 99.9), ("slowest", 100):
            figures[f"{label} ms"] = 1000 * np.percentile(seconds, share)
        first, *_, last = map(np.median, np.array_split(seconds, 10))
        figures |= {"last tenth / first": last / first, "same codes": same.mean()}
        figures |= {"frames within 1e-4": (error <= 1e-4).mean(), "largest error": error.max()}
        print(json.dumps(figures))
    print(json.dumps({"MiB after the first turn": memory[0], "after the last": memory[-1]}))


if __name__ == "__main__":
    main()
