"""Makes sense of a row of a manifest or table, whatever its columns are called."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hvdac.util.errors import UserError

# The usual names for each role, in order of preference.
_NAMES = {
    "path": "audio_filepath path file_name audio_path audio_file audio_filename wav_path "
    "wav_filename file_path filepath filename audio wav file",
    "text": "text sentence transcript transcription normalized_text text_normalized normalized "
    "raw_text txt wrd caption",
    "start": "offset start start_time begin begin_time start_sec start_seconds",
    "end": "end end_time stop end_sec end_seconds",
}
_DATE = re.compile(r"\s*\d{4}-\d\d-\d\d")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)")


class Listed(NamedTuple):
    """One row of a manifest. With an offset it is a segment, and without one a whole file."""

    path: str  # is empty if the row leaves it blank
    line: int
    text: str = ""
    offset: float | None = None
    duration: float | None = None
    id: str | None = None
    metadata: Mapping[str, Any] = {}
    channel: int | None = None
    is_nemo: bool = False


@functools.lru_cache(1024)
def column_name(heading: str) -> str:
    """Returns the name under which a column is kept: "Speaker ID" becomes "speaker_id"."""
    return re.sub(r"[\s-]+", "_", heading.strip().strip('"').strip().lower())


class Columns:
    """Finds the path, text and times in one source's rows, and remembers which columns it used.

    `chosen` has the user's column for some roles, where "" means none.
    """

    def __init__(self, chosen: Mapping[Any, str] | None = None) -> None:
        self.chosen = {role: column_name(name) for role, name in (chosen or {}).items()}
        self.names = {role: names.split() for role, names in _NAMES.items()}
        self.names |= {role: [name] if name else [] for role, name in self.chosen.items()}
        self.used: dict[str, dict[str, None]] = {role: {} for role in [*_NAMES, "other"]}

    def listed(self, row: Mapping[str, Any], where: str, line: int, comma: bool = False) -> Listed:
        """Reads a row that names a file. `comma` says that numbers have a decimal comma."""
        rest = dict(row)
        if not any(name in row for name in self.names["path"]):
            raise UserError(
                f"{where}: no {' or '.join(self.names['path'][:2]) or 'path'} among "
                f"{', '.join(row) or 'its keys'}. Add it, or name one with --column path=NAME."
            )
        path = self.take(rest, "path")
        if isinstance(path, dict):  # a Hugging Face audio column
            path = path.get("path")
        if not isinstance(path, str | None):
            raise UserError(f"{where}: the path is {path!r}. Write it as text.")
        has_start = any(name in rest for name in self.names["start"])
        offset, end = (self._time(rest, role, where, comma) for role in ("start", "end"))
        duration = seconds(rest.pop("duration", None), f"{where}: duration", comma)
        # Beside a start and an end, a duration that is not theirs is the whole file's.
        is_the_files = offset is not None and abs((end or 0) - offset - (duration or 0)) > 0.1
        if end is not None and (offset is None or duration is None or is_the_files):
            if offset is None and has_start:
                raise UserError(f"{where}: the segment has an end, but no start. Fill it in.")
            offset = offset or 0.0
            if end <= offset:
                raise UserError(f"{where}: the segment ends before it starts. Mend its times.")
            duration = end - offset
        text, metadata = self.labels(rest)
        is_nemo = "audio_filepath" in row and offset is None and bool(duration)
        return Listed(
            (path or "").strip(), line, text, offset, duration, None, metadata, None, is_nemo
        )

    def labels(self, row: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Returns a row's transcript, and those of its other columns that have a value."""
        rest = dict(row)
        text = self.take(rest, "text")
        rest.pop("", None)
        self.used["other"] |= dict.fromkeys(rest)
        metadata = {
            name: value.strip() if isinstance(value, str) else value
            for name, value in rest.items()
            if not _is_blank(value)
        }
        return "" if text is None else str(text).strip(), metadata

    def take(self, row: dict[str, Any], role: str) -> Any:
        """Removes from `row` the column that has this role, and returns its value, or None."""
        present = [name for name in self.names[role] if name in row]
        if role == "path":
            present.sort(key=lambda name: not row[name])
        else:
            present.sort(key=lambda name: row[name] is None)
        if not present:
            return None
        self.used[role][present[0]] = None
        return row.pop(present[0])

    def _time(self, row: dict[str, Any], role: str, where: str, comma: bool) -> float | None:
        name = next((name for name in self.names[role] if name in row), None)
        if name is None or _DATE.match(str(row[name])):  # a date says when it was recorded
            return None
        self.used[role][name] = None
        value = row.pop(name)
        if role == "end" and re.fullmatch(r"-1([.,]0*)?", str(value).strip()):  # to the file's end
            return None
        try:
            return seconds(value, f"{where}: {name}", comma)
        except UserError as error:
            raise UserError(f"{error} If the column is no time, give --column {role}=") from error

    def report(self) -> str:
        """Says which columns were used for what, or returns "" if there were none."""
        verbs = {"path": "audio from", "other": "other columns kept:"}
        return "; ".join(
            f"{verbs.get(role, f'{role} from')} {', '.join(f'`{name}`' for name in names)}"
            for role, names in self.used.items()
            if names
        )


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def with_decimal_point(text: str, is_sure: bool = False) -> str:
    """Turns 1,5 into 1.5. It leaves 1,234 alone, which may be a thousand, unless `is_sure`."""
    if is_sure or not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        return text.replace(",", ".")
    return text


def seconds(value: object, where: str, decimal_comma: bool = False) -> float | None:
    """Reads a time, in seconds or as HOURS:MINUTES:SECONDS. A blank cell gives None."""
    if value is None or not str(value).strip():
        return None
    text = with_decimal_point(str(value).strip(), decimal_comma)
    try:
        if clock := _CLOCK.fullmatch(text):
            found = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
        else:
            found = float(text)
    except (ValueError, OverflowError):
        found = math.nan
    if not 0 <= found < 1e9:
        raise UserError(f"{where} is {value!r}. Write it in seconds, as in 1.25.")
    return found
