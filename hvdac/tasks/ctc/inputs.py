"""What the recogniser reads from stores: log-mel frames or codes, and transcripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hvdac.store.store import Store
from hvdac.tasks.ctc.text import frames_needed, normalised
from hvdac.util.errors import UserError

_ROWS = 10_000  # transcripts in memory at once
_LEAST_DEVIATION = 0.01  # a band above an upsampled corpus's content has none


@dataclass(frozen=True)
class Features:
    """Describes the input frames that a recogniser takes."""

    kind: Literal["mel", "codes"]
    sample_rate: int
    hop: int
    columns: int  # bands, or codebooks
    codebook_size: int | None = None
    encoder: str | None = None  # the digest of what made the codes
    loudness: float | None = None  # in LUFS, to which the codes' audio was set

    @classmethod
    def of(cls, store: Store) -> "Features":
        rate = store.sample_rate
        if codes := store.header["codes"]:
            if not codes["codebooks"]:
                raise UserError(
                    f"{store.path} holds a VAE's latents, which the recogniser cannot read. Give "
                    "it discrete codes, or score the VAE with `hvdac evaluate --metric wer`."
                )
            keys = "hop", "codebooks", "size", "encoder", "loudness"
            return cls("codes", rate, *(codes[key] for key in keys))
        if mel := store.header["mel"]:
            return cls("mel", rate, mel["hop"], mel["bands"])
        raise UserError(
            f"{store.path} has neither log-mel frames nor codes. Extract it again with --mel 40, "
            "or give the store that `hvdac features tokenize` makes of it."
        )

    def check(self, store: Store) -> None:
        if (found := self.of(store)) != self:
            raise UserError(
                f"{store.path} holds {found}, but the recogniser takes {self}. Make every store "
                "in the same way."
            )

    def read(self, store: Store, number: int) -> np.ndarray:
        return store.mel(number) if self.kind == "mel" else store.codes(number)

    def __str__(self) -> str:
        if self.kind == "mel":
            return f"log-mel frames of {self.columns} bands at {self.sample_rate} Hz"
        levelling = "with --keep-level" if self.loudness is None else f"at {self.loudness:g} LUFS"
        return f"codes of the encoder {self.encoder} {levelling}"


def mel_statistics(stores: Sequence[Store]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each band's mean and standard deviation over all the stores' frames."""
    frames = [store.column("mel_length").sum() for store in stores]
    means, deviations = (np.array([s.header["mel"][k] for s in stores]) for k in ("mean", "std"))
    mean = np.average(means, 0, frames)
    variance = np.average(deviations**2 + (means - mean) ** 2, 0, frames)
    return mean, np.sqrt(variance).clip(_LEAST_DEVIATION)


class Utterances:
    """The recordings that can be trained on. `vocabulary` is theirs, unless one is given."""

    def __init__(
        self, stores: Sequence[Store], features: Features, stride: int, vocabulary: str | None
    ) -> None:
        self._stores, characters = stores, set(vocabulary or " ")
        self.untranscribed = self.too_short = 0
        parts = []
        for which, store in enumerate(stores):
            frames, needed = store.column(f"{features.kind}_length"), np.zeros(len(store), int)
            for start in range(0, len(store), _ROWS):
                texts = map(normalised, store.column("text", slice(start, start + _ROWS)))
                for number, text in enumerate(texts, start):
                    if vocabulary and not characters.issuperset(text):
                        raise UserError(
                            f"{store.path}: the transcript of {store.recording(number).id} has "
                            f"{min(set(text) - characters)!r}. Add it to the vocabulary's file."
                        )
                    characters.update(text)
                    needed[number] = frames_needed(text)
            fits = needed <= -(-frames // stride)
            self.untranscribed += int((needed == 0).sum())
            self.too_short += int((~fits).sum())
            kept = np.flatnonzero(fits & (needed > 0))
            parts.append(np.stack([np.full_like(kept, which), kept, frames[kept]]))
        self._which, self._numbers, self.frames = np.concatenate(parts, 1)
        self.vocabulary = "".join(sorted(characters))
        if not len(self.frames):
            raise UserError(
                f"Nothing in {', '.join(str(store.path) for store in stores)} can be trained on: "
                f"{self.left_out()}. Extract a manifest with `text`, or raise model.frame_rate."
            )

    def __getitem__(self, index: int) -> tuple[Store, int]:
        return self._stores[self._which[index]], int(self._numbers[index])

    def left_out(self) -> str:
        return f"{self.too_short} too short for their text, {self.untranscribed} with no text"
