"""Chooses a codec's weights among a repository's files, by its JSON and its listing alone.

A repository may hold far larger models beside the codec, or be no codec at all.
"""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from hvdac.formats.common import NOTES, read_json
from hvdac.formats.dac import transformers_folder
from hvdac.models import hub_codec
from hvdac.util import hub
from hvdac.util.errors import UserError

SUFFIXES = ".pth", ".pt", ".ckpt", ".safetensors", ".bin"
_JSON = "config.json", "model_config.json", "model.safetensors.index.json", NOTES
# The names under which the libraries look for their weights, in their order.
_USUAL = "model.safetensors", "model-*.safetensors", "pytorch_model.bin"
_DIFFUSERS = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"
_OF_LANGUAGE_MODELS = "*tokenizer*", "params.json", "adapter_config.json"


def fetch(name: str, file: str = "") -> Path:
    """Downloads a codec, or one `file` of its repository, and returns the path to read."""
    listing = hub.list_files(name)
    if file and file not in listing:
        raise UserError(f"{name} has no file {file}. Check the name on the hub.")
    if not file:
        described = [*_JSON, *(f"vae/{one}" for one in _JSON)]
        wanted = _weights(hub.fetch(name, described), listing, name, f"{name}:")
        file = _entry(wanted)
    if file:
        path, wanted = Path(file), [file]
        described = [str(path.with_name(one)) for one in (*_JSON, f"{path.stem}_config.json")]
    return hub.fetch(name, [*described, *wanted]) / file


def lone_file(folder: Path) -> Path | None:
    """Returns a folder's file of weights, if no library would find it by the folder's name."""
    listing = [path.name for path in folder.iterdir()]
    entry = _entry(_weights(folder, listing, str(folder), f"{folder}/"))
    return folder / entry if entry else None


def _entry(weights: Sequence[str]) -> str:
    """Returns the file to read, or "" where its folder is read."""
    usual = *_USUAL, *_DIFFUSERS, *(f"vae/{one}" for one in _DIFFUSERS)
    is_usual = any(fnmatch(weights[0], one) for one in usual)
    return "" if is_usual else weights[0]


def _weights(folder: Path, listing: Sequence[str], name: str, prefix: str) -> list[str]:
    """Returns the files of the codec's weights. `prefix` and a file's name would name that file."""

    def first(*patterns: str) -> list[str]:
        found = ([file for file in listing if fnmatch(file, one)] for one in patterns)
        return next(filter(None, found), [])

    for part in ("", "vae/"):
        if read_json(folder / f"{part}config.json").get("_class_name") == "AutoencoderOobleck":
            return first(*(part + one for one in _DIFFUSERS)) or _refuse(name)
    if found := first("audiovae.safetensors", "audiovae.pth"):
        return found
    config = read_json(folder / "config.json")
    # transformers names a model's kind by the first key, and diffusers by the second.
    kind = config.get("model_type") or config.get("_class_name")
    if kind in (*transformers_folder.MODEL_TYPES, *hub_codec.MODEL_TYPES) or "vq_strides" in config:
        if found := first(*_USUAL):
            return found
    elif kind or "vocab_size" in config or first(*_OF_LANGUAGE_MODELS, "model_index.json"):
        raise UserError(
            f"{name} holds a model that hvdac lacks (its type is {kind or 'not stated'}). Give a "
            "DAC, SNAC, Oobleck, Mimi or EnCodec, or score its output as decoded:FOLDER."
        )
    elif "model_config.json" in listing and (found := first("model.safetensors", "model.ckpt")):
        return found
    files = sorted(file for file in listing if file.endswith(SUFFIXES))
    if len(files) > 1:
        choices = ", ".join(prefix + file for file in files[:8])
        raise UserError(f"{name} has several files of weights. Give one of them: {choices}.")
    return files or _refuse(name)


def _refuse(name: str) -> list[str]:
    raise UserError(f"{name} has no file of weights. Check the name, or fetch its weights too.")
