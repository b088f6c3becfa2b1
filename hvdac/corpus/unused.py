"""Accounts for the files of a source that give no recording."""

import posixpath
import re
from collections.abc import Sequence, Set
from contextlib import suppress

from hvdac.corpus.entries import AUDIO, suffix_of
from hvdac.corpus.layouts import sidecars
from hvdac.corpus.reading import Reader
from hvdac.corpus.sources.files import File, Unreadable

_LABELS = frozenset(
    ".csv .ctm .jsonl .lrc .phn .rttm .srt .stm .textgrid .transcript .trn .tsv .vtt .wrd "
    ".xlsx".split()
)
_MAYBE_LABELS = "", ".data", ".list", ".lst", ".scp", ".yaml", ".yml", *sidecars.SUFFIXES
# Tables that Common Voice and LibriTTS ship, which are of other things than their recordings.
NO_LABELS = re.compile(r"(clip_durations|reported|(un)?validated_sentences|.*\.book)\.tsv")
_NAMED_FOR_LABELS = re.compile(r"transcri|label|prompt|caption|manifest|^text$|^wav\.scp$")
_DOCUMENT = re.compile(r"readme|licen[cs]e|copying|changelog")


def account_for(others: Sequence[File], tried: Sequence[File], reader: Reader) -> None:
    """Counts the files that are not audio, and names those that look like unused labels.

    The `tried` ones may be audio, and are counted when they are found not to be.
    """
    account, used = reader.account, reader.used
    unknown = [file for file in tried if suffix_of(file.path) not in AUDIO]
    stems = {posixpath.splitext(file.name)[0] for file in tried if suffix_of(file.path) in AUDIO}
    named, kinds = {note.path for note in account.notes}, set(map(_kind, used))
    for file in [*others, *unknown]:
        is_silent = file.path not in used and file.path not in named
        if is_silent and looks_like_labels(file, stems, _kind(file.path) in kinds):
            account.note(file.path, "it looks like labels, but fits no audio here", "unused labels")
    account.counts["label_files"] += sum(file.path in used for file in [*others, *unknown])
    account.counts["not_audio"] += sum(file.path not in used for file in others)


def account_for_archives(archives: Sequence[File], audio: Sequence[File], reader: Reader) -> None:
    """Accounts for archives beside audio files. Small ones may be what those were unpacked from."""
    if sum(file.size for file in archives) > 2 * sum(file.size for file in audio):
        for file in archives:
            reason = "an archive beside audio files is read only if it is given as a source"
            reader.account.note(file.path, reason)
    elif archives:
        reader.account.counts["archives"] += len(archives)
        reader.reading.report(
            f"{reader.source.path} has audio files, so its {len(archives):,} archives are not "
            f"read. To read one, such as {archives[0].name}, give it as a source."
        )


def looks_like_labels(file: File, stems: Set[str] = frozenset(), has_peers: bool = False) -> bool:
    """Goes by a file's name, or by whether its lines name the audio files that have these `stems`.

    It `has_peers` if files of its extension in its folder have given labels.
    """
    name = file.name.lower().removesuffix(".gz")
    if (suffix := suffix_of(name)) in _LABELS:
        return not NO_LABELS.fullmatch(name)
    if suffix not in _MAYBE_LABELS or _DOCUMENT.match(name):
        return False
    if _NAMED_FOR_LABELS.search(name) or posixpath.splitext(file.name)[0] in stems:
        return True
    if suffix in ("", ".scp"):  # Kaldi has many more tables of its ids, such as utt2dur
        return False
    with suppress(Unreadable):
        head = next(file.chunks(), b"")[:4096].replace(b"\0", b"").decode(errors="ignore")
        lines = [re.findall(r"[\w-]+", line) for line in head.splitlines() if line.strip()]
        naming = sum(not stems.isdisjoint(words) for words in lines)
        named = {word for words in lines for word in words if len(word) > 3 and word in stems}
        return naming > len(lines) / 4 or len(named) > 1 or (has_peers and len(lines) == 1)
    return False


def _kind(path: str) -> tuple[str, str]:
    return posixpath.dirname(path), suffix_of(path)
