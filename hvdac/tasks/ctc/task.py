"""Trains the recogniser on whole utterances, with the CTC loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdac.cluster.protocol import on_rank_zero, share
from hvdac.engine.task import Mean, Metrics, State
from hvdac.sampling.buckets import Buckets
from hvdac.sampling.mix import rng_for
from hvdac.store.store import Store
from hvdac.tasks.context import Context
from hvdac.tasks.ctc.config import CtcConfig
from hvdac.tasks.ctc.evaluation import check_store, totals, transcribe
from hvdac.tasks.ctc.inputs import Features, Utterances, mel_statistics
from hvdac.tasks.ctc.model import Recogniser, padded, stride
from hvdac.tasks.ctc.text import BLANK, normalised, read_vocabulary
from hvdac.tasks.planner import Planner, Start
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.device import choose_dtype, pinned, seed_torch, set_up_device
from hvdac.torchkit.muon import weight_matrices
from hvdac.torchkit.optimizer import Optimizer, from_state, to_state
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.util.errors import UserError
from hvdac.util.settings import dotted, plain

_SAMPLES = 3  # decodes shown at each validation


class MicroBatch(NamedTuple):
    """Utterances that are padded to one length."""

    inputs: Tensor  # [utterances, frames, columns]
    mask: Tensor  # the same shape; 0 at padding and masks
    frames: Tensor  # [utterances]
    labels: Tensor  # the transcripts, end to end
    lengths: Tensor  # [utterances]: their characters


class CtcBatch(NamedTuple):
    """This rank's utterances, with the totals of the global batch."""

    parts: list[MicroBatch]  # none, if the batch has fewer utterances than there are ranks
    characters: int  # of the global batch
    frames: np.ndarray  # of each utterance in the global batch


class CtcPlanner(Planner):
    """Answers what planning asks about a recogniser's run."""

    fixed_in_branch = "model.", "optimizer.type", "average"

    def defaults(self, settings: CtcConfig) -> dict[str, Any]:
        return dotted(plain(CtcConfig()))

    def example_seconds(self, settings: CtcConfig) -> float:
        return 1  # a whole utterance is seldom shorter

    def check_stores(
        self, settings: CtcConfig, train: Sequence[Store], scored: Sequence[Store]
    ) -> None:
        features = Features.of(train[0])
        for store in train:
            features.check(store)
        for store in scored:
            check_store(features, store)

    def optimizers(
        self, settings: CtcConfig, start: Start
    ) -> dict[str, tuple[OptimizerConfig, int]]:
        return {"recogniser": (settings.optimizer, 0)}


class CtcTask:
    """Trains a small recogniser on log-mel frames or on a codec's codes."""

    Config = CtcConfig
    run_planner = CtcPlanner()
    score = "cer"

    def __init__(self, config: CtcConfig, context: Context) -> None:
        self.config, self.context, cluster = config, context, context.cluster
        features = Features.of(context.train[0])
        file = config.vocabulary
        given = on_rank_zero(cluster, lambda: read_vocabulary(Path(file))) if file else None
        self._utterances = Utterances(
            context.train, features, stride(config.model, features), given
        )
        self._buckets = Buckets(self._utterances.frames, context.batch_size, context.seed)
        self.steps_per_epoch = self._buckets.steps_per_epoch
        self.steps = context.run_length(self.steps_per_epoch)

        self.device = set_up_device(cluster, context.compute, fixed_shapes=False)
        seed_torch(rng_for(context.seed, "weights"), self.device)
        self.model = model = Recogniser(config.model, features, self._utterances.vocabulary)
        self._bf16 = choose_dtype(cluster, context.compute, self.device, model) == torch.bfloat16
        if features.kind == "mel":
            model.mean[:], model.deviation[:] = map(torch.from_numpy, mel_statistics(context.train))
        self._allreduces = Allreduces(cluster, self.device)
        parameters = model.to(self.device).named_parameters()
        self._optimizer = Optimizer(
            "model",
            parameters,
            config.optimizer,
            config.clip,
            self._allreduces,
            config.average,
            matrices=weight_matrices(model),
        )
        self._labels = {character: i for i, character in enumerate(model.vocabulary, 1)}

    def __str__(self) -> str:
        size = sum(parameter.numel() for parameter in self.model.parameters()) / 1e6
        return (
            f"A recogniser of {size:.1f}M parameters and {len(self._labels)} characters, from "
            f"{self.model.features}. It trains on {len(self._utterances.frames):,} utterances; "
            f"left out: {self._utterances.left_out()}."
        )

    def batch(self, step: int) -> CtcBatch:
        chosen = self._buckets[step]
        places = [self._utterances[index] for index in chosen]
        texts = [normalised(store.recording(number).text) for store, number in places]
        own, parts = share(self.context.cluster, len(chosen)), []
        size = self.context.compute.micro_batch or len(chosen)
        for rows in (own[start : start + size] for start in range(0, len(own), size)):
            inputs = [self.model.features.read(*places[row]) for row in rows]
            masks = [self._mask(x.shape, step, row) for x, row in zip(inputs, rows, strict=True)]
            labels = [self._labels[character] for row in rows for character in texts[row]]
            lengths = [len(texts[row]) for row in rows]
            arrays = padded(inputs), padded(masks), list(map(len, inputs)), labels, lengths
            parts.append(MicroBatch(*(pinned(np.asarray(array), self.device) for array in arrays)))
        return CtcBatch(parts, sum(map(len, texts)), self._utterances.frames[chosen])

    def _mask(self, shape: tuple[int, ...], step: int, row: int) -> np.ndarray:
        random, masks = rng_for(self.context.seed, "masks", step, row), self.config.masks
        if self.model.features.kind == "mel":
            mask, band_share = np.ones(shape, bool), masks.bands
        else:
            mask, band_share = random.random(shape) >= masks.codes, 0
        for _ in range(2):  # two spans of time, and two of bands
            for view, largest_share in ((mask, masks.time), (mask.T, band_share)):
                width = random.integers(int(largest_share * len(view)), endpoint=True)
                start = random.integers(len(view) - width, endpoint=True)
                view[start : start + width] = False
        return mask

    def describe(self, step: int) -> list[str]:
        places = (self._utterances[index] for index in self._buckets[step])
        return [store.recording(number).id for store, number in places]

    def train_batch(self, step: int, batch: CtcBatch) -> Metrics:
        total = torch.zeros((), device=self.device)
        self._optimizer.set_step(step, self.steps)
        self._optimizer.zero_grad()
        for part in batch.parts:
            inputs, mask, frames, labels = (t.to(self.device, non_blocking=True) for t in part[:4])
            with torch.autocast(self.device.type, torch.bfloat16, self._bf16):
                scores = self.model(inputs, mask, frames).transpose(0, 1)
            # The lengths stay on the host, where the loss reads them.
            outputs = self.model.outputs(part.frames)
            loss = F.ctc_loss(scores, labels, outputs, part.lengths, BLANK, "sum")
            (loss / batch.characters).backward()
            total += loss.detach()
        norm = self._optimizer.step()
        features = self.model.features
        return {
            "loss": Mean(total, sum(len(part.labels) for part in batch.parts)),
            "gradient_norm": Mean(norm),
            "learning_rate": Mean(self.config.optimizer.rate(step, self.steps)),
            "padding": Mean(1 - batch.frames.mean() / batch.frames.max()),
            "audio_seconds": Mean(batch.frames.sum() * features.hop / features.sample_rate),
            "skipped": Mean(~norm.isfinite()),
            "time/communication": Mean(self._allreduces.time_waited()),
        }

    def evaluate(self) -> Metrics:
        cluster, store = self.context.cluster, self.context.valid
        if store is None:
            return {}
        with self._optimizer.ema_weights():
            rows = transcribe(self.model, store, range(cluster.rank, len(store), cluster.size))
        shown = [i * len(store) // _SAMPLES for i in range(_SAMPLES)]
        samples = {
            f"sample/{shown.index(number)}": f"{row['text']!r} was heard as {row['heard']!r}"
            for row in rows
            if (number := row["recording"]) in shown
        }
        return {**{name: Mean(*counts) for name, counts in totals(rows).items()}, **samples}

    def state(self) -> State:
        return to_state(self._tensors()) | self._facts()

    def restore(self, state: State) -> None:
        for name, value in self._facts().items():
            if name != "model" and state[name] != value:
                raise UserError(
                    f"The run was begun with the {name} {state[name]!r}, and not {value!r}. Give "
                    "a resume or a branch the same kind of stores and the same `vocabulary`, or "
                    "start a new run."
                )
        from_state(self._tensors(), state)

    def _facts(self) -> State:
        features, vocabulary = plain(self.model.features), self.model.vocabulary
        return {"model": plain(self.config.model), "features": features, "vocabulary": vocabulary}

    def _tensors(self) -> dict[str, Tensor]:
        own = {f"adamw/{key}": value for key, value in self._optimizer.tensors().items()}
        return self.model.state_dict(prefix="model/") | own
