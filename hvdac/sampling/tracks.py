"""Lines a store's tracks up with the excerpts of its audio."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hvdac.store.store import Store, open_track
from hvdac.store.tracks import Place, Track


class Window(NamedTuple):
    """The frames of an excerpt, with some of those around it."""

    frames: np.ndarray  # [before + the excerpt's + after, ...]
    offset: int  # of the excerpt's first frame in them, which is not `before` at a recording's ends
    length: int  # of those that lie within the recording


class Frames(NamedTuple):
    """What the tracks hold for one excerpt."""

    windows: dict[str, Window]
    # Of the first track that depends on the audio's level and phase, which the excerpt must then
    # keep as that track's maker had them.
    place: Place | None


class Alignment:
    """The named tracks of one store, for excerpts of `length` samples.

    Excerpts start at multiples of `grid` samples, which are frame boundaries of every track. A
    track that would leave less than one start in an excerpt's length is `loose`, and gives its
    nearest frames. `margins` are the frames to add before and after, for a decoder's own track.
    """

    def __init__(
        self,
        store: Store,
        names: Sequence[str],
        length: int,
        margins: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        self._tracks = {name: open_track(store, name) for name in names}
        self._length, self._margins = length, margins or {}
        self.is_exact = not all(track.made["invariant"] for track in self._tracks.values())
        grid, self.loose = Fraction(0), list[str]()
        for name, track in self._tracks.items():
            step = track.hop * track.made["group"]
            common = _common_multiple(grid, step) if grid else step
            if common <= length or common == grid or name in self._margins:
                grid = common
            else:
                self.loose.append(name)
        self.grid = grid or Fraction(1)

    def read(self, recording: int, start: int) -> Frames:
        """Returns the frames of the excerpt that starts at this sample."""
        windows, exact = {}, None
        for name, track in self._tracks.items():
            place, (before, after) = track.place(recording), self._margins.get(name, (0, 0))
            own = (2 * start + min(track.hop, Fraction(self._length))) // (2 * track.hop)
            width = before + frames_in(self._length, track) + after
            first = max(min(own - before, place.frames - width), 0) if before or after else own
            rows = track.read(place, min(first, place.frames - 1), first + width)
            # Past the recording's end, where the audio is zeros, its last frame repeats.
            padded = rows[np.minimum(np.arange(width), len(rows) - 1)]
            windows[name] = Window(padded, own - first, len(rows))
            exact = exact or (None if track.made["invariant"] else place)
        return Frames(windows, exact)


def frames_in(samples: int, track: Track) -> int:
    """Returns the number of frames that cover so many samples, in whole groups."""
    group: int = track.made["group"]
    return math.ceil(samples / (track.hop * group)) * group


def _common_multiple(one: Fraction, other: Fraction) -> Fraction:
    numerator = math.lcm(one.numerator, other.numerator)
    return Fraction(numerator, math.gcd(one.denominator, other.denominator))
