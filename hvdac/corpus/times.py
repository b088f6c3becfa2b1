"""Checks what a table's starts and ends mean, against the lengths of its files."""

import functools
import itertools
import json
import re
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import get_args

from hvdac.audio import decode
from hvdac.audio.ffmpeg import Undecodable
from hvdac.corpus.columns import Ambiguous, Columns
from hvdac.corpus.entries import Entry
from hvdac.corpus.recipe import TimeUnit
from hvdac.corpus.sources.files import File, Unreadable

_NUMBER = re.compile(r"\d[\d.,:]*")
_PROBED = 50  # rows, evenly spread
SLACK = 0.5  # seconds by which a header's length, a rounded time or a clip's padding may be off
SHORTEST = 0.1  # seconds, of a plausible median segment


def measured(file: File, exact: bool = False) -> tuple[float, int] | None:
    """Returns a file's seconds and sample rate, or None if it cannot be decoded."""
    with suppress(Undecodable, Unreadable):
        return decode.measured(file.path, file.data(), exact)
    return None


def time_reader(
    sample: Sequence[Entry],
    columns: Columns,
    unit: TimeUnit | None,
    where: str,
    report: Callable[[str], None],
) -> Callable[[Entry], Entry]:
    """Returns a function that gives an entry its times in seconds, or marks it as already cut.

    It goes by a `sample` of the table's entries, and refuses times that have no one meaning.
    """
    timed = [one for one in sample if one.offset is not None and one.size >= 0]
    names = [*columns.used["start"], *columns.used["end"]]
    if not timed and "start" not in columns.chosen:
        _check_no_unknown_times(sample, where)
    if not (timed and names):
        return lambda entry: entry
    # Only NeMo's `offset`, or the user's choice, says that a lone start cuts the file.
    is_guess = names != ["offset"] and "start" not in columns.chosen and not unit
    are_lone = any(one.offset for one in timed) and all(one.duration is None for one in timed)
    if is_guess and are_lone and not columns.used["end"]:
        raise Ambiguous(
            f"{where}: `{names[0]}` has no end or duration beside it, so it may be a clip's place "
            "in the recording that it came from. If so, give --column start= and the files are "
            f"kept whole. To cut them there, give --column start={names[0]}."
        )
    lengths: dict[str, tuple[float, int] | None] = {}

    def length_of(entry: Entry) -> tuple[float, int]:
        if entry.path not in lengths:
            lengths[entry.path] = measured(entry.file)
        return lengths[entry.path] or (0, 1)

    def read(entry: Entry, unit: TimeUnit, is_clip: bool) -> Entry:
        if entry.offset is None or entry.size < 0 or (unit == "seconds" and not is_clip):
            return entry
        per_second = {"seconds": 1, "milliseconds": 1000}.get(unit) or length_of(entry)[1]
        offset, duration = entry.offset / per_second, entry.duration and entry.duration / per_second
        key = entry.id.replace(f"@{entry.offset:.3f}", f"@{offset:.3f}")
        return entry._replace(id=key, offset=offset, duration=duration, is_clip=is_clip)

    probed = [one for one in timed[:: -(-len(timed) // _PROBED)] if length_of(one)[0]]
    # Some rows may be mistakes. But if each file has one row, they may all be clips, so few may.
    needed = 0.9 if len({one.path for one in timed}) == len(timed) else 0.51
    are_whole = all(x % 1 == 0 for one in probed for x in (one.offset or 0, one.duration or 0))
    fitting: dict[TimeUnit, bool] = {}  # whether the files are clips, in each unit that fits
    for one in [unit] if unit else get_args(TimeUnit)[: 3 if are_whole else 1]:
        rows = [(read(entry, one, False), length_of(entry)[0]) for entry in probed]
        within = sum((x.offset or 0) + (x.duration or 0) <= 1.01 * n + 0.1 for x, n in rows)
        near = sum((x.offset or 0) + (x.duration or 0) <= 1.01 * n + SLACK for x, n in rows)
        clips = sum(abs((x.duration or -SLACK) - n) <= SLACK for x, n in rows)
        is_plausible = one == "seconds" or not rows or _median_duration(rows) >= SHORTEST
        if unit or (is_plausible and max(near, clips) >= needed * len(rows)):
            fitting[one] = clips > within and clips >= near and clips > len(rows) / 2
    # Whole numbers of another unit are far too large to pass for seconds.
    if not unit and (unit := "seconds" if "seconds" in fitting else None) is None:
        unit = _the_only(list(fitting), where, names)
        report(f"{where}: the times are in {unit}, since only then do they fit the files.")
    return functools.partial(read, unit=unit, is_clip=fitting[unit])


def _check_no_unknown_times(sample: Sequence[Entry], where: str) -> None:
    """Refuses rows that share a file and differ in two numbers, as a start and an end would."""
    for one, other in itertools.pairwise(sample):
        if one.path == other.path and one.text != other.text:
            cells = json.loads(one.metadata), json.loads(other.metadata)
            numbers = [
                name
                for name, value in cells[0].items()
                if value != cells[1].get(name) and not name.endswith("id")
                if all(_NUMBER.fullmatch(str(own.get(name))) for own in cells)
            ]
            if len(numbers) > 1:
                raise Ambiguous(
                    f"{where}: {one.name} has several rows, with no start that hvdac knows. If "
                    f"they are segments, name their times, as in --column start={numbers[0]} "
                    f"--column end={numbers[1]}. To store whole files, give --column start="
                )


def _median_duration(rows: Sequence[tuple[Entry, float]]) -> float:
    return statistics.median(entry.duration or 0 for entry, _ in rows)


def _the_only(fitting: Sequence[TimeUnit], where: str, names: Sequence[str]) -> TimeUnit:
    if len(fitting) == 1:
        return fitting[0]
    columns = " and ".join(f"`{name}`" for name in names)
    if fitting:
        raise Ambiguous(
            f"{where}: the times in {columns} are too large for seconds, and fit the files as "
            f"{' or as '.join(fitting)}. Say which with --time-unit."
        )
    raise Ambiguous(
        f"{where}: many times in {columns} lie past the ends of their files, in any unit. If they "
        "refer to other recordings, give --column start= --column end= and the files are kept "
        "whole. Otherwise give their --time-unit, and the rows that do not fit are skipped."
    )
