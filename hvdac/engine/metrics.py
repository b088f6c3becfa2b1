"""Averages metrics over ranks, times steps, and reads and rewinds metrics.jsonl."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from hvdac.cluster.protocol import Cluster
from hvdac.engine.task import Audio, Mean, Metrics
from hvdac.util.files import cut_log

COMMUNICATION = "time/communication"
_LINE_START = re.compile(rb'\{"step": (\d+)')
_TAIL_BYTES = 1 << 20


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

    def work(self, cluster_waited: float) -> tuple[float, int]:
        """Returns the seconds of a step in which this rank did not wait, and the steps counted.

        `cluster_waited` is the time spent in allreduces, for a task that does not report its own.
        """
        waited = sum(map(float, self._waits)) if self._waits else cluster_waited
        return (
            self._seconds["data"] + self._seconds["compute"] - waited
        ) / self._steps, self._steps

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


def summary(numbers: Mapping[str, float], score: float | None) -> str:
    """Returns the loss, the last validation score, the speed and the memory, for a log line."""
    name, key = ("mel", "loss/mel") if "loss/mel" in numbers else ("loss", "loss")
    parts = [f"{name} {numbers[key]:.4g}"] if key in numbers else []
    if score is not None:
        parts.append(f"valid {score:.4g}")
    parts.append(f"{numbers['time/step']:.3g} s/step")
    parts.append(f"{numbers.get('memory/gpu_gib', numbers['memory/host_gib']):.1f} GiB")
    return " | ".join(parts)


def append_line(path: Path, step: int, numbers: Mapping[str, float]) -> None:
    """Adds a step's line to metrics.jsonl, with null for a value that is not finite."""
    finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
    with path.open("a") as file:
        file.write(json.dumps({"step": step} | finite) + "\n")


def rewind(path: Path, step: int) -> None:
    """Drops the lines after `step`. Damage among them is set aside, and any other stays."""
    if path.exists():
        with path.open("rb") as file:
            kept = max((end for end, own, _ in _lines(file) if own <= step), default=0)
            file.seek(kept)
            unreadable = b"".join(line for line in file if not _is_after(line, step))
        cut_log(path, kept, unreadable)


def read_lines(path: Path, about: int) -> Iterator[dict[str, Any]]:
    """Yields `about` so many lines, evenly spread, and besides those every validation's."""
    if not path.exists():
        return
    spacing, last_end = path.stat().st_size // about, -math.inf
    with path.open("rb") as file:
        for end, _, line in _lines(file):
            if (end - last_end >= spacing or b'"valid/' in line) and (numbers := _parsed(line)):
                last_end = end
                yield numbers


def last_line(path: Path) -> dict[str, Any] | None:
    """Returns the last whole line, and reads only the end of the file."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        lines = [line for _, _, line in _lines(file)]
    return next(filter(None, map(_parsed, reversed(lines))), None)


def shows_training(path: Path, first_step: int) -> bool:
    """Tells whether the file holds more than the first line, which precedes the first save."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return any(not re.match(rb'\{"step": %d[,}]' % first_step, line) for line in file)


def _parsed(line: bytes) -> dict[str, Any] | None:
    """Returns None for a line that was torn, and then continued by the next."""
    try:
        return dict(json.loads(line))
    except ValueError:
        return None


def _is_after(line: bytes, step: int) -> bool:
    found = _LINE_START.match(line)
    return bool(found and int(found[1]) > step)


def _lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Yields the offset of each whole line's end, its step, and the line."""
    end = file.tell()
    for line in file:
        end += len(line)
        found = _LINE_START.match(line)
        if found and line.endswith((b"}\n", b"}\r\n")) and b"\0" not in line:
            yield end, int(found[1]), line
