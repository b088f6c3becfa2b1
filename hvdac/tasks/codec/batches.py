"""Makes the codec's batches, as a function of the step alone."""

import math
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from hvdac.audio.signals import resample, with_length
from hvdac.models.interfaces import Batch, Codec, CodeWindow
from hvdac.sampling.mix import rng_for
from hvdac.sampling.sampler import Draw, Excerpts
from hvdac.sampling.tracks import frames_in
from hvdac.store.store import open_track
from hvdac.tasks.codec.config import CodecConfig
from hvdac.tasks.codec.finishing import finished, target_of, turn_of
from hvdac.tasks.context import Context
from hvdac.torchkit.device import pinned
from hvdac.util.errors import UserError

# A batch by flat names: the fields of `Batch`, and "draws/NAME", "tracks/NAME" and "window/NAME".
# Until it is finished, it also has "targets" and "turns".
Tensors = dict[str, Tensor]

_CONTEXT_SECONDS = 0.5  # for a decoder that may see any distance


class _Tracks(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise UserError(f"The batch has no track {name}. Add it to data.tracks, as in [{name}].")


class Batches:
    """This rank's excerpts at each step, with their random draws and their tracks."""

    def __init__(self, config: CodecConfig, codec: Codec, context: Context) -> None:
        sampling = config.sampling()
        self._codec, self._context, self._tracks = codec, context, sampling.tracks
        self._dropout = config.quantizer_dropout if codec.scalable else 0
        self._shifts_phase = sampling.shift_phase
        self.micro_batch = context.compute.micro_batch
        self._codes = config.from_codes.track
        margins = {self._codes: _margins(codec, config.from_codes.context)} if self._codes else {}
        self.excerpts = Excerpts(context.train, sampling, context.seed, config.is_stereo(), margins)
        self._upsampling = codec.output_rate // codec.sample_rate
        self._input_length = math.ceil(self.excerpts.length / self._upsampling)
        self.frames = codec.padded_length(self._input_length) // codec.hop_length
        self.codebooks, self._margin_frames = len(codec.codebook_sizes), 0
        if self._codes:
            track = open_track(context.train[0], self._codes)
            self.frames = frames_in(self.excerpts.length, track)
            self.codebooks, self._margin_frames = track.made["codebooks"], sum(margins[self._codes])

    def read(self, step: int, device: torch.device) -> Tensors:
        """Returns the batch on the host, ready to be copied to `device`."""
        positions = self._context.positions(step)
        places, audio = self.excerpts.batch(positions)
        examples = list(map(self._example, positions, places))
        stacked = {name: np.stack([one[name] for one in examples]) for name in examples[0]}
        stacked["audio"] = audio
        if self._upsampling > 1 and not self._codes:  # soxr needs the finished audio, on the host
            done = self.finish({name: torch.from_numpy(x) for name, x in stacked.items()})
            stacked = {name: tensor.numpy() for name, tensor in done.items()}
            stacked["downsampled"] = np.stack([*map(self._downsampled, stacked["audio"])])
        return {name: pinned(array, device) for name, array in stacked.items()}

    def finish(self, tensors: Tensors) -> Tensors:
        """Returns a batch with its excerpts levelled and phase-shifted, if they are not yet."""
        rest = {name: x for name, x in tensors.items() if name not in ("targets", "turns")}
        if "targets" in tensors:
            how = self._codec.output_rate, tensors["targets"], tensors.get("turns")
            rest["audio"] = finished(tensors["audio"], *how)
        return rest

    def split(self, tensors: Tensors) -> list[Batch]:
        """Returns the finished micro-batches."""
        tensors, examples = self.finish(tensors), len(tensors["audio"])
        size, batches = self.micro_batch or examples, []
        for start in range(0, examples, size):
            own: dict[str, Tensors] = {"": {}, "draws": {}, "tracks": _Tracks(), "window": {}}
            for key, tensor in tensors.items():
                kind, name = key.split("/", 1) if "/" in key else ("", key)
                own[kind][name] = tensor[start : start + size]
            window = CodeWindow(**own["window"], frames=self.frames) if self._codes else None
            parts = {"draws": own["draws"], "tracks": own["tracks"], "window": window}
            batches.append(Batch(**own[""], **parts, stores=self._context.train))  # type: ignore[arg-type]
        return batches

    def codebooks_kept(self, position: int) -> int:
        """Returns how many codebooks quantizer dropout leaves an example."""
        random, most = rng_for(self._context.seed, "dropout", position), self.codebooks
        return int(random.integers(1, most + 1)) if random.random() < self._dropout else most

    def _downsampled(self, excerpt: np.ndarray) -> np.ndarray:
        rates = self._codec.output_rate, self._codec.sample_rate
        return with_length(resample(excerpt, *rates), self._input_length)

    def _example(self, position: int, place: Draw) -> dict[str, np.ndarray]:
        left = place.store.shape(place.recording)[1] - place.start
        example = {
            "lengths": np.array(min(left, self.excerpts.length)),
            "store_numbers": np.array(list(self._context.train).index(place.store)),
            "recordings": np.array(place.recording),
            "starts": np.array(place.start),
            "draws/codebooks": np.array(self.codebooks_kept(position)),
        }
        if not self.excerpts.are_exact:
            example["targets"] = target_of(place.loudness)
            example |= {"turns": turn_of(place.angle)} if self._shifts_phase else {}
        random = rng_for(self._context.seed, "codec", position)
        for name, values in self._codec.draw(random, self.frames + self._margin_frames).items():
            array = np.asarray(values)
            example[f"draws/{name}"] = array.astype(np.float32) if array.dtype == float else array
        for name, (frames, offset, length) in place.frames.windows.items() if place.frames else ():
            if name == self._codes:
                window = {"codes": frames.T, "offsets": offset, "lengths": length}
                example |= {f"window/{key}": np.array(value) for key, value in window.items()}
                frames = frames[offset : offset + self.frames]
            if name in self._tracks:
                example[f"tracks/{name}"] = frames
        return example


def _margins(codec: Codec, seconds: float | None) -> tuple[int, int]:
    """Returns the frames of codes that the decoder is given before and after an excerpt."""
    most = math.ceil((seconds or _CONTEXT_SECONDS) * codec.sample_rate / codec.hop_length)
    reaches = (
        most if one is None else min(one, most if seconds else one) for one in codec.decoder_reach()
    )
    before, after = (frames + -frames % codec.frame_multiple for frames in reaches)
    return before, after
