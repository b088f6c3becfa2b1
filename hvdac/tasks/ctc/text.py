"""Transcripts as labels and back, and their error rates."""

import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import jiwer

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


def count_errors(reference: str, heard: str) -> dict[str, tuple[int, int]]:
    """Returns the number of edits and the reference's length, for `cer` and for `wer`."""
    aligned: dict[str, jiwer.CharacterOutput | jiwer.WordOutput] = {
        "cer": jiwer.process_characters(reference, heard),
        "wer": jiwer.process_words(reference, heard),
    }
    return {
        name: (one.substitutions + one.deletions + one.insertions, len(one.references[0]))
        for name, one in aligned.items()
    }
