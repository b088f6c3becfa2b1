"""Reads Lhotse's manifests: cuts, recordings with their supervisions, and the cuts of a Shar."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hvdac.corpus.columns import Cells, Row, column_name, seconds
from hvdac.corpus.layouts.manifest import Manifest
from hvdac.util.errors import UserError

_ROUNDING = 0.1  # seconds by which a supervision may pass the ends of its cut
_RENDER = "Write its audio to files first, with Lhotse's `CutSet.save_audios` or `to_shar`."


def has_cuts(manifest: Manifest) -> bool:
    kinds = "Cut", "MonoCut", "MultiCut", "MixedCut", "PaddingCut"
    return manifest.first.get("type") in kinds


def is_recording(row: Cells) -> bool:
    return {"sources", "sampling_rate"} <= row.keys()


def is_half_of_a_pair(manifest: Manifest) -> bool:
    """Tells whether this holds recordings, or the supervisions that go with some."""
    is_supervision = {"id", "recording_id", "start", "duration"} <= manifest.first.keys()
    return is_recording(manifest.first) or (is_supervision and "supervisions" in manifest.file.name)


def read_cuts(manifest: Manifest) -> Iterator[Row]:
    for line, cut in manifest.objects():
        with _whole(manifest, line) as where:
            row = _row(cut, manifest, line, where)
        yield row


def read_pair(manifest: Manifest) -> Iterator[Row]:
    """Yields a segment for each supervision, and the whole of a recording that has none."""
    name, other = manifest.file.name, manifest.file.name.replace("supervisions", "recordings")
    recordings: Manifest | None = manifest
    supervisions: Manifest | None = manifest
    if is_recording(manifest.first):
        other = name.replace("recordings", "supervisions")
        supervisions = manifest.beside(other) if other != name else None
    else:
        recordings = manifest.beside(other)
    if not recordings:
        raise UserError(
            f"{manifest} has Lhotse's supervisions, but {other} is not beside it. Put the "
            "recordings there, or make cuts of both with `lhotse cut simple`."
        )
    said = defaultdict(list)
    for line, one in supervisions.objects() if supervisions else ():
        said[str(one.get("recording_id"))].append((line, one))
    for line, recording in recordings.objects():
        with _whole(recordings, line) as where:
            cut = {"recording": recording, "channel": recording["sources"][0]["channels"]}
            own = said.pop(str(recording["id"]), [])
            rows = [] if own else [_file_row(cut, line, where)._replace(id=str(recording["id"]))]
        for number, one in own:
            with _whole(supervisions or recordings, number) as where:
                within = {"type": "Cut", "supervisions": [one | {"start": 0}], "custom": None}
                rows.append(_row(cut | one | within, recordings, number, where))
        yield from rows
    if said:
        reason = f"{len(said):,} recordings that it names, such as {min(said)}, are not listed"
        manifest.account.note(str(supervisions), reason, "unused labels")


@contextmanager
def _whole(manifest: Manifest, line: int) -> Iterator[str]:
    """Yields the line's place for messages, and explains a field that is missing or wrong."""
    where = f"{manifest}, line {line}"
    try:
        yield where
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise UserError(
            f"{where}: this is not as Lhotse writes it ({error!r}). Write the manifest again."
        ) from error


def _row(cut: Cells, manifest: Manifest, line: int, where: str) -> Row:
    """Returns the segment of a file that a cut stands for, or in a Shar, its member."""
    recording = cut.get("recording")
    if recording and recording["sources"][0]["type"].startswith("shar"):
        if not manifest.source.files:
            raise UserError(f"{where}: these cuts belong to a Shar folder. Give the folder.")
        return Row(str(cut["id"]), line, _labels(cut, manifest), origin=str(recording["id"]))
    if cut["type"] in ("MixedCut", "PaddingCut"):
        raise UserError(f"{where}: a {cut['type']} is in no file. {_RENDER}")
    if not recording:
        return Row("", line)
    start, duration = (seconds(float(cut[x]), f"{where}: {x}") for x in ("start", "duration"))
    row = _file_row(cut, line, where)
    return row._replace(
        cells=_labels(cut, manifest), offset=start, duration=duration, id=str(cut["id"])
    )


def _file_row(cut: Cells, line: int, where: str) -> Row:
    """Returns the file that holds a cut's channels, and which of its channels that is."""
    recording = cut["recording"]
    for transform in recording.get("transforms") or ():
        if transform["name"] != "Resample":
            raise UserError(f"{where}: hvdac does not apply {transform['name']}. {_RENDER}")
    wanted = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    for source in recording["sources"]:
        channels = source["channels"]
        if set(wanted) == set(channels) or (len(wanted) == 1 and wanted[0] in channels):
            break
    else:
        raise UserError(f"{where}: the cut's channels are not those of one file. {_RENDER}")
    if source["type"] != "file":  # in particular, a command is never run
        raise UserError(f"{where}: the audio's source is a {source['type']}, not a file. {_RENDER}")
    channel = None if len(wanted) == len(channels) else channels.index(*wanted)
    return Row(str(source["source"]), line, channel=channel)


def _labels(cut: Cells, manifest: Manifest) -> dict[str, Any]:
    """Returns a cut's supervisions and custom fields as one row.

    Texts are joined in order of time. Any other field is kept if all supervisions agree on it.
    Only the supervisions within the cut count. If there are none, those that reach into it still
    name the speaker, but nothing says which of their words it has.
    """
    every = sorted(cut.get("supervisions") or (), key=lambda one: one["start"])
    end = cut["duration"] + _ROUNDING
    within = [one for one in every if -_ROUNDING <= one["start"] <= end - one["duration"]]
    supervisions = within or every
    if any(one.get("text") for one in every if one not in within):
        reason = "a cut has no text from the supervisions that reach beyond it"
        manifest.account.note(str(manifest), reason, "changed")
    fields = [
        {name: one.get(name) for name in ("speaker", "language", "gender") if name in one}
        | (one.get("custom") or {})
        for one in supervisions
    ]
    row = {
        name: value
        for name, value in (fields[0] if fields else {}).items()
        if all(other.get(name) == value for other in fields)
    }
    row |= cut.get("custom") or {}
    if texts := [one["text"] for one in within if one.get("text")]:
        row["text"] = " ".join(texts)
    # A field that is an object refers to an array or a recording somewhere else.
    return {column_name(name): value for name, value in row.items() if not isinstance(value, dict)}
