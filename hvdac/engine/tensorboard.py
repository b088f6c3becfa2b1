"""Writes TensorBoard events, and cuts off those that a resumed run will write again."""

import io
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import soundfile
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from hvdac.engine.task import Audio


class Events:
    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        for earlier in sorted(folder.glob("events.out.tfevents.*.hvdac"), reverse=True):
            if _cut(earlier, first_step):
                break
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.hvdac"
        self._heard: dict[str, bytes] = {}
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, step: int, numbers: Mapping[str, float], sounds: Mapping[str, Audio]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in numbers.items()]
        for tag, (samples, rate) in sounds.items():
            wav = io.BytesIO()
            soundfile.write(wav, samples.clip(-1, 1), rate, "PCM_16", format="WAV")
            if self._heard.get(tag) != wav.getvalue():  # an original is written once
                self._heard[tag] = wav.getvalue()
                audio = Summary.Audio(
                    sample_rate=rate,
                    num_channels=1,
                    length_frames=len(samples),
                    encoded_audio_string=wav.getvalue(),
                    content_type="audio/wav",
                )
                values.append(Summary.Value(tag=tag, audio=audio))
        self._append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def _cut(path: Path, step: int) -> bool:
    """Drops events from `step` on, and a torn last one. Returns whether any scalars are left."""
    size, kept, any_left = path.stat().st_size, 0, False
    with path.open("rb") as file:
        # A record is its length (8 bytes), a checksum (4), the event, and a checksum (4).
        while len(head := file.read(12)) == 12:
            (length,) = struct.unpack("<Q", head[:8])
            if not length or kept + 16 + length > size:
                break
            try:
                event = Event.FromString(file.read(length + 4)[:length])
            except DecodeError:  # a power cut can leave zeros
                break
            if event.HasField("summary"):
                if event.step >= step:
                    break
                any_left = True
            kept = file.tell()
    if any_left:
        os.truncate(path, kept)
    else:
        path.unlink()
    return any_left
