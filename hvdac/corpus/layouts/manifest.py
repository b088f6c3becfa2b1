"""`Manifest`, a file of labels as a layout reads it."""

import functools
import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hvdac.corpus.columns import Columns
from hvdac.corpus.notes import Account
from hvdac.corpus.sources.files import File, Source
from hvdac.util.errors import UserError
from hvdac.util.files import read_lines, read_text

_TOP = 20  # lines, among which a table's header has to stand

Lines = Iterator[tuple[int, str]]  # each line's number, and its text without the newline


@dataclass
class Manifest:
    """A file in a source. `used` gathers the paths of the files that have been read for labels."""

    file: File
    source: Source
    columns: Columns
    account: Account
    used: set[str]

    def __str__(self) -> str:
        return self.file.path

    def beside(self, name: str) -> "Manifest | None":
        """Returns the file of this name in the same folder, if there is one, as used."""
        file = self.source.find(posixpath.join(posixpath.dirname(self.file.path), name))
        if file:
            self.used.add(file.path)
        return file and replace(self, file=file)

    def lines(self) -> Lines:
        lines = read_lines(self.file.path, self.file.data())
        return enumerate((line.removesuffix("\n") for line in lines), 1)

    def filled(self) -> Lines:
        """Yields the lines that are neither blank nor comments, stripped."""
        return ((n, text) for n, line in self.lines() if (text := line.strip()) and text[0] != "#")

    @functools.cached_property
    def top(self) -> list[tuple[int, str]]:
        """The first lines that are not blank, stripped, with their numbers."""
        stripped = ((number, line.strip()) for number, line in self.lines())
        return list(itertools.islice((one for one in stripped if one[1]), _TOP))

    @functools.cached_property
    def is_json(self) -> bool:
        begins_as_json = re.match(r'[\[{]\s*[{"]', "".join(line[:9] for _, line in self.top[:2]))
        return bool(begins_as_json or any(re.match(r'\{\s*["\']', line) for _, line in self.top))

    @functools.cached_property
    def first(self) -> dict[str, Any]:
        """The first of the `objects`, which is empty if the file is not JSON."""
        return next(self.objects(), (0, {}))[1] if self.is_json else {}

    def objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields the rows of JSON Lines, or of one JSON list, or of one object of rows by id."""
        opening = self.top[0][1]
        if opening[0] == "[" or opening == "{":
            rows = _rows_of(self._parsed(1, read_text(self.file.path, self.file.data())))
        else:
            lines = (one for one in self.filled() if not one[1].startswith("//"))
            rows = ((number, self._parsed(number, line)) for number, line in lines)
            if len(self.top) == 1:
                rows = _rows_of(self._parsed(*self.top[0]))
        for number, row in rows:
            if not isinstance(row, dict):
                raise self._not_an_object(number)
            yield number, row

    def _parsed(self, number: int, text: str) -> Any:
        try:
            return json.loads(text)
        except RecursionError as error:
            raise UserError(
                f"{self}, line {number}: it is nested past Python's limit of recursion. Flatten "
                "the object, or remove the line."
            ) from error
        except ValueError as error:
            raise self._not_an_object(number + getattr(error, "lineno", 1) - 1) from error

    def _not_an_object(self, number: int) -> UserError:
        return UserError(
            f"{self}, line {number}: this is not a JSON object. Write one whole object a line, or "
            "remove the line."
        )


def _rows_of(document: Any) -> Iterator[tuple[int, Any]]:
    """Numbers the rows of a whole JSON file. SpeechBrain's has each row under its id."""
    if isinstance(document, dict) and isinstance(document.get("audios"), list):  # GigaSpeech's
        document = document["audios"]
    is_nested = isinstance(document, dict) and all(type(one) is dict for one in document.values())
    if is_nested and document.keys().isdisjoint(("audio", "wav")):  # which are one row's columns
        document = [{"id": key} | row for key, row in document.items()]
    return enumerate(document if isinstance(document, list) else [document], 1)


def unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1] if is_quoted else text
