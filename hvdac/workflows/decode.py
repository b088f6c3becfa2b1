"""Writes the recordings of a token store as WAV files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvdac.audio.signals import first_samples
from hvdac.audio.wav import check_wav, write_wav
from hvdac.cluster.protocol import on_rank_zero
from hvdac.codec.inference import audio_in_chunks, check_codebooks
from hvdac.codec.trained import TrainedCodec, full_precision
from hvdac.store.folder import HEADER, UNFINISHED
from hvdac.store.names import file_names
from hvdac.store.store import Store
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError, explaining_memory
from hvdac.util.outputs import Outputs
from hvdac.workflows.common import Device, workflow
from hvdac.workflows.load import on_device, share_weights

_READ = 4096  # frames of codes that are read at once


def is_store(path: Path) -> bool:
    """Tells whether a folder is a store, finished or not."""
    return any((path / name).exists() for name in (HEADER, UNFINISHED))


def decode(
    model: str,
    codes: Path,
    out: Path,
    checkpoint: str,
    codebooks: int | None,
    overwrite: bool,
    device: Device,
    trust: str | None,
) -> None:
    """Writes each recording of a token store as OUT/ID.wav, at its original length and level."""
    with workflow() as cluster, Store(codes) as store:
        if not store.header["codes"]:
            raise UserError(
                f"{codes} is no token store. Make one with `hvdac features tokenize` and --out."
            )
        weights = share_weights(cluster, model, checkpoint, trust)
        if not weights.has_encoder(store.header["codes"]["encoder"]):
            raise UserError(
                f"{codes} was made by another encoder than that of {model}, so its codes would "
                "decode to noise. Give the model and the --checkpoint that made it, or a model "
                "that was tuned from that one with its encoder and quantizer frozen."
            )
        codec = on_device(weights, cluster, device)
        if codebooks is not None:
            check_codebooks(codec.module, codebooks)
            if codebooks > (most := store.header["codes"]["codebooks"]):
                raise UserError(f"{codes} has only {most} codebooks. Give --codebooks 1 to {most}.")
        names = on_rank_zero(cluster, lambda: _name_recordings(store, out, overwrite))
        own = range(cluster.rank, len(store), cluster.size)
        with Progress("recordings", len(own), shown=cluster.rank == 0) as bar:
            for done, number in enumerate(own, 1):
                with explaining_memory(out / names[number]), full_precision(codec.module):
                    _write_decoded(codec, store, number, codebooks, out / names[number])
                bar.update(done)
        cluster.allgather(None)
        if cluster.rank == 0:
            say(f"Wrote {len(store):,} WAV files to {out}.")


def _name_recordings(store: Store, out: Path, overwrite: bool) -> list[str]:
    """Returns each recording's name within `out`, once all of them are known to be free."""
    ids, paths = store.column("id").tolist(), store.column("path").tolist()
    (names, renamed), outputs = file_names(ids, paths), Outputs(paths, overwrite)
    for name in names:
        check_wav(out / name, outputs)
    for number in renamed:
        say(f"Recording {number}, {ids[number][:200]!r}, is renamed to {out / names[number]}.")
    return names


def _write_decoded(
    codec: TrainedCodec, store: Store, number: int, codebooks: int | None, path: Path
) -> None:
    row = slice(number, number + 1)
    frames, gain = (store.column(name, row)[0] for name in ("codes_length", "gain"))
    length = int(store.lengths[number]) * codec.output_rate // codec.sample_rate

    def blocks() -> Iterator[np.ndarray]:
        codes = (store.codes(number, at, at + _READ) for at in range(0, frames, _READ))
        for chunk in audio_in_chunks(codec.module, (one[:, :codebooks] for one in codes)):
            yield np.atleast_2d(chunk).T / np.float32(gain)

    write_wav(path, first_samples(blocks(), length), codec.output_rate, (length, codec.channels))
