"""Exports a codec. The result is put in place only once its own library has loaded and run it."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hvdac.formats.common.files import NOTES, read_json
from hvdac.formats.credit import CARD
from hvdac.formats.load import load_weights
from hvdac.formats.original import encoder_of, for_folder
from hvdac.formats.table import FORMATS, WRITTEN
from hvdac.formats.weights import Format, Origin, Reloaded, Weights
from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.interfaces import Codec
from hvdac.models.spectral.codec import SpectralCodec
from hvdac.util.errors import UserError
from hvdac.util.files import checksum, move_files, staging_folder
from hvdac.util.outputs import Outputs, check_apart

_ANY_MODEL = "Export it as a .safetensors file, which hvdac.load reads, or with --format onnx"
_FRAMES = 50
_AGREEING = 0.9  # of the frames: at a tie, rounding may choose another code
_TOLERANCE = 1e-3
_GRIFFIN_LIM_TOLERANCE = 5e-2  # its iterations grow a rounding error to as much as 1%


def export(
    weights: Weights,
    out: Path,
    name: str | None,
    outputs: Outputs,
    card: Callable[[Format, Path], str] | None = None,
) -> tuple[str, str]:
    """Writes a codec in the named format, or in the one that suits it and `out`.

    A folder also gets a `card`, unless it has a README of somebody's own.
    Returns that format's name, and what was found when the result was loaded again.
    """
    codec = weights.build()
    name = name or _default_format(codec, out)
    sharing = (key for key, row in FORMATS.items() if row.shares == name)
    key = next((key for key in sharing if not FORMATS[key].load().misfit(codec)), name)
    check_destination(out, key, outputs, weights.origin)
    kind = FORMATS[key].load()
    if problem := kind.misfit(codec):
        other = next((key for key, misfit in _misfits(codec).items() if not misfit), None)
        cure = f"Use --format {other}" if other else _ANY_MODEL
        raise UserError(f"The model does not fit {kind.owner}: {problem}. {cure}.")
    tensors = {key: tensor.contiguous().clone() for key, tensor in weights.generator.items()}
    weights = Weights(weights.model, tensors).with_notes(weights.notes())
    new = _new_folder(out, kind.files) if kind.files else _new_file(out)
    with new as temporary, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # the owners' packages use deprecated parts of torch
        assert kind.write
        kind.write(weights if kind.files else for_folder(weights, out.parent), temporary)
        if card and kind.files and (not (out / CARD).exists() or _is_noted(out / CARD)):
            (temporary / CARD).write_text(card(kind, temporary), encoding="utf-8")
        if kind.reload:
            return name, _compare(codec, kind.reload(temporary, weights))
        assert kind.read
        if kind.read(temporary, None).digest() != weights.digest():
            raise UserError("Nothing was exported: read again, the weights were others.")
    return name, "the same settings and weights"


def check_destination(out: Path, name: str, outputs: Outputs, origin: Origin | None) -> None:
    """Refuses an export that would destroy anything, such as the `origin` of its own run."""
    kind = FORMATS[name].load()
    if kind.files:
        _check_folder(out, kind, outputs)
    else:
        kind.check_name(out)
        outputs.check(out, f"an export of the format {name}", partial(_is_export, kind))
    if origin and out.exists():
        try:
            present = load_weights(out)
        except UserError:  # a damaged export is nobody's start
            return
        if present.digest() == origin.digest:
            outputs.refuse(out, "holds the weights that the run started from, its --init")


def _default_format(codec: Codec, out: Path) -> str:
    """Returns the format that the name `out` calls for, and else that of the codec's family."""
    for name in reversed(WRITTEN):  # hvdac's own comes last, since it takes a whole suffix
        if FORMATS[name].load().is_default_for(out):
            return name
    reasons = ""
    for name, misfit in _misfits(codec).items():
        if not misfit:
            return name
        reasons += f"  for {FORMATS[name].load().owner}, {misfit}\n"
    raise UserError(f"No other library's format fits this model:\n{reasons}{_ANY_MODEL}.")


def _misfits(codec: Codec) -> dict[str, str | None]:
    """Returns why each family's usual format cannot hold the codec, or None if it can."""
    kinds = {name: FORMATS[name].load() for name in WRITTEN}
    usual = {name: kind.misfit(codec) for name, kind in kinds.items() if kind.is_default_for_family}
    sharing = (row for row in FORMATS.values() if row.shares and not row.load().misfit(codec))
    return usual | {row.shares: None for row in sharing}


def _is_export(kind: Format, path: Path) -> bool:
    try:
        return kind.is_export(path)
    except UserError:  # it is damaged, or of another kind
        return False


def _check_folder(folder: Path, kind: Format, outputs: Outputs) -> None:
    """Refuses a folder without hvdac's notes, or with a file whose checksum they lack.

    The notes alone would not do: another program may since have saved its own weights there.
    """
    check_apart(folder)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and this format is a folder. Choose another name.")
    if not any(folder.glob("[!.]*")):
        return
    if not (folder / NOTES).exists():
        outputs.refuse(folder, "holds something other than an export from hvdac")
    for name in kind.files:
        outputs.check(folder / name, "an export", _is_noted)
    if (folder / "config.json").exists() and kind.locate(folder) != folder:
        outputs.refuse(folder, "holds an export of another format")


def _is_noted(path: Path) -> bool:
    """Tells whether a file in an export's folder is as hvdac wrote it."""
    return path.is_file() and checksum(path) in read_json(path.parent / NOTES).get("checksums", [])


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the file's own name, by whose suffix a loader may go."""
    with staging_folder(path) as folder:
        yield folder / path.name
        move_files(folder, path.parent)


@contextmanager
def _new_folder(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields a temporary folder, whose files are then noted as hvdac's and moved into `folder`."""
    place = folder.resolve()
    if place.exists() and (place.is_mount() or not os.access(place.parent, os.W_OK)):
        place /= "export"  # since nothing can be moved in from beside it
    with staging_folder(place) as temporary:
        yield temporary
        new = [file for file in temporary.iterdir() if file.name != NOTES]
        # The notes go first, and still cover the old files, in case the moving is cut short.
        old = filter(Path.is_file, (folder / file.name for file in new))
        checksums = sorted(set(map(checksum, (*new, *old))))
        notes = read_json(temporary / NOTES) | {"checksums": checksums}
        (temporary / NOTES).write_text(json.dumps(notes))
        for stale in (folder / name for name in names if not (temporary / name).exists()):
            if _is_noted(stale):  # it is another model's
                stale.unlink()
        move_files(temporary, folder, first=NOTES)


@torch.no_grad()
def _compare(codec: Codec, library: Reloaded) -> str:
    """Compares the library's codes and audio with hvdac's, on a chirp with noise."""
    frames = math.ceil(_FRAMES / codec.frame_multiple) * codec.frame_multiple
    length = frames * codec.hop_length
    time = torch.linspace(0, 1, length - 1)  # one short, so that the library has to pad it
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(1, codec.audio_channels, len(time), generator=random)
    audio = 0.2 * torch.sin(0.1 * length * time**2) + 0.05 * time * noise
    if library.encode:
        ours = encoder_of(codec).encode(torch.nn.functional.pad(audio, (0, 1)))
        ours = ours[:, : codec.code_width()]
        found, codes_agree = _compare_codes(library.encode(audio), ours)
    else:
        ours, found, codes_agree = _random_codes(codec, frames, random), "", True

    torch.default_generator.manual_seed(0)
    decoded = library.decode(ours).reshape(codec.audio_channels, -1)
    wanted = (_with_torchs_noise(codec, ours) if library.draws_noise else codec.decode(ours))[0]
    missing = wanted.shape[1] - decoded.shape[1]  # an odd stride may lose a few samples
    error = _error(decoded, wanted[:, : decoded.shape[1]]) if 0 <= missing < codec.hop_length else 1
    found += f"audio within {error:.0e}"
    iterates = isinstance(codec, SpectralCodec) and codec.config.griffin_lim
    if not (codes_agree and error < (_GRIFFIN_LIM_TOLERANCE if iterates else _TOLERANCE)):
        raise UserError(
            f"Nothing was exported: loaded again, the model gave {found}. If its class is your "
            "own, that library cannot compute it. If not, please report this, with `pip list`."
        )
    return found


def _compare_codes(theirs: Tensor, ours: Tensor) -> tuple[str, bool]:
    """Returns the start of a sentence on how well they agree, and whether that is well enough."""
    if ours.is_floating_point():
        error = _error(theirs, ours) if theirs.shape == ours.shape else 1
        return f"latents within {error:.0e}, and ", error < _TOLERANCE
    same, frames = (
        int((theirs == ours).all(1).sum()) if theirs.shape == ours.shape else 0,
        ours.shape[2],
    )
    return f"the same codes in {same} of {frames} frames, and ", same >= _AGREEING * frames


def _random_codes(codec: Codec, frames: int, random: torch.Generator) -> Tensor:
    if not codec.codebook_sizes:
        return torch.randn(1, codec.latent_dim, frames, generator=random)
    return torch.randint(
        min(codec.codebook_sizes), (1, codec.code_width(), frames), generator=random
    )


def _with_torchs_noise(codec: Codec, codes: Tensor) -> Tensor:
    """Decodes with the noise that the owners' layers draw, one after another, from the seed 0."""
    if not (isinstance(codec, ConvCodec) and codec.architecture.noise):
        return codec.decode(codes)
    torch.default_generator.manual_seed(0)
    draws = [torch.randn(1, codes.shape[2], size) for size in codec.decoder.noise_per_frame]
    return codec.synthesise(codec.to_latents(codes), {"noise": torch.cat(draws, 2)})


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())
