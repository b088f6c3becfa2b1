"""Decides which recordings go into a store: the conditions of --where, and the validation split."""

import json
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from hvdac.corpus.columns import column_name, with_decimal_point
from hvdac.corpus.entries import Entry
from hvdac.corpus.recipe import Recipe
from hvdac.corpus.split import Split
from hvdac.util.errors import UserError

_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s"'<>=!,()&|]+)"""
_LIST = rf"{_WORD}(?:\s*,\s*{_WORD})*"
_CONDITION = re.compile(
    rf"\s*(?P<column>{_WORD})"
    rf"(?:\s*(?P<sign>[<>=!]=|[<>=])\s*(?P<value>{_WORD})"
    rf"|\s+(?P<test>(?:not\s+)?in)\s*\(\s*(?P<values>{_LIST})\s*\))"
    r"(?:\s+and\s+(?=\S)|\s*$)",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_ORDERINGS: dict[str, Callable[[Decimal, Decimal], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Condition(NamedTuple):
    column: str
    sign: str  # an ordering, "in" or "not in"
    values: tuple[str, ...]

    def holds(self, cell: Any, entry: Entry) -> bool:
        """A recording that has no value in the column meets no condition on it."""
        if cell is None:
            return False
        text = cell if isinstance(cell, str) else json.dumps(cell)
        if self.sign not in _ORDERINGS:
            return any(_same(text, value) for value in self.values) == (self.sign == "in")
        if not _NUMBER.fullmatch(number := with_decimal_point(text)):
            raise UserError(
                f"{entry.source}: the {self.column} of {entry.id} is {cell!r}, but --where "
                "compares it with a number. Write it as in 1.25."
            )
        return _ORDERINGS[self.sign](Decimal(number), Decimal(self.values[0]))


def _same(cell: str, value: str) -> bool:
    """3 equals 3.0, but a name such as 007 is text, and does not equal 7."""
    if all(_NUMBER.fullmatch(text) and not re.match(r"0\d", text) for text in (cell, value)):
        return Decimal(cell) == Decimal(value)
    if cell.lower() in ("true", "false"):
        return cell.lower() == value.lower()
    return unicodedata.normalize("NFC", cell) == unicodedata.normalize("NFC", value)


def parse_where(text: str) -> tuple[Condition, ...]:
    """Reads conditions joined by "and". Nothing in them is ever evaluated as code."""
    conditions: list[Condition] = []
    position = 0
    while position < len(text) or not conditions:
        found = _CONDITION.match(text, position)
        if not found:
            raise UserError(
                f"--where {text!r} cannot be read from {text[position:]!r} on. Write conditions "
                """such as "duration >= 3 and speaker != 'Ann Lee' and language in (en, de)"."""
            )
        words = re.findall(_WORD, found["value"] or found["values"])
        values = tuple(word[1:-1] if word[0] in "\"'" else word for word in words)
        sign = found["sign"] or " ".join(found["test"].lower().split())
        sign = {"=": "in", "==": "in", "!=": "not in"}.get(sign, sign)
        if sign in _ORDERINGS and not _NUMBER.fullmatch(values[0]):
            raise UserError(f"--where {text!r}: {sign} needs a number, and not {values[0]!r}.")
        conditions.append(Condition(column_name(found["column"].strip("'")), sign, values))
        position = found.end()
    return tuple(conditions)


class Selection(NamedTuple):
    """What a recording has to meet, to go into one store."""

    conditions: tuple[Condition, ...] = ()
    split_by: str | None = None
    split: Split | None = None
    is_valid: bool = False  # whether this is the validation store

    def columns(self) -> set[str]:
        """Returns the names of the corpus's own columns that it depends on."""
        names = {condition.column for condition in self.conditions} - {"duration", "text"}
        return names | ({self.split_by or "text"} - {"recording", "text"})

    def passes(self, entry: Entry, seconds: float | None = None) -> bool:
        """Applies the conditions. One on the duration waits until `seconds` if none is listed."""
        if not self.conditions:
            return True
        duration = entry.duration or seconds
        cells = json.loads(entry.metadata) | {"text": entry.text, "duration": duration}
        if duration is not None:  # so that an end minus a start is 0.3 and not 0.30000000000000004
            cells["duration"] = round(duration, 6)
        return all(
            condition.holds(cells.get(condition.column), entry)
            for condition in self.conditions
            if condition.column != "duration" or duration is not None
        )

    def is_on_this_side(self, entry: Entry) -> bool:
        if not self.split:
            return True
        is_stray = self.split_by and not entry.claimed and entry.metadata == "{}"
        if is_stray or entry.problem or not self.passes(entry):
            return not self.is_valid  # it need not have the column, and one store has to count it
        return self.split.holds_out(entry) == self.is_valid


def selection_of(recipe: Recipe) -> Selection:
    """Returns the recipe's selection, without its validation split."""
    if recipe.split_by and not recipe.valid_fraction:
        raise UserError(
            "--split-by says how to split, but not how much. Give --valid-fraction too."
        )
    conditions = () if recipe.where is None else parse_where(recipe.where)
    return Selection(conditions, recipe.split_by and column_name(recipe.split_by))
