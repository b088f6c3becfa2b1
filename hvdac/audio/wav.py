"""Writes WAV files, which carry a mark by which hvdac knows that it may replace them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile

from hvdac.util.errors import UserError
from hvdac.util.files import atomic
from hvdac.util.outputs import Outputs, begins_with

_MOST_VALUES = (1 << 30) - (1 << 10)  # in a WAV file of 4 GiB; RF64 has no such limit


def check_wav(path: Path, outputs: Outputs) -> None:
    """Refuses a path that `write_wav` may not be given."""
    outputs.check(path, "decoded audio", begins_with(rb"(RIFF|RF64).*?ISFT....hvdac"))


def write_wav(path: Path, blocks: Iterable[np.ndarray], rate: int, shape: tuple[int, int]) -> None:
    """Writes blocks that add up to `shape`, [samples, channels], as floats, which never clip."""
    samples, channels = shape
    kind = "WAV" if samples * channels < _MOST_VALUES else "RF64"
    with atomic(path) as temporary, temporary.open("wb") as file:
        try:
            with soundfile.SoundFile(
                file.fileno(), "w", rate, channels, "FLOAT", format=kind, closefd=False
            ) as sound:
                sound.software = "hvdac"
                for block in blocks:
                    sound.write(block)
        except (soundfile.SoundFileError, AssertionError) as error:  # it asserts on a short write
            raise UserError(
                f"Cannot write {path}: the disk is full or failing. Free some space, then run the "
                "command again."
            ) from error
