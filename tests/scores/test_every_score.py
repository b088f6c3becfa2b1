"""What every score in the table must do. A new row is tested with no change here."""

import math

import numpy as np
import pytest
from support import cli, speech, voice

import hvdac
from hvdac.scores.table import OF_TOKENS, SCORES
from hvdac.scores.tokens import TokenPiece

RATE = 16000
# The scores of words need a real voice, which test_judges.py gives them.
OF_SIGNALS = [
    pytest.param(name, marks=[pytest.mark.slow] * bool(score.needs))
    for name, score in SCORES.items()
    if score.kind not in ("words", "tokens")
]


def original(name):
    samples = speech(3)
    return np.stack([samples, 0.2 * samples]) if SCORES[name].kind == "stereo" else samples


@pytest.mark.parametrize("name", OF_SIGNALS)
def test_a_score_repeats_and_puts_a_noisy_copy_behind_a_clean_one(name):
    real = original(name)
    noise = np.random.default_rng(0).normal(size=real.shape).astype(np.float32)
    clean, again, noisy = (
        hvdac.score(real + size * noise, real, RATE, metrics=[name])[name]
        for size in (1e-4, 1e-4, 0.1)
    )
    assert clean == pytest.approx(again, rel=1e-12) and math.isfinite(clean) and clean != noisy
    if SCORES[name].kind != "no reference":  # to which a buzz is no cleaner than noise
        assert (clean < noisy) == SCORES[name].lower_is_better


@pytest.mark.parametrize("name", OF_SIGNALS)
@pytest.mark.parametrize("fault", [0, np.nan], ids=["silent", "not finite"])
def test_a_broken_model_is_scored_and_not_left_out(name, fault):
    from hvdac.scores.scorer import Scorer

    real, score = original(name), SCORES[name]
    scorer = Scorer([name], "", "cpu")
    broken = scorer.score_piece(fault * real, real, RATE, 0, None)[name]
    assert math.isfinite(broken)
    if score.kind != "no reference":
        assert (
            scorer.score_piece(real, real, RATE, 0, None)[name] < broken
        ) == score.lower_is_better


@pytest.mark.parametrize("name", [one for one in OF_SIGNALS if not SCORES[one.values[0]].judge])
@pytest.mark.parametrize("samples", [np.zeros(1), voice(0.01), np.zeros(RATE)], ids=len)
def test_what_cannot_be_scored_is_nan_and_no_error(name, samples):
    samples, score = samples.astype(np.float32), SCORES[name]
    pair = [samples] if score.kind == "no reference" else [samples + 0.01, samples]
    found = score.load()(*pair, RATE)
    assert math.isnan(found) or (samples.any() and math.isfinite(found))


@pytest.mark.parametrize("name", OF_TOKENS)
def test_a_score_of_tokens_puts_random_ones_behind_those_that_follow_the_labels(name):
    random, times, score = np.random.default_rng(0), np.arange(0.5, 200), SCORES[name]
    labels = random.integers(8, size=(5, 50)).repeat(4, 1)

    def scored(codes):
        pieces = [TokenPiece(x[None], 1, 200, y, times) for x, y in zip(codes, labels, strict=True)]
        total, count = score.load()(pieces, 0, 8, 1).sum(0)
        return total / count

    assert (scored(labels) < scored(random.integers(8, size=(5, 200)))) == score.lower_is_better
    with pytest.raises(hvdac.UserError, match=r"hvdac\.evaluate"):
        hvdac.score(speech(1), speech(1), RATE, metrics=[name])


def test_the_help_names_every_score(capsys):
    said = "".join(cli(capsys, "evaluate", "--help").out.split())
    assert "|".join(SCORES) in said
