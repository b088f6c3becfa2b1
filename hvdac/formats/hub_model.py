"""Reads and writes the folders of transformers' codecs other than DAC, such as Mimi's."""

import json
from pathlib import Path

import torch

from hvdac.formats.common.files import NOTES, read_json
from hvdac.formats.common.repository import EXTRACTOR, TRANSFORMERS_FILES
from hvdac.formats.weights import Format, Weights
from hvdac.models import hub_codec
from hvdac.models.hub_codec import HubCodec
from hvdac.util.errors import UserError, first_line
from hvdac.util.hub import import_transformers

_RATE_KEYS = "output_sampling_rate", "sampling_rate", "sample_rate"
_VIBEVOICES_RATE = 24000  # which its config does not state


def locate(path: Path) -> Path | None:
    folder = path.parent if path.name in TRANSFORMERS_FILES else path
    is_one = str(read_json(folder / "config.json").get("model_type")) in hub_codec.KINDS
    return folder if is_one else None


def read(folder: Path, sample_rate: int | None) -> Weights:
    try:
        with torch.random.fork_rng(devices=[]):
            model, loading = import_transformers().AutoModel.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        if missing := loading["missing_keys"]:
            raise ValueError(f"{min(missing)} is missing")
    except Exception as error:  # transformers, safetensors and torch share no type of error
        cause = first_line(error)
        raise UserError(f"{folder} is not a whole model ({cause}). Fetch it again.") from error
    config, extractor = model.config, read_json(folder / EXTRACTOR)
    has_scales = getattr(config, "normalize", False) or getattr(config, "chunk_length_s", None)
    has_scales = has_scales or getattr(config, "norm_type", None) == "time_group_norm"
    channels = getattr(config, "audio_channels", getattr(config, "channels", 1))
    if channels != 1 or (config.model_type == "encodec" and has_scales):
        raise UserError(
            f"{folder} is stereo, or needs a scale beside its codes. Decode the recordings with it "
            "yourself, and score them as decoded:FOLDER."
        )
    rates = [getattr(config, key) for key in _RATE_KEYS if hasattr(config, key)]
    rate = rates[0] if rates else extractor.get("sampling_rate", _VIBEVOICES_RATE)
    section = {"type": hub_codec.TYPE, "sample_rate": rate}
    section |= {"settings": read_json(folder / "config.json"), "extractor": extractor}
    tensors = {f"model.{name}": x for name, x in model.state_dict().items()}
    return Weights(section, tensors).with_notes(read_json(folder / NOTES))


def write(weights: Weights, folder: Path) -> None:
    """Writes the original's folder again. Only the decoder's tensors may be others."""
    codec, settings = weights.build(), weights.model["settings"]
    assert isinstance(codec, HubCodec)
    decoder = hub_codec.decoder_prefixes(settings["model_type"])
    dtype = getattr(torch, str(settings.get("dtype") or settings.get("torch_dtype")), torch.float32)
    for name, tensor in codec.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not name.startswith(decoder):
            narrow = tensor.data.to(dtype)  # as it was published, if that was not in fp32
            tensor.data = narrow if narrow.float().equal(tensor.data) else tensor.data
    codec.model.save_pretrained(folder)
    files = {"config.json": settings, EXTRACTOR: weights.model["extractor"], NOTES: weights.notes()}
    for name, values in files.items():
        if values:
            (folder / name).write_text(json.dumps(values, indent=2) + "\n")


FORMAT = Format(
    locate,
    read,
    hub_files=lambda folder: TRANSFORMERS_FILES if locate(folder) else (),
    write=write,
    files=("model.safetensors", "config.json", EXTRACTOR),
    misfit=lambda codec: None if isinstance(codec, HubCodec) else "it is none of that library's",
    usage='import transformers\n\nmodel = transformers.AutoModel.from_pretrained(".")',
    owner="transformers",
)
