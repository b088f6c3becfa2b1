"""Turns a source's files into entries, by the manifests and sidecars among them.

A folder and an archive go through the same code, so they give the same entries.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hvdac.corpus import found
from hvdac.corpus.columns import SAMPLED, Columns, clip_duration
from hvdac.corpus.entries import AUDIO, CLUTTER, VIDEO, Entry, is_archive, suffix_of
from hvdac.corpus.layouts import sidecars
from hvdac.corpus.layouts.table import NEMOS_OF_ALL_TARS, own_manifests
from hvdac.corpus.notes import Account
from hvdac.corpus.reading import Reader
from hvdac.corpus.sources.files import File, Unreadable
from hvdac.corpus.unused import account_for, account_for_archives
from hvdac.util.errors import TransientError, UserError

_NEVER_AUDIO = CLUTTER | {".nodata", ".nometa", ".npz", ".pickle", ".pyd", *sidecars.SUFFIXES}
_OTHER_FIELD = re.compile(r"(?!recording\.)\w+\.\d+\.tar")  # of a Shar, such as its features


def entries_of(reader: Reader) -> list[Entry]:
    """Returns the source's audio files, labelled or cut. Without any, it returns its archives.

    If it has none of those either, it returns the audio that its manifests list.
    """
    if scp := _kaldi_root(reader):
        return _of_kaldi(scp, reader)
    audio, archives, others = list[File](), list[File](), list[File]()
    for file in reader.source.files:
        is_other = suffix_of(file.path) in _NEVER_AUDIO
        (archives if is_archive(file.name) else others if is_other else audio).append(file)
    has_audio = any(
        suffix_of(file.path) in AUDIO or suffix_of(file.path) in VIDEO for file in audio
    )
    if archives and not has_audio:
        return _of_archives(archives, audio, others, reader)
    pairs = sidecars.paired(audio, others)
    reader.used |= {file.path for own in pairs.values() for file, _ in own}
    listed = found.listed_in([*others, *archives], reader)
    if listed and (
        count := sum(x.path not in listed and suffix_of(x.path) in AUDIO for x in audio)
    ):
        reader.reading.report(
            f"{reader.source.path}: {count:,} audio files are in none of its manifests, and are "
            "taken whole."
        )
    if has_audio and listed and not any(file.path in listed for file in audio):
        outside = next(iter(listed.values()))[0]
        if not (outside.problem or outside.place):
            reason = f"its manifests label only audio elsewhere, such as {outside.path}"
            reader.account.note(reader.source.path, reason, "unused labels")
    entries = _with_sidecars(audio, listed, pairs, reader)
    for entry in (entry for rows in listed.values() for entry in rows):
        if entry.problem or entry.place or not has_audio:  # one with a place is in an ark
            entries.append(entry)
        else:
            reader.account.counts["outside"] += 1
    account_for([*others, *(file for file in archives if file.path in reader.used)], audio, reader)
    account_for_archives([file for file in archives if file.path not in reader.used], audio, reader)
    return entries


def archive_entry(file: File, reader: Reader) -> Entry:
    """Returns the entry of an archive, with the manifest that is its alone, if there is one."""
    own = filter(None, map(reader.source.find, own_manifests(file.path)))
    entry = reader.reading.entry(file, reader.source.path)
    return entry._replace(is_archive=True, labels=tuple(own)[:1])


def _kaldi_root(reader: Reader) -> File | None:
    """Returns wav.scp if the source is a Kaldi folder, or an archive of only such a folder."""
    files, tops = reader.source.files, [reader.source.path]
    scp = next((file for file in files if file.name == "wav.scp"), None)
    if scp and scp.place:
        tops.append(posixpath.commonpath([files[0].path, files[-1].path]))
    return scp if scp and posixpath.dirname(scp.path) in tops else None


def _of_kaldi(scp: File, reader: Reader) -> list[Entry]:
    entries = list(reader.given(scp))
    listed = {entry.path for entry in entries}
    for file in (file for file in reader.source.files if file.path not in listed):
        unused = "unlisted" if suffix_of(file.path) in AUDIO else "not_audio"
        reader.account.counts["label_files" if file.path in reader.used else unused] += 1
    return entries


def _of_archives(
    archives: Sequence[File], unknown: Sequence[File], others: Sequence[File], reader: Reader
) -> list[Entry]:
    """Returns the archives, each with the manifests beside it that may label its members."""
    if not all(is_table(file.path) for file in archives):
        tables = [file for file in archives if is_table(file.path) and found.has_rows(file, reader)]
        archives, others = [file for file in archives if file not in tables], [*others, *tables]
    entries = [archive_entry(file, reader) for file in archives]
    if taken := {file.path for entry in entries for file in entry.labels}:
        entries = [one for one in entries if not _OTHER_FIELD.fullmatch(one.file.name)]
        reader.account.counts["not_audio"] += len(archives) - len(entries)
        reader.used |= {file.path for file in others if file.name == NEMOS_OF_ALL_TARS}
    rest = [file for file in others if file.path not in taken]
    if bare := [n for n, one in enumerate(entries) if not one.labels and not is_table(one.path)]:
        shared = tuple(file for file in rest if found.has_rows(file, reader))
        dealt = _dealt(shared, [entries[number].file for number in bare])
        for number, labels in zip(bare, dealt, strict=True):
            entries[number] = entries[number]._replace(labels=labels)
        rest = [file for file in rest if file not in shared]
    account_for(rest, unknown, reader)
    return entries + [
        reader.reading.entry(file)._replace(claimed=False)
        for file in unknown
        if suffix_of(file.path)
    ]


def _dealt(manifests: tuple[File, ...], archives: Sequence[File]) -> list[tuple[File, ...]]:
    """Returns each archive's manifests: all of them, unless names or folders pair them off."""

    def stem(file: File) -> str:
        return file.name.partition(".")[0].removesuffix("_metadata")

    def folder(file: File) -> str:
        return posixpath.dirname(file.path)

    for key in (lambda file: (folder(file), stem(file)), folder, stem):
        own = defaultdict(list)
        for file in manifests:
            own[key(file)].append(file)
        if own.keys() == set(map(key, archives)):
            return [tuple(own[key(file)]) for file in archives]
    return [manifests] * len(archives)


def is_table(archive: str) -> bool:
    return suffix_of(archive) in (".parquet", ".arrow")


def _with_sidecars(
    audio: Sequence[File],
    listed: dict[str, list[Entry]],
    pairs: dict[str, list[sidecars.Sidecar]],
    reader: Reader,
) -> list[Entry]:
    """Returns each file's entries, which it takes out of `listed`, with its sidecars' labels."""
    reading, entries = reader.reading, list[Entry]()
    columns, sample = Columns(reading.recipe.columns), list(pairs.values())
    sample = sample[:: -(-len(sample) // SAMPLED) or 1]
    columns.choose_text([_cells(own, Account()) for own in sample], reader.source.path)
    for file in audio:
        rows = listed.pop(file.path, [])
        if not rows and file.path not in reader.used:
            rows = [reading.entry(file)._replace(claimed=suffix_of(file.path) in AUDIO)]
        if not (own := pairs.get(file.path)):
            entries += rows
            continue
        duration = clip_duration(cells := _cells(own, reader.account))
        text, metadata = columns.labels(cells)
        if not text and isinstance(metadata.get("segments"), list):
            reason = "segments in sidecars cut nothing; to cut by them, write one table of them all"
            reader.account.note(reader.source.path, reason, "unused labels")
        for row in rows:
            if row.offset is None or row.is_clip:
                row = row._replace(duration=row.duration or duration)
                entries.append(reader.merged(row, text, metadata, own[-1][0]))
            else:  # a whole file's text is not a segment's
                entries.append(reader.merged(row, "", metadata, own[-1][0]))
    reading.columns.include(columns)
    return entries


def _cells(own: Sequence[sidecars.Sidecar], account: Account) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for file, column in own:
        try:
            cells |= sidecars.read(file, column)
        except TransientError:
            raise
        except (UserError, Unreadable) as error:
            problem = str(error).removeprefix(file.path).lstrip(",: ")
            account.note(file.path, f"it is not used: {problem}", "bad labels")
    return cells
