"""Passes files through a trained codec: `encode`, `decode` and `reconstruct`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdac.audio.wav import check_wav
from hvdac.cluster.protocol import on_rank_zero
from hvdac.codec.bitstream import MAGIC
from hvdac.codec.files import decode_file, encode_file
from hvdac.codec.inference import check_codebooks
from hvdac.codec.reconstruction import reconstruct_file
from hvdac.codec.trained import TrainedCodec
from hvdac.corpus.listing import Corpus
from hvdac.corpus.recipe import Group, Recipe
from hvdac.util.console import say
from hvdac.util.errors import UserError, explaining_memory
from hvdac.util.outputs import Names, Outputs, begins_with
from hvdac.workflows.common import Device, workflow
from hvdac.workflows.load import on_device, share_weights


class Conversion(NamedTuple):
    """What one of the three commands does."""

    convert: Callable[[TrainedCodec, Path, Path, int | None], None]
    find: Callable[[Path], list[Path]]  # a folder's inputs, of which there is at least one
    suffix: str
    check: Callable[[Path, Outputs], None]  # refuses a target that must not be replaced


def convert_files(
    conversion: Conversion,
    model: str,
    sources: Sequence[Path],
    out: Path,
    checkpoint: str,
    codebooks: int | None,
    overwrite: bool,
    device: Device,
    trust: str | None,
) -> None:
    """Converts files, and those in folders. Under a launcher they are spread over the ranks."""
    with workflow() as cluster:
        codec = on_device(share_weights(cluster, model, checkpoint, trust), cluster, device)
        if codebooks is not None:
            check_codebooks(codec.module, codebooks)
        targets = on_rank_zero(cluster, lambda: _targets(conversion, sources, out, overwrite))
        for target, source in list(targets.items())[cluster.rank :: cluster.size]:
            with explaining_memory(source):
                conversion.convert(codec, source, target, codebooks)
            say(f"Wrote {target}.")


def _targets(
    conversion: Conversion, sources: Sequence[Path], out: Path, overwrite: bool
) -> Mapping[Path, Path]:
    """Returns the input of each output. A folder's files keep their paths within it."""
    pairs = []
    for source in sources:
        if not source.is_dir():
            pairs.append((out / f"{source.stem}{conversion.suffix}", source))
            continue
        if conversion is RECONSTRUCT and out.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{out} is within {source}, among the inputs. Choose another --out.")
        for file in conversion.find(source):
            is_inside = file.is_relative_to(source.absolute())
            name = file.relative_to(source.absolute()) if is_inside else Path(file.name)
            pairs.append((out / name.with_suffix(conversion.suffix), file))
    outputs, names = Outputs([source for _, source in pairs], overwrite), Names()
    for target, source in pairs:
        if not names.take(str(target)):
            raise UserError(
                f"{source} would share the name {target} with another input's. Give files of the "
                "same name in separate commands, each with its own --out."
            )
        conversion.check(target, outputs)
    return dict(pairs)


def _audio_in(folder: Path) -> list[Path]:
    entries = Corpus(Recipe(16000, {"audio": Group(["."])}), folder).entries()  # at any rate
    for entry in entries:
        if entry.problem:
            say(f"Warning: {entry.path} is skipped: {entry.problem}.")
    audio = (one for one in entries if one.claimed and not (one.is_archive or one.problem))
    if files := [*dict.fromkeys(Path(entry.path) for entry in audio)]:
        return files
    raise UserError(f"{folder} has no file with the extension of audio. Name each file.")


def _bitstreams_in(folder: Path) -> list[Path]:
    if files := sorted(folder.absolute().rglob("[!.]*.[hH][vV][cC]")):
        return files
    raise UserError(
        f"{folder} has no .hvc file. Give what `hvdac encode` wrote, or one token store by itself."
    )


def _check_bitstream(path: Path, outputs: Outputs) -> None:
    outputs.check(path, "encoded audio", begins_with(MAGIC))


ENCODE = Conversion(encode_file, _audio_in, ".hvc", _check_bitstream)
DECODE = Conversion(decode_file, _bitstreams_in, ".wav", check_wav)
RECONSTRUCT = Conversion(reconstruct_file, _audio_in, ".wav", check_wav)
