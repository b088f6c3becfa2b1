"""What became of a corpus's files and rows that are not stored, and warnings about the rest."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal[
    "skipped", "left out", "truncated", "bad labels", "unused labels", "changed", "duplicate"
]

# What is only counted, by its key in a store's header.
COUNTED = {
    "filtered": "Recordings that --where left out",
    "capped": "Recordings, or unopened archives, that --max-hours left out",
    "copies": "Recordings that were already stored",
    "repeated": "Rows, or members of an archive, that another one replaces",
    "outside": "Rows whose audio lies outside the folder",
    "unlisted": "Audio files that wav.scp does not list",
    "no_segments": "Rows of wav.scp that have no segment",
    "archives": "Archives beside audio files, which are read only if given as sources",
    "label_files": "Files that gave labels",
    "not_audio": "Other files that are not audio",
}


class Note(NamedTuple):
    """Why a file was skipped, or a warning about it. Only people read the `reason`."""

    path: str
    reason: str
    kind: Kind = "skipped"

    def is_loss(self) -> bool:
        """Tells whether some of the corpus's audio or labels are in no store."""
        return self.kind not in ("changed", "duplicate")


@dataclass
class Account:
    """Gathers notes, and counts by the keys of `COUNTED`."""

    notes: list[Note] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def note(self, path: str, reason: str, kind: Kind = "skipped") -> None:
        """Adds a note, unless it has only just been made, as for each segment of one file."""
        if (note := Note(path, reason.removesuffix("."), kind)) not in self.notes[-3:]:
            self.notes.append(note)
