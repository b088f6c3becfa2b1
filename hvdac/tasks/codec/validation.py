"""What a run measures of the codec on its validation clips."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hvdac.cluster.protocol import Cluster
from hvdac.codec.inference import at_bitrates, device_of, usual_codebooks
from hvdac.codec.trained import full_precision
from hvdac.codec.usage import count_codes, strides_of, usage_metrics
from hvdac.engine.task import Audio, Mean, Metrics
from hvdac.models.interfaces import Codec
from hvdac.sampling.sampler import Clips
from hvdac.scores.scorer import Scorer, choose_metrics, counted, is_silent
from hvdac.scores.signals import stereo_error
from hvdac.scores.spectral import LONGEST_WINDOW, mel_distance
from hvdac.scores.table import DEFAULT_RECOGNISER, OF_TOKENS
from hvdac.scores.token_scorer import TokenScorer, counted_tokens
from hvdac.scores.tokens import TokenPiece
from hvdac.store.store import Store
from hvdac.tasks.codec.config import CodecConfig
from hvdac.torchkit.device import cudnn_flag
from hvdac.util.errors import UserError

_PREVIEWS = 3  # clips that are logged for listening
_AT_ALL_BITRATES = 8  # clips; each lower bitrate costs one more pass of the decoder


class Validation:
    """Scores this rank's share of a store's clips, with the codec's first so many `codebooks`.

    It computes in fp32, as an export does, whatever the training's precision.
    """

    def __init__(
        self, config: CodecConfig, codec: Codec, codebooks: int, store: Store, cluster: Cluster
    ) -> None:
        self._codec, self._cluster, self._score = codec, cluster, config.score
        self._sizes, self._from_codes = codec.codebook_sizes[:codebooks], config.from_codes.track
        keep_level = bool(self._from_codes and config.data.loudness_range)  # as in the track
        self.clips = Clips(store, config.data, LONGEST_WINDOW, config.is_stereo(), keep_level)
        self.clip_names = [store.recording(i).id for i in self.clips.recordings[:_PREVIEWS]]
        self._codes: dict[int, Tensor] = {}  # of each clip, if the encoder is frozen
        self._scorer, self._has_scored = None, False
        metrics, recogniser, device = [config.score], config.recogniser, device_of(codec)
        self._token_scorer = TokenScorer(metrics, store, config.labels, recogniser, device)
        if config.score in OF_TOKENS and not self._sizes:
            raise UserError(
                f"The score is {config.score}, but a VAE has no tokens. Choose another."
            )
        if config.score not in ("mel_distance", *OF_TOKENS):
            metrics = choose_metrics(metrics)[0]
            self._scorer = Scorer(metrics, recogniser or DEFAULT_RECOGNISER, device)

    def __call__(self) -> Metrics:
        codec, clips, cluster, sizes = self._codec, self.clips, self._cluster, self._sizes
        rate, settings = codec.output_rate, usual_codebooks(codec, len(sizes))
        counts = torch.zeros(len(sizes), max(sizes, default=0))
        scores: dict[str, list[Mean]] = defaultdict(list)
        sounds, tokens = {}, {}
        for number in range(cluster.rank, len(clips), cluster.size):
            clip, is_compared = clips[number], number < _AT_ALL_BITRATES and bool(sizes)
            wanted = settings if is_compared else settings[-1:]
            fakes, codes = self._reconstructed(number, clip, wanted)
            if sizes:
                counts += count_codes(codes.cpu(), counts.shape[1])
            gain, best = np.float32(clips.scoring_gain(clip)), fakes[settings[-1]]
            for kept, fake in fakes.items():
                real, own = (
                    torch.from_numpy(gain * x).to(codes.device)[None] for x in (clip, fake)
                )
                distance = Mean(mel_distance(own, real, rate)[0])
                if kept == settings[-1]:
                    scores["mel_distance"].append(distance)
                if is_compared:
                    scores[f"mel_distance_with/{kept}"].append(distance)
            for name, mean in self._other_scores(gain * best, gain * clip).items():
                scores[name].append(mean)
            if self._token_scorer.metrics:
                own_codes = codes[0].cpu().numpy(), codec.sample_rate / codec.hop_length
                tokens[number] = self._token_scorer.piece(
                    *own_codes, gain * clip, *clips.place(number)
                )
            if number < _PREVIEWS:
                sounds[f"original/{number}"] = Audio(clip.T, rate)
                sounds[f"reconstruction/{number}"] = Audio(best.T, rate)
        counts = torch.from_numpy(np.sum(cluster.allgather(counts.numpy()), axis=0))
        strides = strides_of(codec)[: len(sizes)]
        usage = usage_metrics(counts, torch.tensor(sizes), torch.tensor(strides))
        means = {name: Mean(*map(sum, zip(*own, strict=True))) for name, own in scores.items()}
        if self._token_scorer.metrics:
            means |= self._token_score(tokens)
        if not any(cluster.allgather(self._score in means)):
            means[self._score] = self._without_a_score()
        self._has_scored = True
        return {**means, **{name: Mean(value) for name, value in usage.items()}, **sounds}

    def _reconstructed(
        self, number: int, clip: np.ndarray, settings: Sequence[int | None]
    ) -> tuple[dict[int | None, np.ndarray], Tensor]:
        codec, known = self._codec, self._codes.get(number)
        # Clips differ in length, and benchmarking cuDNN for each would cost more than it saves.
        with full_precision(codec), cudnn_flag("benchmark", False):
            fakes, codes = at_bitrates(codec, clip, codec.output_rate, settings, known)
        codes = codes[:, : len(self._sizes) or None]
        if self._from_codes:
            self._codes[number] = codes
        return fakes, codes

    def _other_scores(self, fake: np.ndarray, real: np.ndarray) -> dict[str, Mean]:
        """Returns a clip's scores beside the mel distance. One that is silent or short has none."""
        rate, found = self._codec.output_rate, {}
        if self._codec.audio_channels == 2 and not math.isnan(
            error := stereo_error(fake, real, rate)
        ):
            found["stereo_error"] = Mean(error)
        if self._scorer and not is_silent(real, rate):
            row = self._scorer.row([self._scorer.score_piece(fake, real, rate, 0, None)], "")
            if total := counted(row, self._score):
                found[self._score] = Mean(*total)
        return found

    def _token_score(self, own: dict[int, TokenPiece]) -> dict[str, Mean]:
        """Returns the score of all ranks' pieces, which each gives by the numbers of its clips."""
        pieces = ChainMap(*self._cluster.allgather(own))
        in_order, strides = [pieces[n] for n in sorted(pieces)], strides_of(self._codec)
        totals = self._token_scorer.totals(in_order, self._sizes, strides)[self._score]
        found = counted_tokens(self._score, totals, len(self._sizes))
        return {self._score: Mean(found[0] / found[1])} if found else {}

    def _without_a_score(self) -> Mean:
        """Refuses clips that cannot be scored. Later it is the model's fault, and makes no best."""
        if not self._has_scored:
            raise UserError(
                f"No validation clip has a {self._score}: they may be too short, or not speech. "
                "Rank the checkpoints by another score, as in --set score=mel_distance."
            )
        return Mean(math.nan)
