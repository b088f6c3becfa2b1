"""Pretrained speech models whose hidden states a codec can learn from."""

from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from hvdac.util.errors import UserError, first_line
from hvdac.util.hub import import_transformers

_WHISPERS_RANGE = 8  # of its log10 mel powers, below the loudest


class Teacher(nn.Module):
    """Whisper's encoder, or a model of the wav2vec2 family, such as HuBERT or WavLM.

    It turns mono audio [batch, samples] into one layer's hidden states [batch, frames, width].
    Layers are numbered as transformers' `hidden_states` are: 0 is the input of the first.
    """

    longest_seconds = 30  # for which Whisper has positions

    def __init__(self, name: str, layer: int | None = None) -> None:
        """Loads a hub name or a folder. By default it gives the last layer's states."""
        super().__init__()
        self.model, self._extractor = _load(name)
        config = self.model.config
        self._is_whisper, last = config.model_type == "whisper", config.num_hidden_layers
        self.layer = last if layer is None else layer
        if not 0 <= self.layer <= last:
            raise UserError(f"{name} has the layers 0 to {last}, not {layer}. Choose one of those.")
        self.sample_rate: int = self._extractor.sampling_rate
        self.width: int = config.hidden_size
        whispers_hop = self._is_whisper and 2 * self._extractor.hop_length
        self.hop_length: int = whispers_hop or config.inputs_to_logits_ratio
        self.digest = _digest(self.model)
        layers = self.model.layers if self._is_whisper else self.model.encoder.layers
        self._is_last = self.layer == last
        del layers[self.layer + 1 :]  # one more stays, so that a closing norm changes nothing
        self.requires_grad_(False).eval()

    def forward(self, audio: Tensor) -> Tensor:
        audio = F.pad(audio, (0, max(2 * self.hop_length - audio.shape[1], 0)))  # one whole window
        if self._is_whisper:
            return self._whispers_states(audio)
        if self._extractor.do_normalize:
            audio = F.layer_norm(audio, audio.shape[1:], eps=1e-7)
        output = self.model(audio, output_hidden_states=True)
        states: Tensor = output.hidden_states[self.layer]
        return states

    def _whispers_states(self, audio: Tensor) -> Tensor:
        """Runs the encoder on only so many frames. Its own `forward` insists on 30 seconds."""
        encoder, size, hop = self.model, self._extractor.n_fft, self._extractor.hop_length
        window = torch.hann_window(size, device=audio.device)
        spectrum = torch.stft(audio, size, hop, window=window, return_complex=True)[..., :-1]
        filters = torch.tensor(self._extractor.mel_filters, dtype=audio.dtype, device=audio.device)
        mel = (filters.T @ spectrum.abs().square()).clamp(min=1e-10).log10()
        mel = mel.maximum(mel.amax((1, 2), keepdim=True) - _WHISPERS_RANGE) / 4 + 1
        x: Tensor = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers[: self.layer]:
            output = layer(x, None)
            x = output[0] if isinstance(output, tuple) else output
        return encoder.layer_norm(x) if self._is_last else x


def _load(name: str) -> tuple[Any, Any]:
    """Returns the model, which for Whisper is its encoder, and its feature extractor."""
    transformers = import_transformers()
    logging, auto = transformers.utils.logging, transformers.AutoModel
    verbosity = logging.get_verbosity()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "whisper" and not hasattr(config, "conv_stride"):
            raise ValueError(f"it is a {config.model_type}")
        logging.set_verbosity_error()  # or it lists the weights of a head that is not needed
        with torch.random.fork_rng(devices=[]):
            model, loading = auto.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
        if missing := [key for key in loading["missing_keys"] if key != "masked_spec_embed"]:
            raise ValueError(f"{min(missing)} is missing")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    except Exception as error:  # transformers, the hub and safetensors share no type of error
        raise UserError(
            f"The teacher {name} cannot be loaded ({first_line(error)}). Give Whisper or a model "
            "of the wav2vec2 family, by its hub name or its folder."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    return model.encoder if config.model_type == "whisper" else model, extractor


def _digest(model: nn.Module) -> str:
    """Goes by the values alone, since transformers may rename them. One is random and unused."""
    tensors = (x for key, x in model.state_dict().items() if key != "masked_spec_embed")
    digests = sorted(xxhash.xxh3_128_digest(x.contiguous().numpy()) for x in tensors)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))
