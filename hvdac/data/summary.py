"""What a store holds, as plain values and as text."""

import textwrap
from typing import Any

import numpy as np

from hvdac.data.store import Store
from hvdac.util.console import table

_MUCH = 0.25  # of a group's time
_SHOWN = 10
_AS_THEY_ARE = "channels", "not_audio", "mel", "codes", "digest", "format"


def summarise(store: Store) -> dict[str, Any]:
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
        if share >= _MUCH:
            reason = (
                f"{share:.0%} of this group is upsampled to {store.sample_rate} Hz, so it teaches "
                "the codec no high frequencies; add full-band audio, or choose a lower rate"
            )
            warnings.insert(0, {"path": name, "reason": reason})
    return {
        "items": len(store),
        "seconds": float(seconds.sum()),
        "sample_rate": store.sample_rate,
        "groups": groups,
        "multichannel": int((store.column("source_channels") > 1).sum()),
        "skipped": _notes(store, "skipped"),
        "warnings": warnings,
        "bytes": sum(file["bytes"] for file in store.header["files"].values()),
        **{key: store.header[key] for key in _AS_THEY_ARE},
    }


def _notes(store: Store, kind: str) -> list[dict[str, str]]:
    pairs = zip(store.column(f"{kind}/path"), store.column(f"{kind}/reason"), strict=True)
    return [{"path": path, "reason": reason} for path, reason in pairs]


def describe(store: Store) -> str:
    found = summarise(store)
    lines = [
        f"{store.path}: {found['items']:,} recordings, {found['seconds'] / 3600:,.2f} hours at "
        f"{found['sample_rate']} Hz, {found['bytes'] / 2**20:,.1f} MiB",
    ]
    rows = [["group", "recordings", "hours", "weight", "LUFS: median (10% to 90%)"]]
    for name, group in found["groups"].items():
        level = "{median} ({p10} to {p90})".format(**group["loudness"])
        hours = f"{group['seconds'] / 3600:,.3f}"
        rows.append([name, f"{group['items']:,}", hours, f"{group['weight']:g}", level])
    lines.append(textwrap.indent(table(rows), "  "))
    if count := found["multichannel"]:
        how = "mixed down from" if found["channels"] == "mix" else "single channels split from"
        lines.append(f"{count:,} recordings are {how} files of several channels (--channels).")
    if found["mel"]:
        lines.append(f"Log-mel frames: {found['mel']['bands']} bands every 10 ms.")
    if codes := found["codes"]:
        lines.append(
            f"Codes, and no audio: {codes['codebooks']} codebooks of {codes['size']}, every "
            f"{codes['hop']} samples, from the encoder {codes['encoder']}."
        )
    if found["not_audio"]:
        lines.append(f"Other files that are not audio: {found['not_audio']:,}.")
    for title, notes in (("Skipped", found["skipped"]), ("Warnings", found["warnings"])):
        if notes:
            lines.append(f"{title}: {len(notes):,}")
            lines += [f"  {note['path']}: {note['reason']}" for note in notes[:_SHOWN]]
        if len(notes) > _SHOWN:
            lines.append("  ... `hvdac features info --json` lists them all")
    return "\n".join(lines)
