"""Turns transcripts into labels, and back."""

import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from hvdac.util.errors import UserError
from hvdac.util.files import read_text

BLANK = 0  # a character's label is its place in the vocabulary, plus one


def normalised(text: str) -> str:
    """Returns the text in lower case, with single spaces. Punctuation is kept."""
    return " ".join(unicodedata.normalize("NFC", text.lower()).split())


def frames_needed(text: str) -> int:
    """Returns the fewest outputs that spell the text: a doubled character needs a blank."""
    return len(text) + sum(a == b for a, b in itertools.pairwise(text))


def read_vocabulary(path: Path) -> str:
    """Reads a file with one character on each line. The space is always included."""
    characters = {" "}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(character := normalised(line)) > 1:
            raise UserError(
                f"{path}, line {number}: {line!r} is not one character. Write one a line; the "
                "space and the blank need none."
            )
        characters.update(character)
    return "".join(sorted(characters))


def decode(labels: Iterable[int], vocabulary: str) -> str:
    """Turns each frame's likeliest label into text, by greedy CTC decoding."""
    runs = (label for label, _ in itertools.groupby(labels) if label != BLANK)
    return normalised("".join(vocabulary[label - 1] for label in runs))
