"""Says what is spoken in each frame of a recording, from a track or by a CTC recogniser."""

import math

import numpy as np
import torch

from hvdac.scores import judges
from hvdac.scores.table import DEFAULT_LABELLER, DEFAULT_RECOGNISER
from hvdac.store.store import Store, check_complete, open_track
from hvdac.util.errors import UserError

_PAUSE = -1
_LONGEST_SOUND = 0.1  # seconds to each side of a letter, beyond which a frame is a pause


class Labeller:
    """Gives the labels of a store's `track`, or else those that a `recogniser` hears."""

    def __init__(
        self, store: Store, track: str | None, recogniser: str | None, device: torch.device
    ) -> None:
        self._store, self._track = store, track
        if track:
            check_complete(store, track)
            made = open_track(store, track).made
            if np.dtype(made["dtype"]).kind == "f" or math.prod(made["shape"]) != 1:
                raise UserError(
                    f"The track {track} of {store.path} holds no labels. Give one with a whole "
                    "number for each frame, such as the number of its phone."
                )
            self.source = f"the track {track}"
            return
        if not recogniser or recogniser == DEFAULT_RECOGNISER or judges.is_whisper(recogniser):
            recogniser = DEFAULT_LABELLER  # since Whisper gives no frames
        self._recogniser = judges.Transcriber(recogniser, device)
        self.source = f"{recogniser}, so the frames are model-labelled"

    def __call__(
        self, samples: np.ndarray, recording: int, start: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels of mono audio from a place in the store, and the time of each."""
        rate = self._store.sample_rate
        if not self._track:
            letters = self._recogniser.letters(samples, rate)
            times = (np.arange(len(letters)) + 0.5) * len(samples) / rate / len(letters)
            return spread(letters, times), times
        hop = float(open_track(self._store, self._track).hop)
        first, stop = (math.ceil(at / hop - 0.5) for at in (start, start + len(samples)))
        labels = self._store.track(self._track, recording, first, stop).ravel()
        return labels, ((first + 0.5 + np.arange(len(labels))) * hop - start) / rate


def spread(letters: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Gives each frame the nearest letter. A CTC model marks one frame of each; the rest are -1."""
    marked = np.flatnonzero(letters >= 0)
    if not len(marked):
        return np.full(len(letters), _PAUSE)
    nearest = marked[((times[marked[1:]] + times[marked[:-1]]) / 2).searchsorted(times)]
    return np.where(abs(times[nearest] - times) <= _LONGEST_SOUND, letters[nearest], _PAUSE)
