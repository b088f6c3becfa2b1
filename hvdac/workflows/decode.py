"""Writes WAV files with a trained codec: from a token store, or from audio files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hvdac.data.corpus import list_corpus
from hvdac.data.recipe import Group, Recipe
from hvdac.data.store import Store
from hvdac.data.wav import check_wav, write_wav
from hvdac.tasks.codec.inference import check_codebooks
from hvdac.tasks.codec.reconstruction import reconstruct_file
from hvdac.tasks.codec.systems import file_names
from hvdac.tasks.codec.trained import Tokens
from hvdac.util.console import Progress, say
from hvdac.util.errors import UserError
from hvdac.workflows.common import Device, workflow
from hvdac.workflows.load import on_device, share_weights


def decode(
    model: str,
    codes: Path,
    out: Path,
    checkpoint: str,
    codebooks: int | None,
    device: Device,
    trust: str | None,
) -> None:
    """Writes each recording of a token store as OUT/ID.wav, at its original length and level."""
    with workflow() as cluster, Store(codes) as store:
        if not store.header["codes"]:
            raise UserError(f"{codes} holds no codes. Make them with `hvdac features tokenize`.")
        weights = share_weights(cluster, model, checkpoint, trust)
        if weights.encoder_digest() != store.header["codes"]["encoder"]:
            raise UserError(
                f"{codes} was made by another encoder than that of {model}, so its codes would "
                "decode to noise. Give the model and the --checkpoint that made it, or a model "
                "that was tuned from that one with its encoder and quantizer frozen."
            )
        codec = on_device(weights, cluster, device)
        gains, names = store.column("gain"), file_names(store.column("id").tolist())
        own = range(cluster.rank, len(store), cluster.size)
        for number in own:  # before any work
            if (out / names[number]).resolve() == Path(store.recording(number).path).resolve():
                raise UserError(
                    f"{out / names[number]} is the original recording. Choose another --out."
                )
            check_wav(out / names[number])
        with Progress("recordings", len(own), shown=cluster.rank == 0) as bar:
            for done, number in enumerate(own, 1):
                shape = codec.channels, int(store.lengths[number])
                tokens = Tokens(store.codes(number), store.sample_rate, shape, float(gains[number]))
                audio = codec.decode(tokens, codebooks=codebooks).T
                write_wav(out / names[number], [audio], codec.output_rate, audio.shape)
                bar.update(done)
        cluster.allgather(None)
        if cluster.rank == 0:
            say(f"Wrote {len(store):,} WAV files to {out}.")


def reconstruct(
    model: str,
    sources: Sequence[Path],
    out: Path,
    checkpoint: str,
    codebooks: int | None,
    device: Device,
    trust: str | None,
) -> None:
    """Passes audio files, and the audio in folders, through a codec."""
    with workflow() as cluster:
        codec = on_device(share_weights(cluster, model, checkpoint, trust), cluster, device)
        if codebooks is not None:
            check_codebooks(codec.module, codebooks)
        jobs = list(_targets(sources, out, codec.sample_rate, cluster.rank == 0).items())
        cluster.allgather(None)  # every rank lists the folders before any writes
        for target, source in jobs[cluster.rank :: cluster.size]:
            reconstruct_file(codec, source, target, codebooks)
            say(f"Wrote {target}.")


def _targets(sources: Sequence[Path], out: Path, rate: int, warns: bool) -> Mapping[Path, Path]:
    """Returns the input of each output. A folder's files keep their paths within it."""
    pairs = []
    for source in sources:
        if not source.is_dir():
            pairs.append((out / f"{source.stem}.wav", source))
            continue
        if out.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{out} is within {source}, among the inputs. Choose another --out.")
        entries = list_corpus(Recipe(rate, {"audio": Group(["."])}), source)
        for entry in entries:
            if entry.problem and warns:
                say(f"Warning: {entry.path} is skipped: {entry.problem}.")
        audio = (one for one in entries if one.claimed and not (one.is_archive or one.problem))
        files = dict.fromkeys(Path(entry.path) for entry in audio)
        if not files:
            raise UserError(f"{source} has no file with the extension of audio. Name each file.")
        for file in files:
            is_inside = file.is_relative_to(source.absolute())
            name = file.relative_to(source.absolute()) if is_inside else Path(file.name)
            pairs.append((out / name.with_suffix(".wav"), file))
    targets: dict[Path, Path] = {}
    inputs = {source.resolve() for _, source in pairs}
    for target, source in pairs:
        if target in targets or target.resolve() in inputs:
            raise UserError(
                f"{target} would be written twice or over an input. Choose another --out, or give "
                "files of the same name in separate commands."
            )
        check_wav(target)
        targets[target] = source
    return targets
