"""Exports a codec. The result is put in place only once its own library has loaded and run it."""

import json
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from hvdac.formats import families, own, voxcpm
from hvdac.formats.common import NOTES, Model, Reloaded, read_json
from hvdac.formats.dac import package_file
from hvdac.models.conv.codecs import ConvCodec
from hvdac.models.interfaces import Codec
from hvdac.util.errors import UserError
from hvdac.util.files import checksum, move_files, staging_folder
from hvdac.util.outputs import Outputs, check_apart

OWN = "hvdac"
FORMATS = *families.FAMILIES, OWN
_ANY_MODEL = "Export it as a .safetensors file, which hvdac.load reads"
# For the formats that are one file.
_IS_EXPORT = {"dac": package_file.is_export, "voxcpm": voxcpm.is_export, OWN: own.is_export}
_FRAMES = 50
_AGREEING = 0.9  # of the frames: at a tie, rounding may choose another code
_TOLERANCE = 1e-3


def choose_format(codec: Codec, out: Path) -> str:
    """Returns hvdac's own format for a safetensors file, and else that of the model's family."""
    if out.suffix == ".safetensors":
        return "voxcpm" if out.stem == voxcpm.STEM else OWN
    if name := families.family_of(codec):
        return name
    owners = (families.FAMILIES[name] for name in ("dac", "snac", "diffusers", "voxcpm"))
    reasons = "".join(f"  for {one.OWNER}, {families.misfit(codec, one)}\n" for one in owners)
    raise UserError(f"No other library's format fits this model:\n{reasons}{_ANY_MODEL}.")


def check_destination(out: Path, format_name: str, outputs: Outputs) -> bool:
    """Refuses a place that a format may not be written to. Returns whether anything is there."""
    if format_name not in _IS_EXPORT:
        return _check_folder(out, families.FAMILIES[format_name], outputs)
    if out.is_dir():
        name = "weights.pth" if format_name == "dac" else f"{voxcpm.STEM}.pth"
        example = out / ("model.safetensors" if format_name == OWN else name)
        raise UserError(f"{out} is a folder. Give a file's name, such as {example}.")
    if format_name == "dac" and out.suffix == ".safetensors":
        raise UserError(
            f"{out} would not be a safetensors file. Name it .pth, or use --format transformers."
        )
    if out.name == f"{voxcpm.STEM}.pth" and (first := out.with_suffix(".safetensors")).exists():
        raise UserError(f"VoxCPM would read {first}, and not {out}. Export to that name.")
    outputs.check(out, f"an export of the format {format_name}", _IS_EXPORT[format_name])
    return out.exists()


def _check_folder(folder: Path, family: families.Family, outputs: Outputs) -> bool:
    """A folder is hvdac's if its notes say so, and each file is if they have its checksum.

    The mark alone would not do: another program may since have saved its own weights there.
    """
    check_apart(folder)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and this format is a folder. Choose another name.")
    if not any(folder.glob("[!.]*")):
        return False
    if not (folder / NOTES).exists():
        outputs.refuse(folder, "holds something other than an export from hvdac")
    written = read_json(folder / NOTES).get("checksums", [])
    for name in family.FILES:
        outputs.check(folder / name, "an export", lambda path: checksum(path) in written)
    if (folder / "config.json").exists() and family.locate(folder) != folder:
        outputs.refuse(folder, "holds an export of another format")
    return True


def export(codec: Codec, model: Model, out: Path, format_name: str) -> str:
    """Writes a codec, whose tensors and settings `model` has, and returns what the check found.

    `check_destination` comes first.
    """
    if format_name == OWN:
        with _new_file(out) as temporary:
            own.write(model, temporary)
            own.read(temporary)  # which compares it with the checksum of the model in memory
        return "the same settings and weights"
    family = families.FAMILIES[format_name]
    if problem := families.misfit(codec, family):
        other = families.family_of(codec)
        cure = f"Use --format {other}" if other else _ANY_MODEL
        raise UserError(f"The model does not fit {family.OWNER}: {problem}. {cure}.")
    assert isinstance(codec, ConvCodec)
    arguments = family.to_arguments(codec.architecture)
    tensors = {name: tensor.contiguous() for name, tensor in codec.state_dict().items()}
    new = _new_folder(out) if family.FILES else _new_file(out)
    with new as temporary, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # the owners' packages use deprecated parts of torch
        family.write(arguments, tensors, model.loudness, temporary)
        return _compare(codec, family.reload(temporary, arguments))


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the file's own name, by whose suffix a loader may go."""
    with staging_folder(path) as folder:
        yield folder / path.name
        move_files(folder, path.parent)


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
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
        move_files(temporary, folder, first=NOTES)


@torch.no_grad()
def _compare(codec: ConvCodec, library: Reloaded) -> str:
    """Compares the library's codes and audio with hvdac's, on a chirp with noise."""
    frames = math.ceil(_FRAMES / codec.frame_multiple) * codec.frame_multiple
    length = frames * codec.hop_length
    time = torch.linspace(0, 1, length - 1)  # one short, so that the library has to pad it
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(1, codec.audio_channels, len(time), generator=random)
    audio = 0.2 * torch.sin(0.1 * length * time**2) + 0.05 * time * noise
    ours, theirs = codec.encode(torch.nn.functional.pad(audio, (0, 1))), library.encode(audio)
    if codec.codebook_sizes:
        agreeing = int((theirs == ours).all(1).sum()) if theirs.shape == ours.shape else 0
        found = f"the same codes in {agreeing} of {frames} frames"
        codes_agree = agreeing >= _AGREEING * frames
    else:
        error = _error(theirs, ours) if theirs.shape == ours.shape else 1
        found, codes_agree = f"latents within {error:.0e}", error < _TOLERANCE

    torch.default_generator.manual_seed(0)
    decoded = library.decode(ours).reshape(codec.audio_channels, -1)
    wanted = _decoded_with_torchs_noise(codec, ours)[0]
    missing = wanted.shape[1] - decoded.shape[1]  # an odd stride may lose a few samples
    error = _error(decoded, wanted[:, : decoded.shape[1]]) if 0 <= missing < codec.hop_length else 1
    found += f", and audio within {error:.0e}"
    if not (codes_agree and error < _TOLERANCE):
        raise UserError(
            f"Nothing was exported: loaded again, the model gave {found}. If its class is your "
            "own, that library cannot compute it. If not, please report this, with `pip list`."
        )
    return found


def _decoded_with_torchs_noise(codec: ConvCodec, codes: Tensor) -> Tensor:
    """Decodes with the noise that the owners' layers draw, one after another, from the seed 0."""
    if not codec.architecture.noise:
        return codec.decode(codes)
    torch.default_generator.manual_seed(0)
    draws = [torch.randn(1, codes.shape[2], size) for size in codec.decoder.noise_per_frame]
    return codec.synthesise(codec.to_latents(codes), {"noise": torch.cat(draws, 2)})


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())
