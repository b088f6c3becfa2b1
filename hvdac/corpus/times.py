"""Checks what a table's starts and ends mean, against the lengths of its files."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import get_args

from hvdac.audio.ffmpeg import stated_length
from hvdac.corpus.columns import Columns
from hvdac.corpus.entries import Entry
from hvdac.corpus.recipe import TimeUnit
from hvdac.util.errors import UserError

_PROBED = 50  # rows, evenly spread
_FITTING = 0.5  # more than this share must fit; the others are mistakes, and are reported later
_SLACK = 0.5  # seconds by which a header's length, or a rounded time, may be off
_SHORTEST = 0.1  # seconds, of a plausible median segment


def with_checked_times(
    entries: list[Entry], columns: Columns, unit: TimeUnit | None, report: Callable[[str], None]
) -> list[Entry]:
    """Returns the entries with their times in seconds. Refuses times that have no one meaning."""
    timed = [one for one in entries if one.offset is not None and one.size >= 0]
    names = [*columns.used["start"], *columns.used["end"]]
    if not (timed and names):
        return entries
    length_of, source = functools.cache(stated_length), timed[0].source
    # Only NeMo's `offset`, or the user's choice, says that a lone start cuts the file.
    is_guess = names != ["offset"] and "start" not in columns.chosen and not unit
    if is_guess and not columns.used["end"] and _are_lone_starts(timed):
        raise UserError(
            f"{source}: `{names[0]}` has no end or duration beside it, so it may be a clip's place "
            "in the recording that it came from. If so, give --column start= and the files are "
            f"kept whole. To cut them there, give --column start={names[0]}."
        )

    def in_seconds(entry: Entry, unit: TimeUnit) -> Entry:
        if unit == "seconds" or entry.offset is None or entry.size < 0:
            return entry
        per_second = 1000 if unit == "milliseconds" else (length_of(entry.path) or (0, 1))[1]
        offset, duration = entry.offset / per_second, entry.duration and entry.duration / per_second
        key = entry.id.replace(f"@{entry.offset:.3f}", f"@{offset:.3f}")
        return entry._replace(id=key, offset=offset, duration=duration)

    def fits(unit: TimeUnit) -> bool:
        rows = [in_seconds(one, unit) for one in probed]
        if unit != "seconds" and statistics.median(x.duration or 0 for x in rows) < _SHORTEST:
            return False
        lengths = ((length_of(one.path) or (0, 1))[0] for one in rows)
        return sum(map(_lies_in, rows, lengths)) > _FITTING * len(rows)

    spread = timed[:: -(-len(timed) // _PROBED)]
    if not unit and (probed := [one for one in spread if length_of(one.path)]):
        # Whole numbers of another unit are far too large to pass for seconds.
        are_whole = all(x % 1 == 0 for one in probed for x in (one.offset or 0, one.duration or 0))
        fitting = [
            one for one in get_args(TimeUnit) if (one == "seconds" or are_whole) and fits(one)
        ]
        if "seconds" not in fitting:
            unit = _the_only(fitting, source, names)
            report(f"{source}: the times are in {unit}, since only then do they fit the files.")
    return [in_seconds(one, unit) for one in entries] if unit else entries


def _are_lone_starts(timed: Sequence[Entry]) -> bool:
    return any(one.offset for one in timed) and all(one.duration is None for one in timed)


def _lies_in(entry: Entry, seconds: float) -> bool:
    """Tells whether a segment lies within its file, or is that whole file, already cut."""
    start, duration = entry.offset or 0, entry.duration or 0
    return start + duration <= 1.01 * seconds + _SLACK or abs(duration - seconds) <= _SLACK


def _the_only(fitting: Sequence[TimeUnit], source: str, names: Sequence[str]) -> TimeUnit:
    if len(fitting) == 1:
        return fitting[0]
    columns = " and ".join(f"`{name}`" for name in names)
    if fitting:
        raise UserError(
            f"{source}: the times in {columns} are too large for seconds, and fit the files as "
            f"{' or as '.join(fitting)}. Say which with --time-unit."
        )
    raise UserError(
        f"{source}: most times in {columns} lie past the ends of their files, in any unit. If they "
        "refer to other recordings, give --column start= --column end= and the files are kept "
        "whole. Otherwise give their --time-unit, and the rows that do not fit are skipped."
    )
