"""Builds a store in its folder: begins it, carries on after an interruption, and finishes it."""

import itertools
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hvdac.audio.spectra import LogMel
from hvdac.corpus.notes import COUNTED, Account, Note
from hvdac.extraction.jobs import ShardJob, file_facts
from hvdac.store.folder import (
    FORMAT,
    HEADER,
    INDEX,
    REQUEST,
    RULES,
    UNFINISHED,
    damaged,
    data_files,
    file_problem,
    header_if_whole,
    read_header,
    shard_name,
)
from hvdac.store.index import IndexWriter, notes_of
from hvdac.store.store import Store
from hvdac.store.writer import mel_sums_of, new_hdf5
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, remove_partials, write_json, writing

BATCH = 4096  # rows of the index that are in memory at once
_SPARE_INDEX = "index-00000.h5"  # appends number theirs from 1
_CHANGES = {
    "sources": "files were added, removed or changed",
    "split": "they would be split in another way",
    "codes": "the model or the levelling differs",
}


class StoreBuild:
    """A store in the making. One process uses it, holding the folder's lock; any may do its jobs.

    `request` has the header's settings, and `sources`, a fingerprint of what the store is made of.
    `room` limits the samples that each group may get.
    """

    def __init__(
        self,
        store: Path,
        request: dict[str, Any],
        jobs: Sequence[Any],
        room: Mapping[str, int] | None = None,
    ) -> None:
        self.store, self.request, self.jobs = store, request, jobs
        self.account = Account()  # of what is in no job
        self.known_sources: set[str] = set()  # those that are known to have usable audio
        self.duplicates: dict[tuple[int, int], Note] = {}  # rows to leave out, by shard and start
        self.room = room
        self._filled_groups: set[str] = set()  # any other gets one recording, even if too long
        self._request_file = store / REQUEST
        self._is_checked = False
        self._replaced_header: dict[str, Any] | None = None

    def is_finished(self, overwrite: bool) -> bool:
        """Tells whether the folder holds this very store. Refuses any other, unless `overwrite`."""
        self._check_kind()
        try:
            if (self.store / HEADER).exists():
                header = read_header(self.store)
                self._compare(header.get("request", {}), "a store")
                self._check_files(header, overwrite and not self._is_checked)
                self._is_checked = True
                if (self.store / UNFINISHED).exists():  # from a replacement that was given up
                    with suppress(UserError):  # the store may be read-only
                        self._clean_up(header)
                with Store(self.store) as store:  # a skipped file may have been mended since
                    return not (overwrite and notes_of(store, "skipped"))
            if (self.store / INDEX).exists() and not self._request_file.exists():
                raise damaged(self.store, f"{HEADER} is missing")
            with suppress(FileNotFoundError, ValueError):  # receipts have keys of their own
                earlier = json.loads(self._request_file.read_bytes())
                if earlier.pop("format", None) == FORMAT:  # another format's work is begun again
                    self._compare(earlier, "an unfinished store")
        except UserError:
            if not overwrite:
                raise
        return False

    def begin(self, retry_skipped: bool = False) -> list[Any]:
        """Clears away all but a whole store and finished shards, and returns the remaining jobs."""
        with writing(self.store):
            write_json(self._request_file, self.request | {"format": FORMAT})
            kept = self._make_way()
            todo = []
            for job in self.jobs:
                if self._is_done(job, retry_skipped):
                    kept.add(job.path.name)
                else:
                    job.receipt.unlink(missing_ok=True)
                    todo.append(job)
            self._remove_files_but(kept)
        return todo

    def check(self) -> None:
        """Refuses what the finished jobs would make of the store, before anything has changed."""
        if not next(self.kept_rows(), None):
            raise UserError(self._why_empty())

    def give_up(self) -> None:
        """Leaves a store that was to be replaced exactly as it was."""
        if self._replaced_header:
            self._clean_up(self._replaced_header)

    def finish(self, strict: bool = False) -> None:
        """Joins the receipts into the index, and writes the header, which makes it a store."""
        header = self._first_header()
        with new_hdf5(self.store / header["index"]) as file:
            index = IndexWriter(file, mel=bool(header["mel"]), codes=bool(header["codes"]))
            self._fill(index, header, strict)
            index.flush()
        header["files"][header["index"]] = file_facts(self.store / header["index"])
        write_json(self.store / HEADER, header)
        self._replaced_header = None
        if header["index"] == _SPARE_INDEX:
            header = self._with_usual_index(header)
        self._clean_up(header)

    def _check_kind(self) -> None:
        """Refuses to touch a store that another command has made."""
        if present := header_if_whole(self.store):
            kind = kind_of(present.get("request", {}) | {"codes": present["codes"]})
            if kind != kind_of(self.request):
                raise UserError(
                    f"{self.store} is a store of {kind}, which this command never replaces or "
                    "adds to. Choose another --out."
                )

    def _make_way(self) -> set[str]:
        """Returns the names of the files to keep.

        A store that is replaced stays whole until the new header takes the place of its own. So
        the new shards get numbers that it does not use.
        """
        old = header_if_whole(self.store)
        if not old and (self.store / INDEX).exists():  # it may lack nothing but its header
            receipts = (self.store / UNFINISHED).glob("[0-9]*.json")
            new = {shard_name(int(receipt.stem)) for receipt in receipts}
            old = {"files": dict.fromkeys({INDEX, *data_files(self.store)} - new)}
        self._replaced_header = old
        if not old:
            return set()
        if old["files"].keys() & {job.path.name for job in self.jobs}:
            self.jobs = [job.renumbered(first_free_shard(old)) for job in self.jobs]
        return set(old["files"])

    def _with_usual_index(self, header: dict[str, Any]) -> dict[str, Any]:
        """Gives the index the name that the replaced store has now given up."""
        with atomic(self.store / INDEX) as temporary:
            shutil.copyfile(self.store / header["index"], temporary)
        files = dict(header["files"])
        files[INDEX] = files.pop(header["index"])
        header = header | {"index": INDEX, "files": files}
        write_json(self.store / HEADER, header)
        return header

    def _first_header(self) -> dict[str, Any]:
        """Returns the header that `_fill` completes."""
        settings = {key: self.request[key] for key in ("sample_rate", "channels", "codes", "mel")}
        empty = {"rules": RULES, "groups": {}, "earlier": [], "files": {}}
        is_taken = self._replaced_header and INDEX in self._replaced_header["files"]
        index = _SPARE_INDEX if is_taken else INDEX
        return {"format": FORMAT, **settings, "index": index, **empty, "request": self.request}

    def _add_earlier(self, index: IndexWriter, digest: xxhash.xxh3_128) -> np.ndarray:
        """Adds the rows that precede the jobs' own, and returns their `mel_sums`."""
        digest.update(str(self.request["sample_rate"]).encode())
        return np.zeros((2, self.request["mel"] or 0))

    def _fill(self, index: IndexWriter, header: dict[str, Any], strict: bool) -> None:
        """Writes the receipts' rows and notes into the index, and completes the header."""
        digest = xxhash.xxh3_128()
        mel_sums = self._add_earlier(index, digest)
        notes, counts = self.all_notes(), self._counts()
        check_strict(notes if strict else ())
        notes = list(dict.fromkeys([*self._earlier_notes(), *notes]))
        index.add_notes("skipped", (note for note in notes if note.kind == "skipped"))
        index.add_notes("warnings", (note for note in notes if note.kind != "skipped"))
        numbers = {name: number for number, name in enumerate(header["groups"])}
        for job, rows in self.kept_rows(counts):
            summary, spans = job.summary(), []  # of the mel frames that are kept
            while batch := list(itertools.islice(rows, BATCH)):
                for row in batch:
                    row["group"] = numbers.setdefault(row["group"], len(numbers))
                    row["shard"] = job.number
                    digest.update(_content(row))
                index.add({name: [row[name] for row in batch] for name in index.kinds})
                spans += [(x["mel_start"], x["mel_length"]) for x in batch if "mel_start" in x]
            header["files"][job.path.name] = summary["file"]
            is_whole = not (spans and (self.room or self.duplicates))
            mel_sums += summary["mel_sums"] if is_whole else _mel_sums(job.path, spans)
        if not numbers:
            raise UserError(self._why_empty())
        weights = header["groups"] | self.request["groups"]
        header |= {key: counts[key] for key in COUNTED} | {
            "groups": {name: weights[name] for name in numbers},
            "spans": index.spans,
            "columns": list(index.metadata_names),
            "digest": digest.hexdigest(),
            "mel": self.request["mel"] and _mel_header(self.request, mel_sums, index.mel_frames),
        }

    def all_notes(self) -> list[Note]:
        of_jobs = (note for job in self._needed_jobs() for note in job.notes())
        return [*self.account.notes, *of_jobs, *self.duplicates.values()]

    def _earlier_notes(self) -> list[Note]:
        return []

    def _counts(self) -> Counter[str]:
        counts, needed = Counter(self.account.counts), {job.number for job in self._needed_jobs()}
        for job in self.jobs:
            is_needed = job.number in needed
            counts.update(job.summary()["counts"] if is_needed else {"capped": len(job.entries)})
        return counts

    def _needed_jobs(self) -> Iterator[ShardJob]:
        """Yields the jobs that begin before their group is full. Whether others ran is chance."""
        used: Counter[str] = Counter()
        for job in self.jobs:
            if self.room is None:
                yield job
            elif not used[group := job.entries[0].group] or used[group] < self.room[group]:
                used[group] += job.summary()["samples"]
                yield job

    def kept_rows(
        self, counts: Counter[str] | None = None
    ) -> Iterator[tuple[ShardJob, Iterator[dict[str, Any]]]]:
        """Yields each job that gives the store a recording, with those of its rows that fit."""
        used: Counter[str] = Counter()

        def fits(row: dict[str, Any]) -> bool:
            if self.room is None:
                return True
            room, before = self.room[row["group"]], used[row["group"]]
            used[row["group"]] += row["length"]
            is_first = before == 0 and row["group"] not in self._filled_groups
            is_kept = bool(is_first or before + row["length"] <= room)
            if counts is not None:
                counts["capped"] += not is_kept
            return is_kept

        for job in self._needed_jobs():
            unique = (x for x in job.rows() if (job.number, x["start"]) not in self.duplicates)
            rows = filter(fits, unique)
            if first := next(rows, None):
                yield job, itertools.chain([first], rows)

    def _why_empty(self) -> str:
        cures = []
        if self.request.get("where"):
            cures.append("loosen --where")
        if self.request.get("valid_fraction"):
            cures.append("change --valid-fraction")
        if self.duplicates:
            cures.append("remove the copies of the other side's audio")
        cure = ", or ".join(cures or ["check the sources"]).capitalize()
        return f"No recording is left for {self.store}. {cure}, and add --overwrite."

    def _compare(self, earlier: dict[str, Any], what: str, ignored: Iterable[str] = ()) -> None:
        """Raises, naming each difference, unless the `earlier` request is the same as ours."""
        changes = [
            _CHANGES.get(key, f"{key} was {earlier.get(key)} and is now {self.request.get(key)}")
            for key in self.request | earlier
            if earlier.get(key) != self.request.get(key) and key not in ignored
        ]
        if changes:
            cure = "Choose another --out, or add --overwrite to replace it."
            if what == "a store" and kind_of(self.request) == "audio" and not ignored:
                cure += " --append adds new files to it."
            raise UserError(
                f"{self.store} holds {what} of other sources or settings: {'; '.join(changes)}. "
                + cure
            )

    def _check_files(self, header: dict[str, Any], thorough: bool) -> None:
        for name, expected in header["files"].items():
            if problem := file_problem(self.store, name, expected, thorough):
                raise damaged(self.store, problem)

    def _is_done(self, job: ShardJob, retry_skipped: bool) -> bool:
        if not job.is_done() or (summary := job.summary()).get("provisional"):
            return False
        is_retried = retry_skipped and any(
            note[2] == "skipped" for note in summary.get("notes", ())
        )
        return "notes" in summary and not is_retried

    def _remove_files_but(self, kept: Iterable[str]) -> None:
        with writing(self.store) as store:
            remove_partials(store)
            for name in data_files(store).difference(kept):
                (store / name).unlink()

    def _clean_up(self, header: dict[str, Any]) -> None:
        self._remove_files_but(header["files"])  # a shard that gave no recording is not listed
        with writing(self.store) as store:
            shutil.rmtree(store / UNFINISHED, ignore_errors=True)


def kind_of(request: Mapping[str, Any]) -> str:
    return "tokens" if request["codes"] else "perturbed audio" if "copies" in request else "audio"


def first_free_shard(header: dict[str, Any]) -> int:
    names = (Path(name).stem for name in header["files"] if name.startswith("shard-"))
    return 1 + max(int(name.removeprefix("shard-")) for name in names)


def check_strict(notes: Iterable[Note]) -> None:
    """Raises the error of --strict for the first note that tells of audio or labels left out."""
    for path, reason, _ in filter(Note.is_loss, notes):
        raise UserError(f"{path}: {reason}. Mend or remove it, or drop --strict to go on.")


def _content(row: dict[str, Any]) -> bytes:
    """Returns a row's part in the digest. It has no path, so moving a corpus changes nothing."""
    content = [row["group"], row["length"], row["digest"], row["text"]]
    return json.dumps(content).encode()


def _mel_sums(shard: Path, spans: Iterable[tuple[int, int]]) -> np.ndarray:
    """Returns `mel_sums_of` some of a shard's frames, given as (first, count)."""
    with h5py.File(shard, "r", locking=False) as file:
        sums = np.zeros((2, file["mel"].shape[1]))
        for first, count in spans:
            for start in range(first, first + count, BATCH):
                sums += mel_sums_of(file["mel"][start : min(start + BATCH, first + count)])
    return sums


def _mel_header(request: dict[str, Any], sums: np.ndarray, frames: int) -> dict[str, Any]:
    mean, squares = sums / frames
    shape = LogMel(request["sample_rate"], request["mel"])
    return {
        "bands": request["mel"],
        "window": shape.window,
        "hop": shape.hop,
        "mean": mean.tolist(),
        "std": np.sqrt((squares - mean**2).clip(0)).tolist(),
    }
