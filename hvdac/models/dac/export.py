"""Exports a DAC. The result is put in place only once its own library has loaded and run it."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hvdac.models.dac import package_file, transformers_folder
from hvdac.models.dac.model import DAC, DacConfig
from hvdac.util.errors import UserError
from hvdac.util.files import atomic, writing
from hvdac.util.hub import import_transformers

_FRAMES = 50
_AGREEING = 0.9  # of the frames: at a tie, rounding may choose another code


def export_dac(codec: DAC, loudness: float, path: Path) -> str:
    """Writes a file for `dac.DAC.load`, and returns what the check of it found."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file's name, such as {path / 'weights.pth'}.")
    if path.suffix == ".safetensors":
        raise UserError(
            f"{path} would not be a safetensors file. Name it .pth, or use --format transformers."
        )
    config, tensors = _contents(codec)
    with atomic(path) as temporary, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # the package uses deprecated parts of torch
        import dac

        package_file.write(config, tensors, loudness, temporary)
        loaded = dac.DAC.load(temporary, strict=True).eval()
        return _compare(
            codec,
            lambda audio: loaded.encode(loaded.preprocess(audio[None, None], None))[1],
            lambda codes: loaded.decode(loaded.quantizer.from_codes(codes)[0]),
        )


def export_transformers(codec: DAC, loudness: float, folder: Path) -> str:
    """Writes a folder for `DacModel.from_pretrained`, and returns what the check of it found."""
    config, tensors = _contents(codec)
    transformers = import_transformers()
    if folder.exists() and not _may_replace(folder):
        raise UserError(f"{folder} holds something other than a DacModel. Choose a new folder.")
    with writing(folder), torch.random.fork_rng(devices=[]):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            ".partial", f".{folder.name}.", folder.parent
        ) as temporary:
            transformers_folder.write(config, tensors, loudness, Path(temporary))
            loaded = transformers.DacModel.from_pretrained(temporary).eval()
            extractor = transformers.AutoFeatureExtractor.from_pretrained(temporary)

            def to_codes(audio: Tensor) -> Tensor:
                rate = codec.sample_rate
                inputs = extractor(audio.numpy(), sampling_rate=rate, return_tensors="pt")
                return torch.as_tensor(loaded.encode(inputs["input_values"]).audio_codes)

            found = _compare(
                codec, to_codes, lambda codes: loaded.decode(audio_codes=codes).audio_values
            )
            for file in sorted(Path(temporary).iterdir()):
                with atomic(folder / file.name) as target:
                    file.replace(target)
    return found


def _may_replace(folder: Path) -> bool:
    config = folder / "config.json"
    if config.is_file():
        return b'"model_type": "dac"' in config.read_bytes()
    return folder.is_dir() and not any(folder.iterdir())


def _contents(codec: DAC) -> tuple[DacConfig, dict[str, Tensor]]:
    """Returns the arguments and the tensors, unless a subclass has changed the layers."""
    config = DacConfig(
        **{f.name: getattr(codec.config, f.name) for f in dataclasses.fields(DacConfig)}
    )
    with torch.device("meta"):
        plain_dac = DAC(config)
    if type(codec) is not DAC and _layers(codec) != _layers(plain_dac):
        raise UserError(
            f"{type(codec).__name__} has other layers than a DAC, so neither the `dac` package nor "
            "transformers can hold it. Use the run with hvdac.load, or copy a checkpoint file."
        )
    return config, {name: tensor.contiguous() for name, tensor in codec.state_dict().items()}


def _layers(codec: DAC) -> list[str]:
    return [repr(child) for child in codec.children()]


@torch.no_grad()
def _compare(
    codec: DAC, to_codes: Callable[[Tensor], Tensor], to_audio: Callable[[Tensor], Tensor]
) -> str:
    """Compares the library's codes and audio with hvdac's, on a chirp with noise."""
    length = _FRAMES * codec.hop_length
    time = torch.linspace(0, 1, length - 1)  # one short, so that the library has to pad it
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    audio = 0.2 * torch.sin(0.1 * length * time**2) + 0.05 * time * noise
    ours, theirs = codec.encode(torch.nn.functional.pad(audio, (0, 1))[None, None]), to_codes(audio)
    agreeing = int((theirs == ours).all(1).sum()) if theirs.shape == ours.shape else 0
    wanted, decoded = (
        codec.decode(ours).flatten(),
        to_audio(ours).flatten(),
    )
    error = 1.0
    if 0 <= len(wanted) - len(decoded) < codec.hop_length:  # an odd stride loses a few samples
        error = float((decoded - wanted[: len(decoded)]).norm() / wanted.norm())
    found = f"the same codes in {agreeing} of {_FRAMES} frames, and audio within {error:.0e}"
    if agreeing < _AGREEING * _FRAMES or not error < 1e-3:
        raise UserError(
            f"Nothing was exported: loaded again, the model gave {found}. If its class is your "
            "own, that library cannot compute it. If not, please report this, with `pip list`."
        )
    return found
