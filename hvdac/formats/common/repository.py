"""Chooses a codec's weights among a repository's files, by its JSON and its listing alone.

A repository may hold far larger models beside the codec, or be no codec at all.
"""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from hvdac.formats.common.files import NOTES, read_json
from hvdac.formats.credit import CARD
from hvdac.formats.table import CHOICES, FORMATS
from hvdac.util import hub
from hvdac.util.errors import UserError

SUFFIXES = ".pth", ".pt", ".ckpt", ".safetensors", ".bin"
# The names under which transformers looks for its weights, in its order.
TRANSFORMERS_FILES = "model.safetensors", "model-*.safetensors", "pytorch_model.bin"
EXTRACTOR = "preprocessor_config.json"
_JSON = "config.json", "model_config.json", "model.safetensors.index.json", EXTRACTOR, NOTES
_OF_LANGUAGE_MODELS = "*tokenizer*", "params.json", "adapter_config.json", "model_index.json"


def fetch(name: str, file: str = "") -> Path:
    """Downloads a codec, or one `file` of its repository, and returns the path to read."""
    listing = hub.list_files(name)
    if file and file not in listing:
        raise UserError(f"{name} has no file {file}. Check the name on the hub.")
    if not file:
        described = [*_JSON, *(f"vae/{one}" for one in _JSON)]
        wanted, file = _weights(hub.fetch(name, described), listing, name, f"{name}:")
    if file:
        path, wanted = Path(file), [file]
        described = [str(path.with_name(one)) for one in (*_JSON, f"{path.stem}_config.json")]
    return hub.fetch(name, [*described, CARD, *wanted]) / file


def lone_file(folder: Path) -> Path | None:
    """Returns a folder's file of weights, if no library would find it by the folder's name."""
    listing = [path.name for path in folder.iterdir()]
    entry = _weights(folder, listing, str(folder), f"{folder}/")[1]
    return folder / entry if entry else None


def _weights(folder: Path, listing: Sequence[str], name: str, prefix: str) -> tuple[list[str], str]:
    """Returns the files of the codec's weights, and the one to read, or "" to read the folder.

    `prefix` and a file's name would name that file.
    """
    patterns = [one for row in FORMATS.values() for one in row.load().hub_files(folder)]
    for pattern in patterns:
        if found := fnmatch.filter(listing, pattern):
            return found, ""
    config = read_json(folder / "config.json")
    # transformers names a model's kind by the first key, and diffusers by the second.
    kind = config.get("model_type") or config.get("_class_name")
    is_known = TRANSFORMERS_FILES[0] in patterns  # though its weights have another name
    if not is_known and (kind or "vocab_size" in config or _has_any(listing, _OF_LANGUAGE_MODELS)):
        raise UserError(
            f"{name} holds a model that hvdac lacks (its type is {kind or 'not stated'}). Score "
            f"its output as decoded:FOLDER. {CHOICES}"
        )
    files = sorted(file for file in listing if file.endswith(SUFFIXES))
    if len(files) > 1:
        choices = ", ".join(prefix + file for file in files[:8])
        raise UserError(f"{name} has several files of weights. Give one of them: {choices}.")
    if not files:
        raise UserError(f"{name} has no file of weights. Check the name, or fetch its weights too.")
    return files, "" if _has_any(files, TRANSFORMERS_FILES) else files[0]


def _has_any(listing: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch.filter(listing, pattern) for pattern in patterns)
