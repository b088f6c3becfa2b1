"""The life of a store's folder: begun, carried on after a kill, and finished."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hvdac.data.extract import ShardJob, strict_error
from hvdac.data.recipe import Recipe, printable
from hvdac.data.spectra import LogMel
from hvdac.data.store import (
    FORMAT,
    HEADER,
    INDEX,
    UNFINISHED,
    Store,
    damaged,
    file_problem,
    read_header,
    shard_name,
)
from hvdac.data.writer import Column, new_hdf5
from hvdac.errors import UserError
from hvdac.files import checksum, fingerprint, remove_partials, write_json, writing

_TEXT = h5py.string_dtype()
_COLUMNS = {
    "id": _TEXT,
    "path": _TEXT,
    "text": _TEXT,
    "group": np.int32,
    "shard": np.int32,
    "start": np.int64,
    "length": np.int64,
    "loudness": np.float32,
    "offset": np.float64,
    "channel": np.int16,
    "source_rate": np.int32,
    "source_channels": np.int16,
}
_MEL_COLUMNS = {"mel_start": np.int64, "mel_length": np.int64}
_NOTES = ("skipped", "warnings")


class StoreBuild:
    """One process uses it, holding the folder's lock; any process may do its jobs."""

    def __init__(self, store: Path, recipe: Recipe, jobs: Sequence[ShardJob]) -> None:
        self.store, self._recipe, self.jobs = store, recipe, jobs
        self._keys = [job.key() for job in jobs]
        self._request = {
            "sample_rate": recipe.sample_rate,
            "channels": recipe.channels,
            "mel": recipe.mel,
            "valid_fraction": recipe.valid_fraction,
            "limit": recipe.limit,
            "groups": {name: group.weight for name, group in recipe.groups.items()},
            "sources": fingerprint([fingerprint(job.entries) for job in jobs]),
        }
        self._plan = store / UNFINISHED / "request.json"

    def is_finished(self, overwrite: bool) -> bool:
        """Whether the folder holds this very store. Unless `overwrite`, refuses any other."""
        try:
            if (self.store / HEADER).exists():
                header = read_header(self.store)
                self._compare(header.get("request", {}), "a store")
                for name, expected in header["files"].items():
                    if problem := file_problem(self.store, name, expected, overwrite):
                        raise damaged(self.store, problem)
                shutil.rmtree(self.store / UNFINISHED, ignore_errors=True)
                with Store(self.store) as store:  # a skipped file may have been mended unseen
                    return not (overwrite and len(store.column("skipped/path")))
            if self._plan.exists():
                self._compare(json.loads(self._plan.read_bytes()), "an unfinished store")
        except UserError:
            if not overwrite:
                raise
        return False

    def begin(self, retry_skipped: bool = False) -> list[ShardJob]:
        """Makes the folder an unfinished store, and returns the jobs that are still to do."""
        with writing(self.store):
            write_json(self._plan, self._request)
            (self.store / HEADER).unlink(missing_ok=True)
            remove_partials(self.store)
            todo = [job for job in self.jobs if not self._is_done(job, retry_skipped)]
            for job in todo:
                job.receipt.unlink(missing_ok=True)
            done = {job.number for job in self.jobs} - {job.number for job in todo}
            kept = {self.store / shard_name(number) for number in done}
            for stale in set(self.store.glob("shard-*.h5")) - kept:
                stale.unlink()
        return todo

    def finish(self, strict: bool) -> None:
        """Joins the receipts into the index."""
        with new_hdf5(self.store / INDEX) as file:
            header = self._write_index(file, strict)
        index = self.store / INDEX
        header["files"][INDEX] = {"bytes": index.stat().st_size, "checksum": checksum(index)}
        write_json(self.store / HEADER, header)
        shutil.rmtree(self.store / UNFINISHED)

    def _compare(self, earlier: dict[str, Any], what: str) -> None:
        changes = [
            "files were added, removed or changed"
            if key == "sources"
            else f"{key} was {earlier.get(key)} and is now {value}"
            for key, value in self._request.items()
            if earlier.get(key) != value
        ]
        if changes:
            raise UserError(
                f"{self.store} holds {what} of other sources or settings: {'; '.join(changes)}. "
                "Choose another --out, or add --overwrite."
            )

    def _is_done(self, job: ShardJob, retry_skipped: bool) -> bool:
        if not job.receipt.exists():
            return False
        receipt = json.loads(job.receipt.read_bytes())
        if retry_skipped and receipt["skipped"]:
            return False
        whole = not file_problem(self.store, shard_name(job.number), receipt["file"], False)
        return bool(whole and receipt["key"] == self._keys[job.number])

    def _write_index(self, file: h5py.File, strict: bool) -> dict[str, Any]:
        recipe = self._recipe
        kinds = _COLUMNS | (_MEL_COLUMNS if recipe.mel else {})
        kinds |= {f"{note}/{part}": _TEXT for note in _NOTES for part in ("path", "reason")}
        columns = {name: Column(file, name, kind, 1024) for name, kind in kinds.items()}
        groups: dict[str, int] = {}
        files, digest = {}, xxhash.xxh3_128(str(recipe.sample_rate).encode())
        mel_sums, mel_count, not_audio = np.zeros((2, recipe.mel or 0)), 0, 0
        for job in self.jobs:
            receipt = json.loads(job.receipt.read_bytes())
            if strict and receipt["skipped"]:
                raise strict_error(*receipt["skipped"][0])
            files[shard_name(job.number)] = receipt["file"]
            not_audio += receipt["not_audio"]
            mel_sums += receipt["mel_sums"]
            for row in receipt["rows"]:
                mel_count += row.get("mel_length", 0)
                row.update(shard=job.number, group=groups.setdefault(row["group"], len(groups)))
                # Neither paths nor shards: a store made again from a moved corpus is the same.
                content = row["group"], row["length"], row["digest"], row["text"]
                digest.update(json.dumps(content).encode())
            for name, column in columns.items():
                note, _, part = name.partition("/")
                if part:
                    values = [pair[part == "reason"] for pair in receipt[note]]
                else:
                    values = [row[name] for row in receipt["rows"]]
                column.append([printable(v) for v in values] if kinds[name] is _TEXT else values)
        for column in columns.values():
            column.flush()
        if not groups:
            raise UserError(f"No file for {self.store} is usable. Change --valid-fraction.")
        return {
            "format": FORMAT,
            "sample_rate": recipe.sample_rate,
            "channels": recipe.channels,
            "groups": {name: recipe.groups[name].weight for name in groups},
            "mel": _mel_header(recipe, mel_sums, mel_count),
            "not_audio": not_audio,
            "digest": digest.hexdigest(),
            "request": self._request,
            "files": files,
        }


def check_sources(builds: Sequence[StoreBuild]) -> None:
    """Refuses a source that gave no recording to any of the stores, before any is finished."""
    jobs = [job for build in builds for job in build.jobs]
    if any((build.store / HEADER).exists() for build in builds):  # so this check has passed
        return
    usable, reasons = set(), {}
    for job in jobs:
        receipt = json.loads(job.receipt.read_bytes())
        usable |= {row["source"] for row in receipt["rows"]}
        skipped = dict(receipt["skipped"])
        for entry in job.entries:
            if entry.path in skipped or entry.source not in reasons:
                reasons[entry.source] = entry.path, skipped.get(entry.path, "it is not audio")
    for source, (path, reason) in reasons.items():
        if source not in usable:
            raise UserError(
                f"{source} has no usable audio ({path}: {reason}). Mend it or leave it out, and "
                "run the command again with --overwrite."
            )


def _mel_header(recipe: Recipe, sums: np.ndarray, count: int) -> dict[str, Any] | None:
    if not recipe.mel:
        return None
    mean, squares = sums / count
    shape = LogMel(recipe.sample_rate, recipe.mel)
    return {
        "bands": recipe.mel,
        "window": shape.window,
        "hop": shape.hop,
        "mean": mean.tolist(),
        "std": np.sqrt((squares - mean**2).clip(0)).tolist(),
    }
