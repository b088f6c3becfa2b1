"""Reads Lhotse's cuts, as they are in a manifest or beside the tars of a Shar folder."""

import os
import re
from collections.abc import Mapping
from typing import Any

from hvdac.corpus.columns import Columns, Listed, column_name, seconds
from hvdac.util.errors import UserError

_SHAR_TAR = re.compile(r"(\w+)\.(\d+)\.tar")
_ROUNDING = 0.05  # seconds by which a supervision may pass the ends of its cut
_RENDER = "Write its audio to files first, with Lhotse's `CutSet.save_audios` or `to_shar`."


def is_cut(row: Mapping[str, Any]) -> bool:
    return row.get("type") in ("Cut", "MonoCut", "MultiCut", "MixedCut", "PaddingCut")


def shar_cuts(tar: str) -> str | None:
    """Returns the path of the cuts that go with FIELD.NUMBER.tar, if it is in a Shar folder."""
    if found := _SHAR_TAR.fullmatch(os.path.basename(tar)):
        cuts = os.path.join(os.path.dirname(tar), f"cuts.{found[2]}.jsonl")
        return next(filter(os.path.isfile, (f"{cuts}.gz", cuts)), None)
    return None


def listed(cut: Mapping[str, Any], where: str, line: int, columns: Columns) -> Listed:
    """Returns the segment of a file that a cut stands for."""
    if cut["type"] in ("MixedCut", "PaddingCut"):
        raise UserError(f"{where}: a {cut['type']} is in no file. {_RENDER}")
    if not cut.get("recording"):
        raise UserError(f"{where}: the cut has no recording. Give cuts that refer to audio.")
    try:
        path, channel = _file_and_channel(cut, where)
        start = seconds(cut["start"], f"{where}: start")
        duration = seconds(cut["duration"], f"{where}: duration")
        text, metadata = columns.labels(labels(cut))
        return Listed(path, line, text, start, duration, str(cut["id"]), metadata, channel)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{where}: this is not a whole Lhotse cut ({error!r}). Write the manifest again."
        ) from error


def _file_and_channel(cut: Mapping[str, Any], where: str) -> tuple[str, int | None]:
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
    if source["type"].startswith("shar"):
        raise UserError(f"{where}: these cuts belong to a Shar folder. Give the folder.")
    if source["type"] != "file":  # in particular, a command is never run
        raise UserError(f"{where}: the audio's source is a {source['type']}, not a file. {_RENDER}")
    return str(source["source"]), None if len(wanted) == len(channels) else channels.index(*wanted)


def labels(cut: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a cut's supervisions and custom fields as one row.

    Texts are joined in order of time. Any other field is kept if all supervisions agree on it.
    Only the supervisions within the cut count. If there are none, those that reach into it still
    name the speaker, but nothing says which of their words it has.
    """
    every = sorted(cut.get("supervisions") or (), key=lambda one: one["start"])
    end = cut["duration"] + _ROUNDING
    within = [one for one in every if -_ROUNDING <= one["start"] <= end - one["duration"]]
    supervisions = within or every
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
