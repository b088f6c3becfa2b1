"""The three kinds of module that the adversarial step trains with: codec, discriminator, loss."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from hvdac.store.store import Store


@dataclass(frozen=True)
class Batch:
    """Some training examples. Every tensor is on the device, with one row for each example."""

    audio: Tensor
    """The excerpts, as float32 [batch, channels, samples]."""
    draws: dict[str, Tensor]
    """The examples' random draws: see `Codec.forward`."""
    stores: Sequence[Store]
    """The run's training stores."""
    store_numbers: Tensor
    """[batch]: the place in `stores` of each excerpt's store."""
    recordings: Tensor
    """[batch]: the number of each excerpt's recording in its store."""
    starts: Tensor
    """[batch]: the sample of its recording at which each excerpt starts."""
    downsampled: Tensor | None = None
    """The excerpts at the encoder's rate, for a codec whose decoder has a higher one."""
    lengths: Tensor | None = None
    """[batch]: the samples of each excerpt that lie within its recording. Zeros follow them."""
    tracks: Mapping[str, Tensor] = field(default_factory=dict)
    """The frames of each of the run's tracks for the excerpts, as [batch, frames, ...]."""
    window: "CodeWindow | None" = None
    """The stored codes, in a run that learns from them."""


@dataclass(frozen=True)
class CodeWindow:
    """The stored codes of some excerpts, with as many around them as the decoder can see."""

    codes: Tensor  # [batch, codebooks, frames]
    offsets: Tensor  # [batch]: the frame at which each excerpt starts
    lengths: Tensor  # [batch]: the frames that the recording has there; its last one then repeats
    frames: int  # in one excerpt

    def excerpts(self, values: Tensor, per_frame: int = 1) -> Tensor:
        """Cuts the excerpts out of values [batch, channels, frames * per_frame]."""
        return slices(values, self.offsets * per_frame, self.frames * per_frame)


def slices(values: Tensor, starts: Tensor, length: int) -> Tensor:
    """Returns `values[i, :, starts[i] : starts[i] + length]` for each example i."""
    steps = starts[:, None] + torch.arange(length, device=starts.device)
    return values.mT.gather(1, steps[:, :, None].expand(-1, -1, values.shape[1])).mT


@dataclass(frozen=True)
class CodecOutput:
    """What a codec's `forward` returns."""

    audio: Tensor
    """The reconstruction, as [batch, channels, samples]."""
    codes: Tensor
    """Integers [batch, codebooks, frames], or with no codebooks floats [batch, dim, frames]."""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """The codec's own losses, each [batch], by the names in its `loss_weights`."""
    latents: Tensor | None = None
    """Optional, for losses to use: the decoder's input, as [batch, dimensions, frames]."""
    queries: Tensor | None = None
    """Optional, for code revival: what each code stands for, [batch, frames, codebooks, dim]."""
    first_latents: Tensor | None = None
    """Optional, for distillation: the `latents` that the first codebook alone would give."""


class Codec(nn.Module):
    """The base class of a codec, which turns audio into codes and back.

    A subclass has a `Config` dataclass of its settings, one of which is `sample_rate`. It sets
    `hop_length` and `codebook_sizes`, and defines `forward`, `encode` and `decode`. A setting
    `audio_channels` of 2 makes it stereo. A setting `output_rate`, which is a multiple of
    `sample_rate`, is the rate of the audio that it returns.
    """

    Config: ClassVar[Any]
    """A dataclass of the keys of the config's `model` section."""
    loss_weights: ClassVar[Mapping[str, float]] = {}
    """The default weight of each loss that `forward` returns."""
    scalable: ClassVar[bool] = False
    """Whether `decode` also takes the first few codebooks alone, as a residual quantizer does."""
    replayable: ClassVar[bool] = False
    """Whether `forward` may be replayed as a CUDA graph, which runs none of its Python.

    It then may not read values from the device, or depend on Python state that changes. This is
    not inherited: each class must say it of itself.
    """

    hop_length: int
    """The samples in one frame."""
    codebook_sizes: Sequence[int]
    """The number of codes in each codebook, which is at most 65,536. A VAE has no codebook."""
    latent_dim: int
    """The width of the `latents`, which for a codec with no codebook are its codes.

    A codec with codebooks needs it only for distillation.
    """
    codebook_strides: Sequence[int] = ()
    """If codebooks differ in their rates: over how many frames each repeats one code."""
    frame_multiple: int = 1
    """The number of frames that is coded together. Audio is padded to whole groups of them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.sample_rate: int = config.sample_rate
        self.output_rate: int = getattr(config, "output_rate", None) or config.sample_rate
        self.audio_channels: int = getattr(config, "audio_channels", 1)

    def forward(self, audio: Tensor, draws: Mapping[str, Tensor]) -> CodecOutput:
        """Reconstructs audio [batch, channels, samples] of whole frames, for training.

        `draws["codebooks"]` [batch] is how many codebooks quantizer dropout leaves each example.
        `draws` also holds the arrays of `draw`, stacked over the examples.
        """
        raise NotImplementedError

    def encode(self, audio: Tensor) -> Tensor:
        """Turns audio [batch, channels, frames * hop] into codes [batch, codebooks, frames]."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> Tensor:
        """Turns codes [batch, codebooks, frames] into audio [batch, channels, frames * hop]."""
        raise NotImplementedError

    def decode_from(self, codes: Tensor, first_frame: int) -> Tensor:
        """Decodes a chunk of a recording. Only a decoder that adds noise needs to know where."""
        return self.decode(codes)

    def forward_from_codes(self, batch: Batch, window: CodeWindow) -> CodecOutput:
        """Reconstructs a batch from its stored codes, for training, by default with `decode`."""
        per_frame = self.hop_length * self.output_rate // self.sample_rate
        alike = defaultdict(list)  # the examples with so many codebooks and frames
        for row, shape in enumerate(zip(batch.draws["codebooks"], window.lengths, strict=True)):
            alike[tuple(map(int, shape))].append(row)
        rows: dict[int, Tensor] = {}
        for (codebooks, frames), own in alike.items():
            decoded = self.decode(window.codes[own, : codebooks or None, :frames])
            missing = (window.codes.shape[2] - frames) * per_frame
            rows |= dict(zip(own, nn.functional.pad(decoded, (0, missing)), strict=True))
        audio = torch.stack([rows[row] for row in range(len(rows))])
        return CodecOutput(window.excerpts(audio, per_frame), window.excerpts(window.codes))

    def decoder_parts(self) -> Sequence[str]:
        """Returns the names of the submodules that only `decode` uses.

        Of a class of your own, only `decoder` learns from stored codes.
        """
        return ["decoder"]

    def decoder_reach(self) -> tuple[int | None, int | None]:
        """Returns how many frames back and ahead `decode` can see, with None for any number."""
        samples = self.receptive_field()
        frames = None if samples is None else -(-samples // self.hop_length)
        return frames, frames

    def draw(self, random: np.random.Generator, frames: int) -> Mapping[str, np.ndarray]:
        """Returns the random arrays, such as noise, that `forward` needs for one example.

        `random` depends only on the seed and the example's position in the run, so the example
        gets the same values on any number of ranks. A background thread calls this method.
        """
        return {}

    def receptive_field(self) -> int | None:
        """Returns how many samples to each side `encode` or `decode` can see, or a larger number.

        Long audio is then coded in overlapping chunks. With None, it is coded in one pass.
        """
        return None

    def latency(self) -> int | None:
        """Returns the most samples that must arrive, from any one on, before that one is decoded.

        With None, it is unknown, or the whole recording may be needed.
        """
        return None

    def padded_length(self, samples: int) -> int:
        """Returns the length to which audio is padded with zeros before it is reconstructed."""
        return samples + -samples % (self.hop_length * self.frame_multiple)

    def code_width(self) -> int:
        """Returns the number of values in one frame of codes."""
        return len(self.codebook_sizes) or self.latent_dim

    def codebooks(self) -> Sequence[Tensor]:
        """Returns the learned codebooks, each [size, dim], if their dead codes can be revived."""
        return ()


class _Component(nn.Module):
    @dataclass(frozen=True)
    class _NoSettings:
        pass

    Config: ClassVar[Any] = _NoSettings
    replayable: bool = False
    """As for `Codec`."""

    def __init__(self, config: Any, sample_rate: int) -> None:
        super().__init__()
        self.config, self.sample_rate = config, sample_rate


class Discriminator(_Component):
    """The base class of a discriminator, built as `Class(config, sample_rate)`.

    A subclass defines `forward`, and may have a `Config` dataclass of its settings.
    """

    def forward(self, audio: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Judges audio [batch, channels, samples].

        Returns scores [batch, ...], which are trained towards 1 for real audio and 0 for a
        reconstruction, and the feature maps that the feature-matching loss compares.
        """
        raise NotImplementedError

    def preprocess(self, audio: Tensor) -> Tensor:
        """Returns the audio that `forward` is given. This must use no parameter."""
        return audio

    def scales(self) -> Sequence[nn.Module]:
        """Returns the modules that are called in place of this one, if it is made of several.

        Each has a `forward` like this class's, and they share no parameter. They run forward and
        backward in turn, so only one holds its activations at a time.
        """
        return [self]


class Loss(_Component):
    """The base class of a loss for the codec, built as `Class(config, sample_rate)`.

    A subclass defines `forward`, and may have a `Config` dataclass of its settings. Its `__init__`
    passes both arguments on, and they become `self.config` and `self.sample_rate`. Any trainable
    parameters that it has are trained and saved with the codec's.
    """

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        """Returns one value for each example, as [batch]. It runs in fp32."""
        raise NotImplementedError

    @classmethod
    def needed_tracks(cls, config: Any) -> Sequence[str]:
        """Returns the names of the tracks that `forward` reads from `batch.tracks`."""
        return ()

    @classmethod
    def fetch_pretrained(cls, config: Any) -> str | None:
        """Downloads any pretrained model that the loss uses, and returns a digest of it.

        One rank on each node calls this, before any builds the loss. The run records the digest,
        and is not resumed with another.
        """
        return None

    def build_for(self, codec: Codec, stores: Sequence[Store]) -> None:
        """Adds the layers whose sizes depend on the codec or on the training stores' tracks."""


def is_replayable(module: nn.Module) -> bool:
    """Tells whether a module, or its very class, says that it is `replayable`."""
    return bool(vars(module).get("replayable", vars(type(module)).get("replayable")))
