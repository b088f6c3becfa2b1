"""Makes sense of a row of a manifest or table, whatever its columns are called."""

import difflib
import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hvdac.corpus.sources.files import File
from hvdac.util.errors import UserError

# The usual names for each role, in order of preference.
_NAMES = {
    "path": "audio_filepath path file_name audio_path audio_file audio_filename wav_path "
    "wav_filename file_path filepath filename audio wav file",
    "text": "text sentence transcript transcription normalized_text text_normalized normalized "
    "raw_text text_tn txt wrd words utterance src_text tgt_text caption",
    "start": "onset offset start start_time begin begin_time start_sec start_seconds start_s "
    "start_ms start_sample segment_start",
    "end": "end end_time stop end_sec end_seconds end_s end_ms end_sample segment_end",
}
_ROLES = *_NAMES, "channel", "other"
# Each of these claims to be what is said. The other names are its forms, or are something else.
_RIVALS = "text", "sentence", "transcript", "transcription", "utterance"
SPEAKERS = "speaker speaker_id spk_id spk spkid speaker_name client_id reader_id".split()
SAMPLED = 200  # rows of a table, from which its columns are judged
_DATE = re.compile(r"\s*\d{4}-\d\d-\d\d")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)")
_FILE_NAME = re.compile(r"(\S*|.*/.*)\w\.(txt|lab|json|srt|vtt|textgrid|wav|flac|mp3)", re.I)

Cells = Mapping[str, Any]  # by the names of their columns


class Ambiguous(UserError):
    """A table has no one reading that fits. The message gives the flag that settles it."""


class Row(NamedTuple):
    """One row of a manifest. With an offset it is a segment, and without one a whole file."""

    path: str  # is empty if the row leaves it blank
    line: int
    cells: Mapping[str, Any] = {}  # its text, and its other columns
    offset: float | None = None
    duration: float | None = None
    id: str | None = None
    channel: int | None = None
    ends_at_duration: bool = False  # even though it has no offset
    origin: str = ""  # the recording that it was cut from, if that is not its file
    part: Callable[[File], File] | None = None  # takes its audio out of a file that holds more


@functools.lru_cache(1024)
def column_name(heading: str) -> str:
    """Returns the name under which a column is kept: "Speaker ID" becomes "speaker_id"."""
    return re.sub(r"[\s-]+", "_", heading.strip().strip('"').strip().lower())


class Columns:
    """Finds the path, text and times in one table's rows, and remembers which columns it used.

    `chosen` has the user's column for some roles, where "" means none.
    """

    def __init__(self, chosen: Mapping[Any, str] | None = None) -> None:
        self.chosen = {role: column_name(name) for role, name in (chosen or {}).items()}
        self.names = {role: names.split() for role, names in _NAMES.items()}
        self.names |= {role: [name] if name else [] for role, name in self.chosen.items()}
        self.used: dict[str, dict[str, None]] = {role: {} for role in _ROLES}

    def row(self, row: Cells, where: str, line: int, comma: bool = False) -> Row:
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
        if "onset" in rest and "offset" in rest and "end" not in self.chosen:  # as DCASE says "end"
            self.names["end"] = ["offset"]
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
        is_nemo = "audio_filepath" in row and offset is None and bool(duration)
        return Row((path or "").strip(), line, rest, offset, duration, ends_at_duration=is_nemo)

    def choose_text(self, sample: Sequence[Cells], where: str) -> None:
        """Puts first the text column that these rows bear out. Refuses if none or several do."""
        names = [] if "text" in self.chosen else self.names["text"]
        filled = [name for name in names if any(not _is_blank(row.get(name)) for row in sample)]
        fitting = [name for name in filled if not _names_files(row.get(name) for row in sample)]
        if filled and not fitting:
            raise Ambiguous(
                f"{where}: `{filled[0]}` holds the names of files, not text. Name the transcripts "
                "with --column text=NAME, or give --column text= for none."
            )
        for one, other in itertools.combinations([x for x in fitting if x in _RIVALS], 2):
            if not are_alike((row.get(one), row.get(other)) for row in sample):
                raise Ambiguous(
                    f"{where}: `{one}` and `{other}` say different things, and either may be the "
                    f"transcript. Give --column text={one} or --column text={other}."
                )
        if names:
            self.names["text"] = fitting + [name for name in names if name not in filled]

    def labels(self, row: Cells) -> tuple[str, dict[str, Any]]:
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
        text = " ".join(map(str, text)) if isinstance(text, list) else text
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

    def include(self, other: "Columns") -> None:
        """Counts as used the columns that another table has used."""
        for role, names in other.used.items():
            self.used[role] |= names

    def report(self) -> str:
        """Says which columns were used for what, or returns "" if there were none."""
        verbs = {"path": "audio from", "other": "other columns kept:"}
        return "; ".join(
            f"{verbs.get(role, f'{role} from')} {', '.join(f'`{name}`' for name in names)}"
            for role, names in self.used.items()
            if names
        )


def clip_duration(cells: dict[str, Any]) -> float | None:
    """Removes `duration` from the labels of a whole clip, and returns it if it is in seconds."""
    value = cells.pop("duration", None)
    return float(value) if isinstance(value, int | float) and 0 < value < 1e9 else None


def speaker_of(metadata: Cells) -> str | None:
    return next((str(metadata[name]) for name in SPEAKERS if name in metadata), None)


def are_alike(pairs: Iterable[tuple[Any, Any]]) -> bool:
    """Tells whether these are mostly two forms of one text, such as the raw and the normalised."""
    texts = ([str(cell)[:200].casefold() for cell in pair] for pair in pairs if all(pair))
    ratios = [
        difflib.SequenceMatcher(None, one, other, autojunk=False).ratio()
        for one, other in itertools.islice(texts, 20)
    ]
    return not ratios or statistics.mean(ratios) > 0.6


def _names_files(cells: Iterable[Any]) -> bool:
    texts = [str(cell).strip()[-500:] for cell in cells if not _is_blank(cell)]
    return all(map(_FILE_NAME.fullmatch, texts))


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
