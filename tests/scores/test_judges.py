"""The scores that a pretrained model gives, on real speech, and the confidence intervals."""

import difflib
import itertools
import json
import shutil

import numpy as np
import pytest
import scipy.stats
import soundfile
import torch
from support import cli, make_store, voice, write

import hvdac
from hvdac import Store
from hvdac.scores import judges
from hvdac.scores.intervals import estimate, paired_difference
from hvdac.scores.labels import Labeller
from hvdac.workflows.score import _scorer

pytestmark = pytest.mark.slow

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(judges, "cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def utterance(shared):
    """The path of the first FLAC recording of 2 to 4 seconds, and its transcript."""
    for line in (shared / "manifests/speech.jsonl").read_text().splitlines():
        row = json.loads(line)
        path = shared / "manifests" / row["audio_filepath"]
        if path.suffix == ".flac" and 2 < soundfile.info(path).duration < 4:
            return path, row["text"]


def noise_like(samples):
    return np.random.default_rng(0).normal(0, samples.std(), len(samples)).astype(np.float32)


@pytest.mark.parametrize("recogniser", [WHISPER, WAV2VEC2])
def test_a_recogniser_hears_which_words_are_kept(recogniser, utterance, monkeypatch):
    real, rate = soundfile.read(utterance[0], dtype="float32")
    half = np.where(np.arange(len(real)) < len(real) / 2, real, 0)
    options = {"metrics": ["wer"], "recogniser": recogniser}
    written = utterance[1].title() + "!"
    cut = hvdac.score(half, real, rate, transcript=written, **options)
    assert cut["original_wer"] + 0.25 < cut["wer"] < 0.9 and 0.2 < cut["cer"] < 0.8
    assert cut["original_wer"] < 0.35 and cut["reference"].islower()

    heard, hear = [], judges.Transcriber._hear
    monkeypatch.setattr(
        judges.Transcriber, "_hear", lambda *a, **k: heard.append(a) or hear(*a, **k)
    )
    same = hvdac.score(real, real, rate, **options)
    assert (same["wer"], same["original_wer"], same["transcribed"]) == (0, None, False)
    assert len(heard) == 1  # the original's words came from the cache

    judge = _scorer(("wer", "cer"), recogniser, None)._recogniser
    written = "Mr. Smith didn\N{RIGHT SINGLE QUOTATION MARK}t pay $25 at the old corner café."
    assert judge.is_english("The café", "en") and judge.is_english(written, "en")
    assert not judge.is_english("Привет, world", "en")
    spoken = "mister smith did not pay $25 at the old corner cafe"
    assert judge.normalised(written, "en", True) == spoken


def test_evaluate_names_the_recogniser_and_the_originals_rate(utterance, capsys):
    shutil.copy(utterance[0], "a.flac")
    with open("words.jsonl", "w") as file:
        json.dump({"audio_filepath": "a.flac", "text": utterance[1]}, file)
    command = "evaluate", "opus:24", make_store("store", "words.jsonl"), "--metric", "wer"
    found = json.loads(cli(capsys, *command, "--recogniser", WAV2VEC2, "--json").out)
    assert found["judges"] == {"recogniser": WAV2VEC2} and found["untranscribed"] == 0
    assert found["wer"] == pytest.approx(found["originals"]["wer"], abs=0.2)
    assert "cannot be loaded" in cli(capsys, *command, "--recogniser", "store", status=2).err


def test_speakers_and_quality(shared):
    paths = sorted((shared / "audio/valid/librispeech-train-clean").glob("*.flac"))
    first, second = (soundfile.read(path, dtype="float32")[0][16000:] for path in paths[:2])
    real, later, other = first[:48000], first[48000:96000], second[:48000]

    def similarity(fake):
        return hvdac.score(fake, real, 16000, metrics=["speaker_similarity"])["speaker_similarity"]

    assert similarity(real) == pytest.approx(1, abs=1e-4)
    assert similarity(later) > similarity(other) + 0.1
    noisy = hvdac.score(real + noise_like(real), real, 16000, metrics=["dnsmos", "visqol_speech"])
    assert 1 <= noisy["dnsmos"] < noisy["original_dnsmos"] - 0.5 < 4
    clean = hvdac.score(real, real, 16000, metrics=["visqol_speech"])
    assert 1 <= noisy["visqol_speech"] < clean["visqol_speech"] - 1


@pytest.mark.parametrize("value", [0, -1])
def test_silence_is_unscored_even_with_an_offset(value, capsys):
    write("quiet/muted.wav", np.full(32000, value, np.int16))
    found = json.loads(cli(capsys, "evaluate", "opus:6", make_store("s", "quiet"), "--json").out)
    assert set(found["unscored"].values()) == {1} and found["pesq"] is found["visqol"] is None


def test_a_reconstruction_that_is_silent_gets_the_lowest_scores():
    found = hvdac.score(0 * voice(1), voice(1), 16000, metrics=["pesq", "si_sdr", "stoi"])
    assert found == {"pesq": 1, "si_sdr": -60, "stoi": pytest.approx(0, abs=0.1)}


def test_a_pair_that_cannot_be_scored_is_refused():
    with pytest.raises(hvdac.UserError, match="Cut or pad"):
        hvdac.score(voice(1), voice(2), 16000)
    with pytest.raises(hvdac.UserError, match="no metric 'snr'"):
        hvdac.score(voice(1), voice(1), 16000, metrics=["snr"])


def test_the_intervals_are_scipys():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    counted = [[(value, 1) for value in values] for values in (first, second)]
    wanted = scipy.stats.ttest_1samp(first, 0).confidence_interval()
    assert estimate([*counted[0], None]).interval == pytest.approx(list(wanted))
    wanted = scipy.stats.ttest_rel(first, second).confidence_interval()
    found = paired_difference([*counted[0], (7, 1)], [*counted[1], None])
    assert found.interval == pytest.approx(list(wanted))
    assert estimate([(3, 2)]) == (1.5, None)


def test_an_error_rates_interval_holds_the_true_rate_19_times_in_20():
    random, held = np.random.default_rng(0), 0
    for _ in range(400):
        words = random.integers(5, 40, 50)
        errors = random.binomial(words, random.beta(4, 16, 50))
        low, high = estimate(list(zip(errors, words, strict=True))).interval
        held += low < 0.2 < high
    assert 0.91 < held / 400 < 0.98


def test_a_recogniser_labels_the_frames_if_no_track_does(utterance):
    shutil.copy(utterance[0], "a.flac")
    store = Store(make_store("store", "a.flac"))
    labeller = Labeller(store, None, WHISPER, torch.device("cpu"))
    assert labeller.source == f"{WAV2VEC2}, so the frames are model-labelled"
    labels, times = labeller(store.audio(0), 0, 0)
    names = labeller._recogniser._processor.tokenizer.convert_ids_to_tokens(labels.clip(0).tolist())
    spelt = "".join(name for name, _ in itertools.groupby(names) if len(name) == 1)
    assert difflib.SequenceMatcher(None, spelt, utterance[1].upper().replace(" ", "")).ratio() > 0.8
    assert np.diff(times) == pytest.approx(0.02, rel=0.02) and 0.4 < (labels >= 0).mean() < 1
