"""Makes the codec's batches, as a function of the step alone."""

import math

import numpy as np
import torch
from torch import Tensor

from hvdac.audio.signals import resample, with_length
from hvdac.models.interfaces import Batch, Codec
from hvdac.sampling.mix import rng_for
from hvdac.sampling.sampler import Draw, Excerpts
from hvdac.tasks.context import Context
from hvdac.torchkit.device import pinned

Tensors = dict[str, Tensor]  # a batch as flat names: the fields of `Batch`, and "draws/NAME"


class Batches:
    """This rank's excerpts at each step, with their random draws."""

    def __init__(
        self, excerpts: Excerpts, codec: Codec, quantizer_dropout: float, context: Context
    ) -> None:
        self._excerpts, self._codec, self._context = excerpts, codec, context
        self._dropout = quantizer_dropout if codec.scalable else 0
        self.micro_batch = context.compute.micro_batch
        self._upsampling = codec.output_rate // codec.sample_rate
        self._input_length = math.ceil(excerpts.length / self._upsampling)
        self.frames = codec.padded_length(self._input_length) // codec.hop_length

    def read(self, step: int, device: torch.device) -> Tensors:
        """Returns the batch on the host, ready to be copied to `device`."""
        positions = self._context.positions(step)
        places, audio = self._excerpts.batch(positions)
        examples = list(map(self._example, positions, places))
        stacked = {name: np.stack([one[name] for one in examples]) for name in examples[0]}
        stacked["audio"] = audio.reshape(len(audio), self._codec.audio_channels, -1)
        if self._upsampling > 1:
            stacked["downsampled"] = np.stack([*map(self._downsampled, stacked["audio"])])
        return {name: pinned(array, device) for name, array in stacked.items()}

    def split(self, tensors: Tensors) -> list[Batch]:
        """Returns the micro-batches, as views."""
        examples = len(tensors["audio"])
        size, batches = self.micro_batch or examples, []
        for start in range(0, examples, size):
            own = {name: tensor[start : start + size] for name, tensor in tensors.items()}
            draws = {k.removeprefix("draws/"): own.pop(k) for k in list(own) if "/" in k}
            batches.append(Batch(**own, draws=draws, stores=self._context.train))
        return batches

    def codebooks_kept(self, position: int) -> int:
        """Returns how many codebooks quantizer dropout leaves an example."""
        random = rng_for(self._context.seed, "dropout", position)
        most = len(self._codec.codebook_sizes)
        return int(random.integers(1, most + 1)) if random.random() < self._dropout else most

    def _downsampled(self, excerpt: np.ndarray) -> np.ndarray:
        rates = self._codec.output_rate, self._codec.sample_rate
        return with_length(resample(excerpt, *rates), self._input_length)

    def _example(self, position: int, place: Draw) -> dict[str, np.ndarray]:
        example = {
            "store_numbers": np.array(list(self._context.train).index(place.store)),
            "recordings": np.array(place.recording),
            "starts": np.array(place.start),
            "draws/codebooks": np.array(self.codebooks_kept(position)),
        }
        random = rng_for(self._context.seed, "codec", position)
        for name, values in self._codec.draw(random, self.frames).items():
            array = np.asarray(values)
            example[f"draws/{name}"] = array.astype(np.float32) if array.dtype == float else array
        return example
