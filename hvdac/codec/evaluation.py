"""Scores a system on a store's recordings."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from hvdac.audio.loudness import loudness
from hvdac.audio.signals import as_mono
from hvdac.cluster.protocol import Cluster
from hvdac.codec.arrays import check_scale
from hvdac.codec.batching import SHORT_SECONDS, batches_of
from hvdac.codec.levels import StoredInput, gain_to
from hvdac.codec.systems import Coded, Decoded, Piece, System
from hvdac.codec.usage import bits_per_frame, count_codes, entropy
from hvdac.sampling.mix import rng_for
from hvdac.sampling.sampler import SCORING_LOUDNESS, Sampling
from hvdac.scores.alignment import find_delay, find_gain, overlap
from hvdac.scores.intervals import estimate, paired_difference
from hvdac.scores.languages import stated_language
from hvdac.scores.scorer import Row, Scorer, counted, is_silent, pieces
from hvdac.scores.table import need_stereo
from hvdac.scores.token_scorer import TokenScorer, counted_tokens
from hvdac.scores.tokens import TokenPiece
from hvdac.store.store import Store
from hvdac.util.console import Progress

_PAPERS_SECONDS = 10


def evaluate_system(
    system: System,
    store: Store,
    recordings: Sequence[int],
    scorer: Scorer,
    token_scorer: TokenScorer,
    cluster: Cluster,
    as_the_paper: bool,
) -> tuple[dict[str, Any], list[Row]]:
    """Returns the summary, and a row for each recording and each of the system's settings."""
    sizes, seconds = system.codebook_sizes, store.lengths[[*recordings]] / store.sample_rate
    # Ranks share out whole batches, so that not even the rounding depends on how many there are.
    batches = sorted(batches_of(seconds.tolist(), system.device), key=min)
    own = [[recordings[place] for place in one] for one in batches[cluster.rank :: cluster.size]]
    counts = np.zeros((len(store.groups), len(sizes), max(sizes, default=0)))
    rows: list[Row] = []
    tokens: list[tuple[int, TokenPiece]] = []

    def keep_codes(piece: Piece, coded: Coded, real: np.ndarray) -> None:
        if coded.codes is None:
            return
        group, place = store.group_numbers[piece.recording], (piece.recording, piece.start)
        counts[group] += count_codes(torch.from_numpy(coded.codes[None]), counts.shape[2]).numpy()
        if token_scorer.metrics:
            found = token_scorer.piece(coded.codes, coded.frame_rate, real, *place)
            tokens.append((piece.recording, found))

    with Progress("recordings", sum(map(len, own)), shown=cluster.rank == 0) as bar:
        for done, (recording, coded) in enumerate(_coded(system, store, own, as_the_paper), 1):
            rows += _score_recording(system, store, recording, coded, scorer, keep_codes)
            bar.update(done)
    rows = sorted(itertools.chain(*cluster.allgather(rows)), key=lambda row: row["recording"])
    counts = np.sum(cluster.allgather(counts), axis=0)
    tokens = sorted(itertools.chain(*cluster.allgather(tokens)), key=lambda pair: pair[0])
    by_codebook = _add_token_scores(rows, tokens, system, token_scorer)

    def summary(kept: int | None, group: str | None = None) -> dict[str, Any]:
        chosen = [r for r in rows if r["codebooks"] == kept and group in (None, r["group"])]
        found = _means(chosen, scorer) | {"bitrate_efficiency": None}
        if kept:
            used = counts.sum(0) if group is None else counts[list(store.groups).index(group)]
            strides = system.codebook_strides[:kept]
            bits = float((entropy(torch.from_numpy(used[:kept])) / torch.tensor(strides)).sum())
            found["bitrate_efficiency"] = bits / bits_per_frame(sizes[:kept], strides)
        return found

    groups = dict.fromkeys(row["group"] for row in rows)
    summaries = {
        kept: summary(kept) | {"groups": {group: summary(kept, group) for group in groups}}
        for kept in system.settings
    }
    by_codebooks = {str(kept): one for kept, one in summaries.items() if kept}
    return summaries[system.settings[-1]] | {
        "codebooks": by_codebooks,
        "by_codebook": by_codebook,
        "judges": scorer.judges | token_scorer.judges,
        "loudness": SCORING_LOUDNESS,
    }, rows


def differences(rows: Sequence[Row], others: Sequence[Row], metrics: Sequence[str]) -> Row:
    """Returns one system's paired differences from another, each at its highest bitrate."""
    highest = [[r for r in own if r["codebooks"] == own[-1]["codebooks"]] for own in (rows, others)]
    return {
        name: paired_difference(*([counted(row, name) for row in own] for own in highest))._asdict()
        for name in metrics
    }


def _add_token_scores(
    rows: Sequence[Row],
    tokens: Sequence[tuple[int, TokenPiece]],
    system: System,
    scorer: TokenScorer,
) -> dict[str, list[float | None]]:
    """Puts the scores of tokens into the rows, and returns those of each codebook by itself.

    `tokens` has the pieces in the order of their recordings' numbers.
    """
    owners, sizes = np.array([n for n, _ in tokens]), system.codebook_sizes[: system.settings[-1]]
    totals = scorer.totals([piece for _, piece in tokens], sizes, system.codebook_strides)
    for row, name in itertools.product(rows, scorer.metrics):
        own = slice(*owners.searchsorted([row["recording"], row["recording"] + 1]))
        found = counted_tokens(name, totals[name][own], row["codebooks"]) if totals else None
        row |= {name: found and found[0] / found[1], f"{name}_length": found[1] if found else 0}
    return {
        name: [total / count if count else None for total, count in own.sum(0).tolist()]
        for name, own in totals.items()
    }


class _Recording:
    """One recording's spans, and its audio as a system takes it."""

    def __init__(self, system: System, store: Store, number: int, as_the_paper: bool) -> None:
        self.number, self.known, self.as_the_paper = number, store.recording(number), as_the_paper
        self._channels, self._store = system.channels, store
        whole = pieces(0, self.known.length, store.sample_rate)
        self.spans = [_papers_excerpt(store, number)] if as_the_paper else whole
        self.inputs = {count: StoredInput(store, number, count, system.mono) for count in (1, 2)}
        self.gain = self.gain_for(system.channels, system.loudness)

    def gain_for(self, channels: int, target: float | None) -> float:
        if not self.as_the_paper:
            return self.inputs[channels].gain(target)
        samples = self.inputs[channels].audio(*self.spans[0])
        return gain_to(
            target, loudness(samples, self._store.sample_rate), float(np.abs(samples).max())
        )

    def piece(self, start: int, stop: int) -> Piece:
        samples = self.inputs[self._channels].audio(start, stop) * self.gain
        name = f"{self.known.id} in {self._store.path}"
        return Piece(check_scale(samples, name), self.gain, self.number, start)


def _coded(
    system: System, store: Store, batches: Iterable[Sequence[int]], as_the_paper: bool
) -> Iterator[tuple[_Recording, Iterable[tuple[Piece, Coded]]]]:
    """Yields each recording with its pieces and their results. A long one is a batch by itself."""
    rate, seconds = store.sample_rate, store.lengths / store.sample_rate
    for batch in batches:
        recordings = [_Recording(system, store, number, as_the_paper) for number in batch]
        if seconds[batch[0]] > SHORT_SECONDS:
            [one] = recordings
            yield one, ((x, system.code(x, rate)) for x in itertools.starmap(one.piece, one.spans))
            continue
        clips = [one.piece(*one.spans[0]) for one in recordings]
        for one, clip, coded in zip(recordings, clips, system.code_clips(clips, rate), strict=True):
            yield one, [(clip, coded)]


def _score_recording(
    system: System,
    store: Store,
    recording: _Recording,
    results: Iterable[tuple[Piece, Coded]],
    scorer: Scorer,
    keep_codes: Callable[[Piece, Coded, np.ndarray], None],
) -> Iterator[Row]:
    """Also gives `keep_codes` each piece, its result, and its original at the scores' level."""
    number, known, rate = recording.number, recording.known, store.sample_rate
    spans, inputs, as_the_paper = recording.spans, recording.inputs, recording.as_the_paper
    # The distances depend on the level, so every system is scored at one, whichever it codes at.
    gain, scoring_gain = recording.gain, recording.gain_for(1, SCORING_LOUDNESS)
    language = scorer.language(stated_language(store.metadata(number)))
    delays, gains = [], []  # of the pieces that are scored
    scored: dict[int | None, list[Row]] = {kept: [] for kept in system.settings}
    bits: dict[int | None, list[float | None]] = {kept: [] for kept in system.settings}
    for (start, stop), (piece, coded) in zip(spans, results, strict=True):
        stored = inputs[system.channels].audio(start, stop)
        keep_codes(piece, coded, stored * scoring_gain)
        for kept, spent in coded.bits.items():
            bits[kept].append(spent)
        if need_stereo(scorer.metrics):  # a mono system is compared with both channels too
            stored = inputs[2].audio(start, stop)
        if is_silent(stored, rate):
            continue
        real, factor = stored * scoring_gain, np.float32(scoring_gain / gain)
        best = coded.audio[system.settings[-1]] * factor  # which shows a delay most clearly
        delay, decibels, in_line = find_delay(best, real, rate), 0.0, None
        if isinstance(system, Decoded):  # whose maker may have levelled it, and kept its end
            decibels = find_gain(*overlap(best, real, delay), rate)
            factor *= np.float32(10 ** (-decibels / 20))
            later = system.code(piece._replace(start=max(start + delay, 0)), rate)
            in_line = later.audio[None] * factor
        delays.append(delay / rate)
        gains.append(decibels)
        for kept, fake in coded.audio.items():
            fake = fake * factor
            if as_the_paper:
                wanted, found = (loudness(as_mono(one), rate) for one in (real, fake))
                fake = fake * np.float32(10 ** ((wanted - found) / 20))
            scored[kept].append(scorer.score_piece(fake, real, rate, delay, language, in_line))
            language = scored[kept][-1]["language"]
    length = spans[-1][1] - spans[0][0]
    facts = {"recording": number, "id": known.id, "group": known.group, "seconds": length / rate}
    transcript = known.text if length == known.length else ""  # an excerpt lacks some of the words
    for kept in system.settings:
        spent = None if None in bits[kept] else sum(filter(None, bits[kept]))
        row = facts | {"codebooks": kept} | scorer.row(scored[kept], transcript)
        yield row | {"bits": spent, "delay_seconds": _median(delays), "gain_db": _median(gains)}


def _median(values: Sequence[float]) -> float:
    return statistics.median_low(values or [0.0])


def _papers_excerpt(store: Store, number: int) -> tuple[int, int]:
    """Returns the start and the end of a random excerpt, which is drawn again if it is quiet."""
    length = _PAPERS_SECONDS * store.sample_rate
    room = max(int(store.lengths[number]) - length, 0)
    for start in (
        rng_for(0, "test", number).integers(0, room, Sampling.tries, endpoint=True).tolist()
    ):
        samples = store.audio(number, start, start + length)
        if loudness(samples, store.sample_rate) > Sampling.min_loudness:
            break
    return start, start + len(samples)


def _means(rows: Sequence[Row], scorer: Scorer) -> dict[str, Any]:
    estimates = {name: estimate([counted(row, name) for row in rows]) for name in scorer.metrics}
    bitrate = None
    if rows[0]["bits"] is not None:
        bitrate = round(sum(row["bits"] for row in rows) / sum(row["seconds"] for row in rows), 6)
    delays, gains = ([r[key] for r in rows if r[key]] for key in ("delay_seconds", "gain_db"))
    found = {
        **{name: one.mean for name, one in estimates.items()},
        "intervals": {name: one.interval for name, one in estimates.items()},
        "originals": {
            name: estimate([counted(row, f"original_{name}") for row in rows]).mean
            for name in scorer.of_originals
        },
        "bitrate": bitrate,
        "recordings": len(rows),
        "delayed": len(delays),
        "delay_seconds": _median(delays),
        "relevelled": len(gains),
        "gain_db": _median(gains),
        "unscored": {name: sum(row[name] is None for row in rows) for name in scorer.metrics},
    }
    if "wer" in scorer.metrics:
        found["untranscribed"] = sum(not row["transcribed"] for row in rows)
    return found
