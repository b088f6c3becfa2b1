"""The scores of tokens, on cases whose answers are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import MICRO, cli, logged, make_store, write

import hvdac
from hvdac import UserError
from hvdac.scores.intervals import estimate
from hvdac.scores.labels import spread
from hvdac.scores.tokens import TokenPiece, pnmi, token_bits


def in_runs(random, size, shape, run=4):
    """Random numbers, each of which lasts some frames, as phones and their tokens do."""
    return random.integers(size, size=(shape[0], shape[1] // run)).repeat(run, 1)


def pieces(tokens, labels=None, rate=50):
    """The labels are at 50 Hz."""
    labels = np.zeros((len(tokens), 0)) if labels is None else labels
    times = (np.arange(labels.shape[1]) + 0.5) / 50
    pairs = zip(tokens, labels, strict=True)
    return [TokenPiece(x[None], rate, len(x) / rate, y, times) for x, y in pairs]


def scored(function, given, size, stride=1):
    return estimate(function(given, 0, size, stride).tolist())


def entropy(*shares):
    return -sum(share * np.log2(share) for share in shares)


def test_pnmi_is_the_share_of_the_labels_entropy_that_the_tokens_tell():
    random = np.random.default_rng(0)
    labels = in_runs(random, 16, (40, 2000))
    assert scored(pnmi, pieces(labels + 7, labels), 32).mean == pytest.approx(1)
    assert scored(pnmi, pieces(labels // 4, labels), 4).mean == pytest.approx(0.5, abs=0.005)
    for tokens, rate in ((labels[:, ::4], 12.5), (labels.repeat(3, 1), 150)):
        assert scored(pnmi, pieces(tokens, labels, rate), 16).mean == pytest.approx(1)
    noisy = np.where(random.random(labels.shape) < 0.5, labels, in_runs(random, 16, labels.shape))
    low, high = scored(pnmi, pieces(noisy, labels), 16).interval
    assert low < 1 - entropy(17 / 32, *[1 / 32] * 15) / 4 < high < low + 0.02


@pytest.mark.parametrize("run", [4, 5], ids=["changing with the labels", "out of step"])
def test_random_tokens_have_no_pnmi_even_in_a_small_sample(run):
    """Uncorrected, these two minutes of a codebook of 1,024 would score about 0.8."""
    for seed in range(10):
        random = np.random.default_rng(seed)
        tokens, labels = in_runs(random, 1024, (14, 400)), in_runs(random, 30, (14, 400), run)
        assert abs(scored(pnmi, pieces(tokens, labels), 1024).mean) < 0.002


def test_a_larger_codebook_that_says_no_more_is_not_flattered():
    random = np.random.default_rng(0)
    labels = in_runs(random, 16, (14, 400))
    found = [
        scored(
            pnmi, pieces(labels // 4 + 4 * in_runs(random, size // 4, labels.shape), labels), size
        )
        for size in (4, 64, 1024)
    ]
    assert 0.5 > found[0].mean > found[1].mean > found[2].mean > found[2].interval[0] > 0


def test_token_bits_are_the_entropy_rate_of_a_markov_chain():
    random = np.random.default_rng(0)
    chain = random.choice([1, 5, 9], (40, 1000), p=[0.7, 0.2, 0.1]).cumsum(1) % 16
    wanted = 50 * entropy(0.7, 0.2, 0.1)
    assert scored(token_bits, pieces(chain), 16).mean == pytest.approx(wanted, rel=0.01)
    strided = scored(token_bits, pieces(chain.repeat(2, 1)), 16, stride=2)
    assert strided.mean == pytest.approx(wanted / 2, rel=0.01)


@pytest.mark.parametrize("count", [1, 14])
def test_random_tokens_take_their_nominal_bits_even_in_a_small_sample(count):
    tokens = np.random.default_rng(0).integers(1024, size=(count, 400))
    assert scored(token_bits, pieces(tokens), 1024).mean == pytest.approx(500, rel=0.005)


def test_a_letter_labels_the_frames_near_it():
    letters = np.array([-1] * 4 + [3, -1, -1, 5] + [-1] * 4)
    assert spread(letters, 0.04 * np.arange(12)).tolist() == [-1, -1, *[3] * 4, *[5] * 4, -1, -1]


class Signs(hvdac.Codec):
    """Its first codebook is each frame's sign, and its second is constant."""

    Config, scalable = hvdac.DAC.Config, True
    hop_length, codebook_sizes = 160, (2, 2)

    def forward(self, audio, draws):
        return hvdac.CodecOutput(audio * self.gain, self.encode(audio))

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))

    def encode(self, audio):
        signs = (audio.unflatten(2, (-1, 160)).mean(3) > 0).long()
        return torch.cat([signs, 0 * signs], 1)

    def decode(self, codes):
        return (0.2 * codes[:, :1] - 0.1).repeat_interleave(160, 2)


def test_evaluate_and_a_run_score_tokens_against_a_track_of_labels(capsys):
    signs = np.random.default_rng(0).integers(2, size=(6, 150))
    for number, own in enumerate(signs):
        write(f"in/{number}.wav", (0.2 * own - 0.1).repeat(160))
    hvdac.add_track(make_store("s", "in"), "signs", lambda n: signs[n].repeat(2), hop=80)
    changes = [f"model.type={__name__}:Signs", "phases.reconstruction=null"]
    changes += ["data.valid_seconds=0.5", "data.loudness_range=[-30,-20]"]
    settings = {"train": "s", "valid": "s", "steps": 1, "score": "pnmi", "labels": "signs"}
    hvdac.train(MICRO, out="run", overrides=changes, **settings)
    # A clip starts within a frame, so some of its frames straddle two signs.
    assert 0.3 < logged("run")[-1]["valid/pnmi"] <= 1
    command = "evaluate", "run", "opus:6", "s", "--metric=pnmi", "--metric=token_bits"
    said = cli(capsys, *command, "--labels=signs", "--json", "--save", "--plot=a.png").out
    found, opus = json.loads(said)["models"].values()
    assert found["by_codebook"]["pnmi"] == pytest.approx([1, 0]) and opus["pnmi"] is None
    assert found["pnmi"] == pytest.approx(1) and found["intervals"]["token_bits"]
    assert found["token_bits"] == pytest.approx(100, abs=1)  # the second codebook takes none
    cli(capsys, "report", "run")
    assert "s pnmi: 1.000, 0.000" in Path("run/report.html").read_text()
    hvdac.add_track("s", "floats", lambda n: signs[n] / 2, hop=160)
    with pytest.raises(UserError, match=r"floats of s holds no labels"):
        hvdac.evaluate("run", "s", metrics=["pnmi"], labels="floats")
