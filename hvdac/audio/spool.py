"""Audio of any length, kept in a temporary file so that it can be measured and then read again."""

from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from hvdac.audio.loudness import Meter

_BLOCK = 1 << 16  # samples


class Spool:
    """Audio in an empty `file`, with its length, peak and loudness."""

    def __init__(
        self, file: IO[bytes], rate: int, channels: int, blocks: Iterable[np.ndarray] = ()
    ) -> None:
        self._file, self.rate, self.channels = file, rate, channels
        self._meter, self.length, self.peak = Meter(rate, channels), 0, 0.0
        for block in blocks:
            self.append(block)

    def append(self, block: np.ndarray) -> None:
        """Takes [samples, channels]."""
        self._file.write(np.ascontiguousarray(block, np.float32).data)
        self._meter.add(block)
        self.length += len(block)
        self.peak = max(self.peak, float(np.abs(block).max(initial=0)))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns [stop - start, channels], with zeros past the end."""
        block = np.zeros((stop - start, self.channels), np.float32)
        self._file.seek(start * block[0].nbytes)
        self._file.readinto(block.data)  # type: ignore[attr-defined]
        return block

    def blocks(self, length: int) -> Iterator[np.ndarray]:
        """Yields the first `length` samples, as `read` gives them."""
        return (self.read(at, min(at + _BLOCK, length)) for at in range(0, length, _BLOCK))

    def loudness(self) -> float:
        """It is measured at full scale, so that very quiet audio is not under the meter's gate."""
        peak = self.peak or 1
        return self._meter.loudness(1 / peak) + 20 * float(np.log10(peak))
