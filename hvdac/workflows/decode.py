"""Writes WAV files with a trained codec: from a token store, or from audio files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from hvdac.audio.signals import first_samples
from hvdac.audio.wav import check_wav, write_wav
from hvdac.cluster.protocol import on_rank_zero
from hvdac.codec.inference import audio_in_chunks, check_codebooks
from hvdac.codec.reconstruction import reconstruct_file
from hvdac.codec.trained import TrainedCodec, full_precision
from hvdac.corpus.listing import Corpus
from hvdac.corpus.recipe import Group, Recipe
from hvdac.store.names import file_names
from hvdac.store.store import Store
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError, explaining_memory
from hvdac.util.outputs import Names, Outputs
from hvdac.workflows.common import Device, workflow
from hvdac.workflows.load import on_device, share_weights

_READ = 4096  # frames of codes that are read at once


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


def reconstruct(
    model: str,
    sources: Sequence[Path],
    out: Path,
    checkpoint: str,
    codebooks: int | None,
    overwrite: bool,
    device: Device,
    trust: str | None,
) -> None:
    """Passes audio files, and the audio in folders, through a codec."""
    with workflow() as cluster:
        codec = on_device(share_weights(cluster, model, checkpoint, trust), cluster, device)
        if codebooks is not None:
            check_codebooks(codec.module, codebooks)
        targets = on_rank_zero(
            cluster, lambda: _targets(sources, out, codec.sample_rate, overwrite)
        )
        for target, source in list(targets.items())[cluster.rank :: cluster.size]:
            with explaining_memory(source):
                reconstruct_file(codec, source, target, codebooks)
            say(f"Wrote {target}.")


def _targets(sources: Sequence[Path], out: Path, rate: int, overwrite: bool) -> Mapping[Path, Path]:
    """Returns the input of each output. A folder's files keep their paths within it."""
    pairs = []
    for source in sources:
        if not source.is_dir():
            pairs.append((out / f"{source.stem}.wav", source))
            continue
        if out.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{out} is within {source}, among the inputs. Choose another --out.")
        entries = Corpus(Recipe(rate, {"audio": Group(["."])}), source).entries()
        for entry in entries:
            if entry.problem:
                say(f"Warning: {entry.path} is skipped: {entry.problem}.")
        audio = (one for one in entries if one.claimed and not (one.is_archive or one.problem))
        files = dict.fromkeys(Path(entry.path) for entry in audio)
        if not files:
            raise UserError(f"{source} has no file with the extension of audio. Name each file.")
        for file in files:
            is_inside = file.is_relative_to(source.absolute())
            name = file.relative_to(source.absolute()) if is_inside else Path(file.name)
            pairs.append((out / name.with_suffix(".wav"), file))
    outputs, names = Outputs([source for _, source in pairs], overwrite), Names()
    for target, source in pairs:
        if not names.take(str(target)):
            raise UserError(
                f"{source} would share the name {target} with another input's. Give files of the "
                "same name in separate commands, each with its own --out."
            )
        check_wav(target, outputs)
    return dict(pairs)
