"""The life of a store's folder: begun, carried on after a kill, and finished."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from hvdac.data.recipe import printable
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
from hvdac.util.errors import UserError
from hvdac.util.files import checksum, remove_partials, write_json, writing

_TEXT = h5py.string_dtype()
COLUMNS = {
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
_FEATURE_COLUMNS: dict[str, dict[str, Any]] = {
    "mel": {"mel_start": np.int64, "mel_length": np.int64},
    "codes": {"codes_start": np.int64, "codes_length": np.int64, "gain": np.float32},
}
_CHANGES = {
    "sources": "files were added, removed or changed",
    "codes": "the model or the levelling differs",
}
_NOTES = ("skipped", "warnings")


@dataclass(frozen=True)
class Job:
    """One shard's work. It counts as done once its receipt is written."""

    store: Path
    number: int

    @property
    def path(self) -> Path:
        return self.store / shard_name(self.number)

    @property
    def receipt(self) -> Path:
        return self.store / UNFINISHED / f"{self.number:05}.json"

    def key(self) -> str:
        """A digest of all that decides the shard's content."""
        raise NotImplementedError

    def write_receipt(self, rows: list[dict[str, Any]], **more: Any) -> None:
        file = {"bytes": self.path.stat().st_size, "checksum": checksum(self.path)}
        empty = {"skipped": [], "warnings": [], "not_audio": 0, "mel_sums": 0}
        write_json(self.receipt, {"key": self.key(), "file": file, "rows": rows} | empty | more)


class StoreBuild:
    """One process uses it, holding the folder's lock; any process may do its jobs.

    `request` has the header's settings, and `sources`, a fingerprint of what the store is made of.
    """

    def __init__(self, store: Path, request: dict[str, Any], jobs: Sequence[Any]) -> None:
        self.store, self._request, self.jobs = store, request, jobs
        self._keys = [job.key() for job in jobs]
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

    def begin(self, retry_skipped: bool = False) -> list[Any]:
        """Makes the folder an unfinished store, and returns the jobs that are still to do."""
        with writing(self.store):
            write_json(self._plan, self._request)
            (self.store / HEADER).unlink(missing_ok=True)
            remove_partials(self.store)
            todo = [job for job in self.jobs if not self._is_done(job, retry_skipped)]
            for job in todo:
                job.receipt.unlink(missing_ok=True)
            kept = {job.path for job in self.jobs} - {job.path for job in todo}
            for stale in set(self.store.glob("shard-*.h5")) - kept:
                stale.unlink()
        return todo

    def finish(self, strict: bool = False) -> None:
        """Joins the receipts into the index."""
        with new_hdf5(self.store / INDEX) as file:
            header = self._write_index(file, strict)
        index = self.store / INDEX
        header["files"][INDEX] = {"bytes": index.stat().st_size, "checksum": checksum(index)}
        write_json(self.store / HEADER, header)
        shutil.rmtree(self.store / UNFINISHED)

    def _compare(self, earlier: dict[str, Any], what: str) -> None:
        changes = [
            _CHANGES.get(key, f"{key} was {earlier.get(key)} and is now {value}")
            for key, value in self._request.items()
            if earlier.get(key) != value
        ]
        if changes:
            raise UserError(
                f"{self.store} holds {what} of other sources or settings: {'; '.join(changes)}. "
                "Choose another --out, or add --overwrite."
            )

    def _is_done(self, job: Job, retry_skipped: bool) -> bool:
        if not job.receipt.exists():
            return False
        receipt = json.loads(job.receipt.read_bytes())
        if retry_skipped and receipt["skipped"]:
            return False
        whole = not file_problem(self.store, shard_name(job.number), receipt["file"], False)
        return bool(whole and receipt["key"] == self._keys[job.number])

    def _write_index(self, file: h5py.File, strict: bool) -> dict[str, Any]:
        request, kinds = self._request, dict(COLUMNS)
        for feature, more in _FEATURE_COLUMNS.items():
            kinds |= more if request[feature] else {}
        kinds |= {f"{note}/{part}": _TEXT for note in _NOTES for part in ("path", "reason")}
        columns = {name: Column(file, name, kind, 1024) for name, kind in kinds.items()}
        groups: dict[str, int] = {}
        files, digest = {}, xxhash.xxh3_128(str(request["sample_rate"]).encode())
        mel_sums, mel_count, not_audio = np.zeros((2, request["mel"] or 0)), 0, 0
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
            **{key: request[key] for key in ("sample_rate", "channels", "codes")},
            "groups": {name: request["groups"][name] for name in groups},
            "mel": request["mel"] and _mel_header(request, mel_sums, mel_count),
            "not_audio": not_audio,
            "digest": digest.hexdigest(),
            "request": self._request,
            "files": files,
        }


def strict_error(path: str, reason: str) -> UserError:
    return UserError(f"{path}: {reason}. Mend or remove it, or drop --strict to skip it.")


def _mel_header(request: dict[str, Any], sums: np.ndarray, count: int) -> dict[str, Any]:
    mean, squares = sums / count
    shape = LogMel(request["sample_rate"], request["mel"])
    return {
        "bands": request["mel"],
        "window": shape.window,
        "hop": shape.hop,
        "mean": mean.tolist(),
        "std": np.sqrt((squares - mean**2).clip(0)).tolist(),
    }
