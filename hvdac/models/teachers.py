"""Pretrained speech models whose hidden states a codec can learn from."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from hvdac.models.interfaces import is_replayable
from hvdac.util import imports
from hvdac.util.errors import UserError, first_line
from hvdac.util.hub import import_transformers, load_pretrained

Layers = Sequence[int] | Literal["early", "last"]

DEFAULT_TEACHER = "openai/whisper-tiny"
_WHISPERS_RANGE = 8  # of its log10 mel powers, below the loudest


class Teacher(nn.Module):
    """A frozen model that turns mono audio [batch, samples] into some layers' hidden states.

    `forward` returns a tensor [batch, frames, width] for each of `layers`.
    """

    sample_rate: int
    layers: Sequence[int]
    digest: str  # of the whole model's weights
    replayable: bool


def load_teacher(name: str, layers: Layers = "last") -> Teacher:
    """Loads a hub name, a folder or `module:Class`."""
    kind = OwnTeacher if imports.CLASS_NAME.fullmatch(name) else HubTeacher
    return kind(name, layers)


class HubTeacher(Teacher):
    """Whisper's encoder, or a model of the wav2vec2 family, such as HuBERT or WavLM.

    Layers are numbered as transformers' `hidden_states` are: 0 is the input of the first.
    """

    longest_seconds = 30  # for which Whisper has positions
    window: Tensor
    mel_filters: Tensor  # [bins, bands]

    def __init__(self, name: str, layers: Layers = "last") -> None:
        super().__init__()
        self.model, self._extractor = _load(name)
        config = self.model.config
        self._is_whisper, self._last = config.model_type == "whisper", config.num_hidden_layers
        self.layers = _chosen(name, layers, self._last)
        self.sample_rate = self._extractor.sampling_rate
        self.width: int = config.hidden_size
        whispers_hop = self._is_whisper and 2 * self._extractor.hop_length
        self.hop_length: int = whispers_hop or config.inputs_to_logits_ratio
        self.digest = _digest(self.model)
        # WavLM makes its table of relative positions on the host at each call.
        self.replayable = config.model_type in ("whisper", "wav2vec2", "hubert")
        if self._is_whisper:
            del self.model.layers[max(self.layers) :]
            self.register_buffer("window", torch.hann_window(self._extractor.n_fft))
            self.register_buffer("mel_filters", torch.tensor(self._extractor.mel_filters).float())
        else:  # one more layer stays, so that a closing norm changes nothing
            del self.model.encoder.layers[max(self.layers) + 1 :]
        _freeze(self)

    def forward(self, audio: Tensor) -> list[Tensor]:
        audio = self._with_one_window(audio)
        if self._is_whisper:
            states = self._whispers_states(self._whispers_frames(audio), None)
        else:
            if self._extractor.do_normalize:
                audio = F.layer_norm(audio, audio.shape[1:], eps=1e-7)
            states = self.model(audio, output_hidden_states=True).hidden_states
        return [states[layer] for layer in self.layers]

    def of_clips(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Returns the first of `layers`, as [frames, width], for clips of different lengths.

        Only Whisper's layers take them together, since wav2vec2 normalises over all of its input.
        """
        if not (self._is_whisper and len(clips) > 1):
            return [self(clip[None])[0][0] for clip in clips]
        frames = [self._whispers_frames(self._with_one_window(clip[None]))[0] for clip in clips]
        padded = nn.utils.rnn.pad_sequence(frames, batch_first=True)
        lengths = torch.tensor([*map(len, frames)], device=padded.device)[:, None, None, None]
        is_padding = torch.arange(padded.shape[1], device=padded.device) >= lengths
        states = self._whispers_states(padded, torch.where(is_padding, -torch.inf, 0.0))
        return [x[: len(own)] for x, own in zip(states[self.layers[0]], frames, strict=True)]

    def _with_one_window(self, audio: Tensor) -> Tensor:
        return F.pad(audio, (0, max(2 * self.hop_length - audio.shape[1], 0)))

    def _whispers_frames(self, audio: Tensor) -> Tensor:
        """Returns the first layer's input, without the padding to 30 s that Whisper insists on."""
        encoder, size, hop = self.model, self._extractor.n_fft, self._extractor.hop_length
        if audio.shape[1] > self.longest_seconds * self.sample_rate:
            raise UserError(f"Whisper hears at most {self.longest_seconds} s. Lower data.seconds.")
        spectrum = torch.stft(audio, size, hop, window=self.window, return_complex=True)[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        mel = (self.mel_filters.T @ power).clamp(min=1e-10).log10()
        mel = mel.maximum(mel.amax((1, 2), keepdim=True) - _WHISPERS_RANGE) / 4 + 1
        x: Tensor = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT
        positions: Tensor = encoder.embed_positions.weight
        return x + positions[: x.shape[1]]

    def _whispers_states(self, frames: Tensor, mask: Tensor | None) -> list[Tensor]:
        encoder, states = self.model, [frames]
        for layer in encoder.layers:
            output = layer(states[-1], mask)
            states.append(output[0] if isinstance(output, tuple) else output)
        if len(encoder.layers) == self._last:
            states[-1] = encoder.layer_norm(states[-1])
        return states


class OwnTeacher(Teacher):
    """A user's module, which has a `sample_rate` and returns one tensor or a list of layers."""

    def __init__(self, name: str, layers: Layers = "last") -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # so that any random weights are the same each time
            torch.default_generator.manual_seed(0)
            self.model = imports.find_class(name)()
        if not isinstance(getattr(self.model, "sample_rate", None), int):
            raise UserError(f"The teacher {name} has no sample_rate. Set it, as a whole number.")
        self.sample_rate, self.replayable = self.model.sample_rate, is_replayable(self.model)
        self.digest = _digest(self.model)
        _freeze(self)
        with torch.enable_grad():
            states = self._states(torch.zeros(2, self.sample_rate, requires_grad=True))
        if not (states and all(isinstance(x, Tensor) and x.ndim == 3 for x in states)):
            raise UserError(
                f"The teacher {name} must turn audio [batch, samples] into a tensor [batch, "
                "frames, width], or into a list of one for each layer."
            )
        self.layers = _chosen(name, layers, len(states) - 1)
        if not all(states[layer].requires_grad for layer in self.layers):
            raise UserError(
                f"The teacher {name} passes no gradient to its input, so it would teach nothing. "
                "Remove its torch.no_grad or detach: hvdac freezes its weights."
            )

    def forward(self, audio: Tensor) -> list[Tensor]:
        states = self._states(audio)
        return [states[layer] for layer in self.layers]

    def _states(self, audio: Tensor) -> list[Tensor]:
        states = self.model(audio)
        return list(states) if isinstance(states, list | tuple) else [states]


def _chosen(name: str, layers: Layers, last: int) -> Sequence[int]:
    """Returns the layers' numbers. The "early" ones are the first half."""
    if isinstance(layers, str):
        return range(1, last // 2 + 1) if layers == "early" and last > 1 else [last]
    for layer in layers:
        if not 0 <= layer <= last:
            raise UserError(f"{name} has the layers 0 to {last}, not {layer}. Choose one of those.")
    return layers


def _freeze(teacher: Teacher) -> None:
    """Makes a teacher constant. A checkpoint then holds neither its parameters nor its buffers."""
    for module in teacher.requires_grad_(False).eval().modules():
        for name, buffer in [*module.named_buffers(recurse=False)]:
            module.register_buffer(name, buffer, persistent=False)


def _load(name: str) -> tuple[Any, Any]:
    """Returns the model, which for Whisper is its encoder, and its feature extractor."""
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "whisper" and not hasattr(config, "conv_stride"):
            raise ValueError(f"it is a {config.model_type}")
        model = load_pretrained(transformers.AutoModel, name)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    except Exception as error:  # transformers, the hub and safetensors share no type of error
        raise UserError(
            f"The teacher {name} cannot be loaded ({first_line(error)}). Give Whisper or a model "
            "of the wav2vec2 family, by its hub name or its folder. For a node with no network, "
            "download it elsewhere with `hf download`, into a cache or a folder that the node sees."
        ) from error
    return model.encoder if config.model_type == "whisper" else model, extractor


def _digest(model: nn.Module) -> str:
    """Goes by the values alone, since transformers may rename them. One is random and unused."""
    tensors = (x for key, x in model.state_dict().items() if key != "masked_spec_embed")
    digests = sorted(xxhash.xxh3_128_digest(x.flatten().view(torch.uint8).numpy()) for x in tensors)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))
