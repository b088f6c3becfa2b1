"""Writes a codec aside, has its own library load and run it, and only then puts it in place."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from dac import DAC
from torch import Tensor

from hvdac.tasks.codec.generator import encode, quantize
from hvdac.tasks.codec.weights import dac_file, transformers_folder
from hvdac.tasks.codec.weights.sources import Weights
from hvdac.torchkit.kernels.layers import Layers
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, writing

_FRAMES = 50
_AGREEING = 0.9  # of the frames: at a tie, rounding may choose another code


def export_dac(weights: Weights, path: Path) -> str:
    """Returns what the check found."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file's name, such as {path / 'weights.pth'}.")
    if path.suffix == ".safetensors":
        raise UserError(
            f"{path} would not be a safetensors file. Name it .pth, or use --format transformers."
        )
    with atomic(path) as aside:
        dac_file.write(weights.model, weights.generator, aside)
        loaded = DAC.load(aside, strict=True).eval()
        return _compare(
            weights,
            lambda audio: loaded.encode(loaded.preprocess(audio[None, None], None))[1],
            lambda codes: loaded.decode(loaded.quantizer.from_codes(codes)[0]),
        )


def export_transformers(weights: Weights, folder: Path) -> str:
    transformers = transformers_folder.import_transformers()
    if folder.exists() and not _may_replace(folder):
        raise UserError(f"{folder} holds something other than a DacModel. Choose a new folder.")
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as aside:
            transformers_folder.write(weights.model, weights.generator, Path(aside))
            loaded = transformers.DacModel.from_pretrained(aside).eval()
            extractor = transformers.AutoFeatureExtractor.from_pretrained(aside)

            def to_codes(audio: Tensor) -> Tensor:
                rate = weights.model.sample_rate
                inputs = extractor(audio.numpy(), sampling_rate=rate, return_tensors="pt")
                return torch.as_tensor(loaded.encode(inputs["input_values"]).audio_codes)

            found = _compare(
                weights, to_codes, lambda codes: loaded.decode(audio_codes=codes).audio_values
            )
            for file in sorted(Path(aside).iterdir()):
                with atomic(folder / file.name) as target:
                    file.replace(target)
    return found


def _may_replace(folder: Path) -> bool:
    config = folder / "config.json"
    if config.is_file():
        return b'"model_type": "dac"' in config.read_bytes()
    return folder.is_dir() and not any(folder.iterdir())


@torch.no_grad()
def _compare(
    weights: Weights, to_codes: Callable[[Tensor], Tensor], to_audio: Callable[[Tensor], Tensor]
) -> str:
    """The library's codes and audio, against those of the layers that hvdac trains with."""
    model, layers = weights.build(), Layers().frozen()
    length = _FRAMES * int(model.hop_length)
    time = torch.linspace(0, 1, length - 1)  # one short, so that the library has to pad it
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    audio = 0.2 * torch.sin(0.1 * length * time**2) + 0.05 * time * noise
    ours = quantize(model, encode(layers, model, audio[None], length))
    codes = to_codes(audio)
    agreeing = int((codes == ours.codes).all(1).sum()) if codes.shape == ours.codes.shape else 0
    wanted = layers(model.decoder, ours.latent[:, None]).flatten()
    decoded = to_audio(ours.codes).flatten()
    error = float((decoded - wanted).norm() / wanted.norm()) if len(decoded) == len(wanted) else 1
    found = f"the same codes in {agreeing} of {_FRAMES} frames, and audio within {error:.0e}"
    if agreeing < _AGREEING * _FRAMES or not error < 1e-3:
        raise UserError(
            f"Nothing was exported: loaded again, the model gave {found}. Please report this, with "
            "the output of `pip list`."
        )
    return found
