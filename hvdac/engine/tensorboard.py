"""Writes and reads TensorBoard events, and cuts off those that a resumed run will write again.

Events are written by TensorBoard's `RecordWriter`, without a queue, so that they can be synced
before each checkpoint. They are read here, because TensorBoard's own reader gives no offsets to cut
at, and checks its checksums in Python: it takes 2.4 s for 5 MB of clips, where this takes 4 ms.
"""

import io
import struct
import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import soundfile
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hvdac.engine.task import Audio
from hvdac.util.files import cut_log, writing

EVENTS = "tensorboard"
_FILES = "events.out.tfevents.*.hvdac"


class TensorBoard:
    """The tracker that every run has. It writes one event file for each launch."""

    path: Path | None = None

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        with writing(folder / EVENTS) as events:
            events.mkdir(exist_ok=True)
            for earlier in sorted(events.glob(_FILES), reverse=True):
                if _cut(earlier, step):
                    break
        self.path = folder / EVENTS / f"events.out.tfevents.{time.time():.6f}.hvdac"
        self._last_wavs: dict[str, bytes] = {}
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def close(self, state: str) -> None:
        """Nothing is held open."""

    def log(
        self, step: int, numbers: Mapping[str, float], samples: Mapping[str, Audio | str]
    ) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in numbers.items()]
        for tag, sample in samples.items():
            if isinstance(sample, str):  # indented, so that Markdown leaves it as it is
                values += text_pb(tag, textwrap.indent(sample, "    ")).value
                continue
            wav, (sound, rate) = io.BytesIO(), sample
            soundfile.write(wav, sound.clip(-1, 1), rate, "PCM_16", format="WAV")
            if self._last_wavs.get(tag) != wav.getvalue():  # an original is written once
                self._last_wavs[tag] = wav.getvalue()
                audio = Summary.Audio(
                    sample_rate=rate,
                    num_channels=1 if sound.ndim == 1 else sound.shape[1],
                    length_frames=len(sound),
                    encoded_audio_string=wav.getvalue(),
                    content_type="audio/wav",
                )
                values.append(Summary.Value(tag=tag, audio=audio))
        self._append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        assert self.path
        with writing(self.path) as path, path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def read_sounds(folder: Path) -> Iterator[tuple[int, dict[str, float], dict[str, bytes]]]:
    """Yields step 0 and each step that has sounds, with its numbers and its WAV files."""
    for path in sorted(folder.glob(_FILES)):
        for _, event in _records(path):
            values = event.summary.value
            if not values or (
                event.step and values[-1].HasField("simple_value")
            ):  # sounds are last
                continue
            numbers = {v.tag: v.simple_value for v in values if v.HasField("simple_value")}
            sounds = {v.tag: v.audio.encoded_audio_string for v in values if v.HasField("audio")}
            yield event.step, numbers, sounds


def _cut(path: Path, step: int) -> bool:
    """Drops events from `step` on, and sets any damage aside. Returns whether any are left."""
    kept = readable = 0
    for readable, event in _records(path):
        if event.step < step and event.HasField("summary"):
            kept = readable
    with path.open("rb") as file:
        file.seek(readable)
        cut_log(path, kept, file.read())
    if not kept:
        path.unlink()
    return bool(kept)


def _records(path: Path) -> Iterator[tuple[int, Event]]:
    """Yields each whole event, with the offset of its end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        # A record is its length (8 bytes), a checksum (4), the event, and a checksum (4).
        while len(head := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", head[:8])
            if not length or file.tell() + length + 4 > size:
                return
            try:
                event = Event.FromString(file.read(length + 4)[:length])
            except DecodeError:  # a power cut can leave zeros
                return
            yield file.tell(), event
