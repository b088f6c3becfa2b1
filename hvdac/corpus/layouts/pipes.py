"""Reads tables with no header: LJSpeech's ID|RAW TEXT|TEXT, and VITS's PATH|SPEAKER|TEXT."""

import itertools
import re
from collections.abc import Iterator, Sequence

from hvdac.corpus.columns import SAMPLED, Ambiguous, Row, are_alike
from hvdac.corpus.entries import AUDIO, suffix_of
from hvdac.corpus.layouts.delimited import cells_of
from hvdac.corpus.layouts.manifest import Manifest
from hvdac.util.errors import UserError


def matches(manifest: Manifest) -> bool:
    rows = [line for _, line in manifest.top if not line.startswith("#")]
    return sum("|" in line for line in rows) > len(rows) / 2


def read(manifest: Manifest) -> Iterator[Row]:
    names = _names(manifest, [cells[1:] for _, cells in itertools.islice(_rows(manifest), SAMPLED)])
    for number, (key, *cells) in _rows(manifest):
        if not cells or any(cells[len(names) :]):
            raise UserError(
                f"{manifest}, line {number}: write ID|TEXT or ID|RAW TEXT|TEXT, as LJSpeech does, "
                "or give the table a header with a `path` column."
            )
        row = dict(zip(names, cells, strict=False))
        if "raw_text" in row and not row.get("text"):
            row = {"text": row["raw_text"]}
        yield Row(key if suffix_of(key) in AUDIO else f"{key}.wav", number, row)


def _rows(manifest: Manifest) -> Iterator[tuple[int, list[str]]]:
    for number, line in manifest.filled():
        if line.strip("|") and not line.startswith("sep="):
            # LJSpeech never quotes. Only if even the id is quoted has a spreadsheet been at work.
            cells = cells_of(line, "|") if line[0] == '"' else line.split("|")
            yield number, [cell.strip() for cell in cells]


def _names(manifest: Manifest, rows: Sequence[list[str]]) -> list[str]:
    """Names the columns after the first by what they hold. One that most rows lack is none."""
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    while len(columns) > 1 and sum(len(row) >= len(columns) for row in rows) <= len(rows) / 2:
        columns.pop()
    while len(columns) > 1 and not any(columns[-1]):
        columns.pop()
    if len(columns) < 2:
        return ["text"]
    numbers = [str(number) for number in range(2, 2 + len(columns))]
    has_words = any(" " in cell or not cell.isascii() for row in rows for cell in row)
    labels = [n for n, one in zip(numbers, columns, strict=True) if _is_label(one, has_words)]
    texts = [number for number in numbers if number not in labels]
    chosen = manifest.columns.chosen.get("text")
    if len(columns) == 2 and len(texts) != 1 and chosen not in numbers:
        # A number in the last column, or a sentence before it, may mean PATH|TEXT|SPEAKER.
        is_last = not (re.search(r"\d", "".join(columns[1])) or " " in "".join(columns[0]))
        if chosen is not None or is_last or are_alike(zip(*columns, strict=True)):
            return ["raw_text", "text"]
    if len(texts) != 1 and chosen is None:
        choices = texts or numbers
        raise Ambiguous(
            f"{manifest}: it has no header, and the text may be in column {' or '.join(choices)}. "
            f"Say which, as in --column text={choices[-1]}."
        )
    names = dict.fromkeys([n for n in labels if n != chosen][:1], "speaker")
    names |= {texts[0]: "text"} if len(texts) == 1 and chosen not in numbers else {}
    return [names.get(number, number) for number in numbers]


def _is_label(cells: Sequence[str], beside_words: bool) -> bool:
    """Tells a column of names or numbers from one of sentences."""
    if any(" " in cell for cell in cells):
        return len(cells) > 3 and len(set(cells)) <= len(cells) / 4
    are_codes = all(re.fullmatch(r"[\w.-]*", cell, re.ASCII) for cell in cells)
    return len(set(cells)) < len(cells) if not (are_codes and beside_words) else True
