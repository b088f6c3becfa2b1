"""Two losses by which a codec learns from a speech model: on its output, and into its tokens."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdac.models.interfaces import Batch, Codec, CodecOutput, Loss
from hvdac.models.resampler import Resampler
from hvdac.models.teachers import DEFAULT_TEACHER, HubTeacher, Layers, load_teacher
from hvdac.store.store import Store
from hvdac.util import imports
from hvdac.util.errors import UserError
from hvdac.util.settings import Whole, Width

_SAMPLED_RECORDINGS, _SAMPLED_FRAMES = 200, 500  # from which a track's mean and spread are taken


class TeacherLoss(Loss):
    """The L1 distance between what a frozen teacher hears in the output and in the original.

    Each layer's is divided by the mean size of the original's states, so that one weight suits
    any teacher.
    """

    @dataclass(frozen=True)
    class Config:
        model: str = DEFAULT_TEACHER  # a hub name, a folder or `module:Class`
        layers: tuple[Whole, ...] = ()  # by default the first half, or with a track the last
        track: str | None = None  # which holds the original's side

        def __post_init__(self) -> None:
            if imports.CLASS_NAME.fullmatch(self.model):
                found = imports.find_class(self.model)
                if not (isinstance(found, type) and issubclass(found, nn.Module)):
                    raise ValueError(f"{self.model} is no subclass of torch.nn.Module. Name one")
                try:
                    inspect.signature(found).bind()
                except TypeError as error:
                    raise ValueError(f"{self.model} needs arguments. Give them defaults") from error
            if self.track and len(self.layers) > 1:
                raise ValueError("a track holds one layer. Give one, or set track to null")

    def __init__(self, config: Config, sample_rate: int) -> None:
        super().__init__(config, sample_rate)
        usual: Layers = "last" if config.track else "early"  # `embed` stores the last by default
        self.teacher = load_teacher(config.model, config.layers or usual)
        self.replayable = self.teacher.replayable
        self.resample = Resampler(sample_rate, self.teacher.sample_rate)

    @classmethod
    def needed_tracks(cls, config: Config) -> Sequence[str]:
        return [config.track] if config.track else []

    @classmethod
    def fetch_pretrained(cls, config: Config) -> str:
        return load_teacher(config.model, config.layers or "last").digest

    def build_for(self, codec: Codec, stores: Sequence[Store]) -> None:
        if name := self.config.track:
            made, [layer] = stores[0].tracks()[name], self.teacher.layers
            is_embedded = made["kind"] == "teacher" or isinstance(self.teacher, HubTeacher)
            if is_embedded and (made.get("model"), made.get("layer")) != (
                self.teacher.digest,
                layer,
            ):
                raise UserError(
                    f"The track {name} of {stores[0].path} does not hold layer {layer} of "
                    f"{self.config.model}. Make the loss's model and layers agree with it, or make "
                    f"it again with `hvdac features embed`, --layer {layer} and --overwrite."
                )
            self._track_hop = float(Fraction(*made["hop"]))
            _, frames, width = self._hear(torch.zeros(1, 1, self.sample_rate))[0].shape
            stored = self.sample_rate / self._track_hop  # in a second
            if made["shape"] != [width] or abs(frames - stored) > max(1.5, stored / 20):
                raise UserError(
                    f"The track {name} of {stores[0].path} has {stored:g} frames a second of "
                    f"{made['shape']}, where {self.config.model} gives {frames} of [{width}]. Make "
                    "the track with that teacher."
                )

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        heard = self._hear(output.audio)
        if self.config.track:
            stored = batch.tracks[self.config.track].float()
            frames = min(stored.shape[1], heard[0].shape[1])
            distances = _relative_l1(heard[0][:, :frames], stored[:, :frames])
            return _mean_within(distances, batch, self._track_hop)
        with torch.no_grad():
            originals = self._hear(batch.audio)
        errors = [_relative_l1(*pair).mean(1) for pair in zip(heard, originals, strict=True)]
        return torch.stack(errors).mean(0)

    def _hear(self, audio: Tensor) -> list[Tensor]:
        states: list[Tensor] = self.teacher(self.resample(audio.mean(1)))
        return states


class DistillationLoss(Loss):
    """The cosine distance from a track's frames to what a head makes of the first codebook.

    The track is standardised first, or its mean, which says nothing, would be most of the cosine.
    The head sees one frame at a time, so that each token has to say what is spoken in its own.
    """

    replayable = True
    mean: Tensor
    deviation: Tensor

    @dataclass(frozen=True)
    class Config:
        track: str = "teacher"
        width: Width = 256  # of the head's hidden layer

    @classmethod
    def needed_tracks(cls, config: Config) -> Sequence[str]:
        return [config.track]

    def build_for(self, codec: Codec, stores: Sequence[Store]) -> None:
        name, made = self.config.track, stores[0].tracks()[self.config.track]
        if np.dtype(made["dtype"]).kind != "f" or len(made["shape"]) != 1 or made["shape"][0] < 2:
            raise UserError(
                f"The track {name} of {stores[0].path} holds no vectors of floats, so it cannot be "
                "distilled. Name one that `hvdac features embed` has made."
            )
        if not hasattr(codec, "latent_dim"):
            raise _no_first_latents()
        self._track_hop = float(Fraction(*made["hop"]))
        self._codec_hop = codec.hop_length * codec.output_rate // codec.sample_rate
        frames = _sample_of(stores, name)
        for key, values in {"mean": frames.mean(0), "deviation": frames.std(0) + 1e-6}.items():
            self.register_buffer(key, torch.from_numpy(values).float(), persistent=False)
        self.head = nn.Sequential(
            nn.Linear(codec.latent_dim, self.config.width),
            nn.GELU(),
            nn.Linear(self.config.width, made["shape"][0]),
        )

    def forward(self, output: CodecOutput, batch: Batch) -> Tensor:
        latents = output.latents if output.codes.is_floating_point() else output.first_latents
        if latents is None:
            raise _no_first_latents()
        stored = (batch.tracks[self.config.track].float() - self.mean) / self.deviation
        # Each frame of codes gets the sum of the track's frames, by the time that they share.
        own, theirs = (
            hop * torch.arange(frames + 1, device=stored.device)
            for hop, frames in (
                (self._codec_hop, latents.shape[2]),
                (self._track_hop, stored.shape[1]),
            )
        )
        shared = own[1:, None].minimum(theirs[1:]) - own[:-1, None].maximum(theirs[:-1])
        targets = shared.clamp(min=0) / self._codec_hop @ stored  # [batch, frames, width]
        distances = 1 - F.cosine_similarity(self.head(latents.float().mT), targets, 2)
        return _mean_within(distances, batch, self._codec_hop)


def _relative_l1(heard: Tensor, original: Tensor) -> Tensor:
    """Returns the distance [batch, frames] between states [batch, frames, width]."""
    size = original.abs().mean((1, 2)).clamp(min=1e-6)
    return (heard - original).abs().mean(2) / size[:, None]


def _mean_within(values: Tensor, batch: Batch, hop: float) -> Tensor:
    """Averages values [batch, frames] over the frames that start within each recording."""
    assert batch.lengths is not None
    is_within = hop * torch.arange(values.shape[1], device=values.device) < batch.lengths[:, None]
    return (values * is_within).sum(1) / is_within.sum(1)


def _sample_of(stores: Sequence[Store], track: str) -> np.ndarray:
    """Returns frames [frames, width] from the starts of evenly spread recordings."""
    most = -(-_SAMPLED_RECORDINGS // len(stores))
    frames = [
        store.track(track, number, 0, _SAMPLED_FRAMES)
        for store in stores
        for number in range(0, len(store), -(-len(store) // most))
    ]
    return np.concatenate(frames, dtype=np.float64)


def _no_first_latents() -> UserError:
    return UserError(
        "Distillation needs to know what the first codebook gives the decoder. Have the codec's "
        "forward return it as `first_latents`, or with no codebook `latents`, and set its "
        "`latent_dim` to their width."
    )
