"""Checks whether a table's `channel` column chooses a channel of each file."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from hvdac.audio.decode import AudioFile
from hvdac.audio.ffmpeg import Undecodable
from hvdac.corpus.columns import Ambiguous, Columns
from hvdac.corpus.entries import Entry
from hvdac.corpus.sources.files import Unreadable
from hvdac.util.errors import UserError

_NAMED = {"a": "0", "b": "1", "l": "0", "r": "1", "left": "0", "right": "1"}


def channel_reader(
    sample: Sequence[Entry], columns: Columns, where: str, report: Callable[[str], None]
) -> Callable[[Entry], Entry]:
    """Returns a function that gives an entry the channel that its row names, if rows name one.

    The column may also count channels, or name a broadcaster. So unless the user chose it, it is
    taken only if two rows of one file differ in it, and that file has several channels.
    """
    name = columns.chosen.get("channel", "channel")
    if not name or name not in columns.used["other"]:
        return lambda entry: entry

    def number_of(entry: Entry) -> int | None:
        cell = str(json.loads(entry.metadata).get(name, "")).lower()
        if found := re.fullmatch(r"(\d{1,3})(\.0*)?", _NAMED.get(cell, cell)):
            return int(found[1])
        if cell and "channel" in columns.chosen:
            raise UserError(
                f"{where}: the {name} of {entry.id} is {cell!r}. Write a number from 0."
            )
        return None

    first = 0
    if "channel" not in columns.chosen:
        numbered = [(one, n) for one in sample if (n := number_of(one)) is not None]
        of_file = {one.path: number for one, number in numbered}
        varied = next((one for one, number in numbered if number != of_file[one.path]), None)
        if not varied or (count := _channels_of(varied)) < 2:
            return lambda entry: entry
        numbers = [number for _, number in numbered]
        if (first := min(min(numbers), 1)) and max(numbers) < count:
            raise Ambiguous(
                f"{where}: `channel` may count from 0 or from 1. If from 0, give --column "
                "channel=channel. To keep all channels together, give --column channel="
            )
        report(f"{where}: `channel` chooses a channel of each file, counting from {first}.")
    columns.used["channel"][name] = None

    def read(entry: Entry) -> Entry:
        if (number := number_of(entry)) is None:
            return entry
        return entry._replace(id=f"{entry.id}#{number - first}", channel=number - first)

    return read


def _channels_of(entry: Entry) -> int:
    with suppress(Undecodable, Unreadable), closing(AudioFile(entry.path, entry.file.data())) as it:
        return it.channels
    return 0
