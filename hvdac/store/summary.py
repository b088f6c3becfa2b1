"""What a store holds, as plain values and as text."""

import json
import textwrap
from typing import Any

import numpy as np

from hvdac.corpus.columns import SPEAKERS, speaker_of
from hvdac.corpus.notes import COUNTED
from hvdac.store.index import notes_of
from hvdac.store.store import Store
from hvdac.store.tracks import track_folders
from hvdac.util.console import table

_MUCH_UPSAMPLED = 0.25  # of a group's time
_SELDOM_DRAWN = 10  # times less often than its share of the group's time
_SHOWN = 10
_READ = 1 << 16  # rows of the index
_FROM_HEADER = "channels", "columns", "mel", "codes", "digest", "format", *COUNTED
_CHANNELS = {
    "mix": "are mixed down from files of several channels",
    "split": "are single channels split from files of several channels",
    "keep": "come from files of several channels, and keep them",
}


def summarise(store: Store) -> dict[str, Any]:
    """Returns what `hvdac features info --json` prints."""
    seconds = store.lengths / store.sample_rate
    loudness = store.column("loudness")
    upsampled = store.column("source_rate") < store.sample_rate
    groups = {}
    warnings = _notes(store, "warnings")
    for number, (name, weight) in enumerate(store.groups.items()):
        own = store.group_numbers == number
        low, median, high = np.percentile(loudness[own], [10, 50, 90]).round(1).tolist()
        share = float(seconds[own & upsampled].sum() / seconds[own].sum())
        groups[name] = {
            "items": int(own.sum()),
            "seconds": float(seconds[own].sum()),
            "weight": weight,
            "loudness": {"p10": low, "median": median, "p90": high},
            "upsampled": share,
        }
        if share >= _MUCH_UPSAMPLED:
            reason = (
                f"{share:.0%} of this group is upsampled to {store.sample_rate} Hz, so it teaches "
                "the codec no high frequencies; add full-band audio, or choose a lower rate"
            )
            warnings.insert(0, {"path": name, "reason": reason, "kind": "advice"})
        if not store.header["codes"] and (imbalance := _imbalance(seconds[own])):
            warnings.insert(0, {"path": name, "reason": imbalance, "kind": "advice"})
    return {
        "items": len(store),
        "seconds": float(seconds.sum()),
        "sample_rate": store.sample_rate,
        "groups": groups,
        "multichannel": int((store.column("source_channels") > 1).sum()),
        **_labels(store),
        "split_by": _split_by(store.header["request"]),
        "skipped": _notes(store, "skipped"),
        "warnings": warnings,
        "bytes": sum(file["bytes"] for file in store.header["files"].values()),
        "tracks": store.tracks(),
        "appends": len(store.header["earlier"]),
        **{key: store.header[key] for key in _FROM_HEADER},
    }


def _labels(store: Store) -> dict[str, Any]:
    """Counts the recordings with a text and with a speaker, and shows the first with either."""
    texts = spoken = 0
    speakers, example = set[str | None](), None
    has_speakers = not set(SPEAKERS).isdisjoint(store.header["columns"])
    for first in range(0, len(store), _READ):
        rows = slice(first, first + _READ)
        said = store.column("text", rows)
        cells = store.column("metadata", rows) if has_speakers else ["{}"] * len(said)
        parsed = {one: speaker_of(json.loads(one)) for one in set(cells)}
        who = [parsed[one] for one in cells]
        texts, spoken = texts + sum(map(bool, said)), spoken + len(who) - who.count(None)
        speakers.update(who)
        for number in range(0 if example else len(said)):
            if said[number] or who[number] is not None:
                key = store.recording(first + number).id
                example = {"id": key, "text": said[number], "speaker": who[number]}
                break
    counts = {"with_text": texts, "with_speaker": spoken, "speakers": len(speakers - {None})}
    return counts | {"example": example}


def _split_by(request: dict[str, Any]) -> str | None:
    if not request.get("valid_fraction"):
        return None
    by = request.get("split", {}).get("by", "file")
    return str(request.get("split_by") or ("source recording" if by == "recording" else by))


def _imbalance(seconds: np.ndarray) -> str | None:
    """Warns if half a group's audio is in so few recordings that training would seldom hear it."""
    held = np.sort(seconds)[::-1].cumsum()
    count = int(held.searchsorted(held[-1] / 2)) + 1
    audio, draws = held[count - 1] / held[-1], count / len(seconds)
    if audio < _SELDOM_DRAWN * draws:
        return None
    return (
        f"its longest {count:,} of {len(seconds):,} recordings hold {audio:.0%} of this group's "
        f"audio, but get {draws:.1%} of its draws; to draw in proportion to length, train with "
        "--set data.by=duration"
    )


def _notes(store: Store, table: str) -> list[dict[str, str]]:
    return [note._asdict() for note in notes_of(store, table)]


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} seconds"
    return f"{seconds / 60:.1f} minutes" if seconds < 3600 else f"{seconds / 3600:,.2f} hours"


def describe(store: Store) -> str:
    """Returns what `hvdac features info` prints."""
    found = summarise(store)
    lines = [
        f"{store.path}: {found['items']:,} recordings, {_duration(found['seconds'])} at "
        f"{found['sample_rate']} Hz, {found['bytes'] / 2**20:,.1f} MiB",
    ]
    rows = [["group", "recordings", "length", "weight", "LUFS: median (10% to 90%)"]]
    for name, group in found["groups"].items():
        level = "{median} ({p10} to {p90})".format(**group["loudness"])
        length = _duration(group["seconds"])
        rows.append([name, f"{group['items']:,}", length, f"{group['weight']:g}", level])
    lines.append(textwrap.indent(table(rows), "  "))
    if count := found["multichannel"]:
        lines.append(f"{count:,} recordings {_CHANNELS[found['channels']]} (--channels).")
    lines.append(
        f"{found['with_text']:,} recordings have a text, and {found['with_speaker']:,} have a "
        + (f"speaker ({found['speakers']:,} in all)." if found["speakers"] else "speaker.")
    )
    if example := found["example"]:
        who = "" if example["speaker"] is None else f", by {example['speaker']!r}"
        lines.append(f"  For example {example['id']}{who}: {example['text'][:100]!r}")
    if found["split_by"]:
        lines.append(f"The validation split is by {found['split_by']}.")
    if found["columns"]:
        lines.append(f"Other columns: {', '.join(found['columns'])}.")
    if found["mel"]:
        lines.append(f"Log-mel frames: {found['mel']['bands']} bands every 10 ms.")
    if codes := found["codes"]:
        frame = f"{codes['codebooks']} codebooks of {codes['size']}"
        if "strides" in codes:
            frame += f" with the strides {', '.join(map(str, codes['strides']))}"
        if "dimensions" in codes:
            frame = f"a VAE's latents of {codes['dimensions']} dimensions"
        lines.append(
            f"Codes, and no audio: {frame}, every {codes['hop']} samples, from the encoder "
            f"{codes['encoder']}."
        )
    for name, folder in track_folders(store.path).items():
        track = found["tracks"].get(name)
        lines.append(describe_track(name, track, store) if track else f"{folder} is unfinished.")
    if hours := store.header["request"].get("max_hours"):
        lines.append(f"Each group is capped by --max-hours {hours:g}.")
    if limit := store.header["request"].get("limit"):
        lines.append(f"What follows the first {limit:,} recordings is not read (--limit).")
    lines += [f"{words}: {found[key]:,}." for key, words in COUNTED.items() if found[key]]
    for title, notes in (("Skipped", found["skipped"]), ("Warnings", found["warnings"])):
        if notes:
            lines.append(f"{title}: {len(notes):,}")
            lines += [f"  {note['path']}: {note['reason']}" for note in notes[:_SHOWN]]
        if len(notes) > _SHOWN:
            lines.append("  ... `hvdac features info --json` lists them all")
    return "\n".join(lines)


def describe_track(name: str, made: dict[str, Any], store: Store) -> str:
    """Puts an entry of `Store.tracks` into words."""
    rate = store.sample_rate * made["hop"][1] / made["hop"][0]
    text = f"Track {name}: {rate:.4g} frames a second of {made['dtype']} {made['shape']}"
    if "source" in made:
        layer = f"layer {made['layer']} of " if "layer" in made else ""
        level = "its own level" if made["loudness"] is None else f"{made['loudness']:g} LUFS"
        text += f", from {layer}{made['source']}, which heard each recording at {level}"
    if not made["recordings"]:
        text += ". It is of audio that the store no longer holds, so make it again or remove it"
    elif made["recordings"] < len(store):
        text += f". It has only {made['recordings']:,} of the recordings, until it is extended"
    return f"{text}."
