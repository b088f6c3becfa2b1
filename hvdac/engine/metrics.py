"""Averages metrics over ranks, times steps, and reads and rewinds metrics.jsonl."""

import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdac.cluster.protocol import Cluster
from hvdac.engine.task import Audio, Mean, Metrics

COMMUNICATION = "time/communication"


def gather(cluster: Cluster, metrics: Metrics) -> tuple[dict[str, float], dict[str, Audio | str]]:
    """Returns the ranks' averaged numbers and their samples. This is where devices are read."""
    own = {
        name: Mean(float(value.total), value.count) if isinstance(value, Mean) else value
        for name, value in metrics.items()
    }
    sums: dict[str, Mean] = {}
    samples = {}
    for part in cluster.allgather(own):
        for name, value in part.items():
            if isinstance(value, Mean):
                total, count = sums.get(name, (0, 0))
                sums[name] = Mean(total + value.total, count + value.count)
            elif isinstance(value, Audio | str):
                samples[name] = value
            else:
                raise TypeError(f"The metric {name} is no hvdac.Mean, hvdac.Audio or str.")
    return {name: total / count for name, (total, count) in sums.items() if count}, samples


class StepTimer:
    """Splits the time of the steps since the last log line into data, compute and waiting."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("data", "compute", "communication"), 0.0)
        self._waits: list[Any] = []
        self._audio: list[Mean] = []
        self._steps = 0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - began

    def count(self, metrics: Metrics) -> None:
        self._steps += 1
        if isinstance(waited := metrics.get(COMMUNICATION), Mean):
            self._waits.append(waited.total)
        if isinstance(audio := metrics.get("audio_seconds"), Mean):
            self._audio.append(audio)

    def metrics(self) -> Metrics:
        waited = sum(map(float, self._waits))  # the task's waits were timed as compute
        seconds, audio = self._seconds, self._audio
        return {
            "audio_seconds": Mean(sum(one.total for one in audio), sum(one.count for one in audio)),
            "time/step": Mean(sum(seconds.values()), self._steps),
            "time/data": Mean(seconds["data"], self._steps),
            "time/compute": Mean(seconds["compute"] - waited, self._steps),
            COMMUNICATION: Mean(seconds["communication"] + waited, self._steps),
            "memory/host_gib": Mean(peak_gib()),
        }


def peak_gib() -> float:
    """Returns this process's peak memory. `getrusage` would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def summary(numbers: Mapping[str, float]) -> str:
    """Returns the loss, speed and memory, as a log line shows them."""
    parts = [f"loss {numbers['loss']:.4g}"] if "loss" in numbers else []
    split = ", ".join(
        f"{name} {numbers[f'time/{name}']:.3f}" for name in ("data", "compute", "communication")
    )
    parts.append(f"{numbers['time/step']:.3f} s/step ({split})")
    if "audio_per_second" in numbers:
        parts.append(f"{numbers['audio_per_second']:.3g} s of audio/s")
    parts.append(f"peak {numbers.get('memory/gpu_gib', numbers['memory/host_gib']):.1f} GiB")
    return " | ".join(parts)


def append_line(path: Path, step: int, numbers: Mapping[str, float]) -> None:
    """Adds a step's line to metrics.jsonl, with null for a value that is not finite."""
    finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
    with path.open("a") as file:
        file.write(json.dumps({"step": step} | finite) + "\n")


def rewind(path: Path, step: int) -> None:
    """Drops the lines after `step`, and a torn last one."""
    if path.exists():
        kept = 0
        for end, line in _lines(path):
            if line["step"] <= step:
                kept = end
        os.truncate(path, kept)


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    return (line for _, line in (_lines(path) if path.exists() else ()))


def _lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each whole line, with the offset of its end."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            if line.startswith(b'{"step"') and line.endswith(b"}\n") and b"\0" not in line:
                yield end, json.loads(line)
