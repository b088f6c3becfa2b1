"""Every system is scored at one level, in line with its original, and rightly in any script."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_store, speech, write

import hvdac
from hvdac.codec import systems
from hvdac.scores import judges
from hvdac.scores.alignment import find_delay
from hvdac.scores.languages import language_code
from hvdac.scores.scorer import Scorer
from hvdac.scores.words import count_errors, evenly_vowelled, plain_text
from hvdac.torchkit.spectra import InvertibleStft


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(judges, "cache_folder", lambda: tmp_path / "cache")


def shifted(samples, delay):
    return np.pad(samples, (delay, 0)) if delay >= 0 else samples[-delay:]


def test_a_model_is_coded_at_its_own_level_and_scored_at_the_common_one(weights, monkeypatch):
    write("in/a.wav", 0.3 * speech(1))
    saved, store, given = torch.load(weights), make_store("store", "in"), []

    def flawed(self, pieces, rate):  # whose result is the same at any level
        [piece] = pieces
        given.append(piece.samples.std())
        return [systems.Coded({3: piece.samples * (1 + 0.3 * speech(1, seed=1))}, {3: 1})]

    monkeypatch.setattr(systems.Neural, "code_clips", flawed)
    monkeypatch.setattr("hvdac.codec.evaluation.entropy", lambda counts: counts.sum(1))
    for name, rule in {"a.pth": -20, "b.pth": -34, "c.pth": (-36, -10)}.items():
        torch.save(saved | {"metadata": saved["metadata"] | {"hvdac": {"loudness": rule}}}, name)
    metrics = ["mel_distance", "stft_distance"]
    found = hvdac.evaluate(["a.pth", "b.pth", "c.pth"], store, metrics=metrics, codebooks=[3])
    first, *others = ([one[name] for name in metrics] for one in found["models"].values())
    assert others == [pytest.approx(first, rel=1e-4)] * 2 and first[0] > 0.05
    assert 20 * np.log10(given[0] / given[1]) == pytest.approx(14, abs=0.1)
    assert given[2] == pytest.approx(0.3 * speech(1).std(), rel=1e-3)


@pytest.mark.parametrize("delay", [960, 1, 7000, -500])
def test_late_or_early_copies_are_aligned_and_the_delay_is_reported(delay, capsys):
    for seed in range(2):
        write(f"in/{seed}.wav", speech(2, seed))
        write(f"theirs/{seed}.wav", shifted(speech(2, seed), delay))
    command = "evaluate", "decoded:theirs", make_store("store", "in"), "--metric", "si_sdr"
    found = json.loads(cli(capsys, *command, "--metric", "stoi", "--json").out)
    assert found["si_sdr"] > 80 and found["stoi"] > 0.999
    assert (found["delay_seconds"], found["delayed"]) == (delay / 16000, 2)
    assert f"{delay / 16:.1f} ms" in cli(capsys, *command).out
    fake = np.pad(shifted(speech(2), delay), (0, 500))[:32000]
    with pytest.warns(UserWarning, match=f"{delay / 16:.1f} ms"):
        assert hvdac.score(fake, speech(2), 16000, metrics=["si_sdr"])["si_sdr"] > 80


@given(st.integers(0, 999), st.integers(-4000, 4000), st.sampled_from([-1, 0.1, 1]))
def test_a_delay_is_found_under_noise_and_none_is_invented(seed, delay, gain):
    real = speech(1.5, seed)
    noise = np.random.default_rng(seed).normal(0, real.std(), len(real)).astype(np.float32)
    fake = gain * (np.roll(real, delay) + 0.2 * noise)
    assert find_delay(fake, real, 16000) == delay
    for unshifted in (noise, 0 * real, real + 3 * noise):
        assert find_delay(unshifted, real, 16000) == 0


def test_a_small_delay_is_found_under_loud_noise_and_one_out_of_reach_is_not_guessed():
    real = speech(4)
    noise = np.random.default_rng(0).normal(0, real.std(), len(real)).astype(np.float32)
    assert find_delay(np.roll(real, 40) + noise, real, 16000) == 40
    assert find_delay(np.roll(real, 15000), real, 16000) == 15000
    assert find_delay(shifted(real, 16400)[: len(real)], real, 16000) == 0


@pytest.mark.parametrize("decibels", [-12, 6])
def test_a_copy_at_another_level_is_scored_at_the_common_one_and_the_gain_is_reported(
    decibels, capsys
):
    write("in/a.wav", 0.3 * speech(2), subtype="FLOAT")
    write("theirs/a.wav", shifted(0.3 * speech(2), 800) * 10 ** (decibels / 20), subtype="FLOAT")
    command = "evaluate", "decoded:theirs", make_store("store", "in"), "--metric", "mel_distance"
    found = json.loads(cli(capsys, *command, "--json").out)
    assert found["mel_distance"] < 0.05 and found["relevelled"] == 1
    assert f"{decibels:+.1f} dB" in cli(capsys, *command).out


def test_a_pairs_score_does_not_depend_on_its_level():
    def distance(gain, **options):
        pair = gain * speech(1) * (1 + 0.3 * speech(1, seed=1)), gain * speech(1)
        return hvdac.score(*pair, 16000, metrics=["stft_distance"], **options)["stft_distance"]

    assert distance(0.01) == pytest.approx(distance(1), rel=1e-3)
    assert distance(0.01, keep_level=True) < 0.9 * distance(1)


def test_the_recogniser_hears_the_end_of_a_late_copy(monkeypatch):
    class Listener:
        def __init__(self, *_):
            self.language_for = self.is_english = lambda *_, **__: None
            self.hear_original = lambda *_: ("a", None)
            self.hear = lambda samples, *_: heard.append(samples) or "a"
            self.normalised = lambda text, *_: text

    heard = []
    monkeypatch.setattr(judges, "Transcriber", Listener)
    write("in/a.wav", speech(2))
    write("theirs/a.wav", shifted(speech(2), 8000))
    hvdac.evaluate("decoded:theirs", make_store("store", "in"), metrics=["wer"])
    assert np.corrcoef(heard[0], speech(2))[0, 1] > 0.999


@pytest.mark.parametrize("delay", [0, 640, -1600])
def test_the_delay_of_a_codec_that_keeps_no_phase_is_found_by_its_envelope(delay):
    real, stft = speech(3), InvertibleStft(160, 4)
    fake = stft.griffin_lim(stft(torch.from_numpy(real)[None]).abs(), 8)[0].numpy()
    assert find_delay(np.roll(fake, delay), real, 16000) == pytest.approx(
        delay, abs=64 * bool(delay)
    )


def test_a_reconstruction_that_is_not_finite_gets_the_lowest_score():
    scorer = Scorer(["si_sdr"], "", torch.device("cpu"))
    assert scorer.score_piece(np.nan * speech(1), speech(1), 16000, 0, None)["si_sdr"] == -60


@pytest.mark.parametrize(
    ("written", "heard", "words", "characters"),
    [
        ("मेरा बेटा अच्छा गाता है।", "मेरी बेटी अच्छी गाती है", (4, 5), (4, 23)),
        ("அவன் வந்தான்", "அவள் வந்தாள்", (2, 2), (2, 12)),
        ("今天天气很好。", "今天 天汽 很好", (1, 6), (1, 6)),
        ("我用 iPhone 打电话", "我用iphone打电话", (0, 6), (0, 11)),
        ("がっこうへ行く", "かっこうへ行く", (1, 7), (1, 7)),
        ("ข้าว ดี", "ข่าวดี", (1, 4), (1, 6)),
        ("나는 학교에 간다", "나는 학교에 갔다", (1, 3), (1, 9)),
        ("كَتَبَ الولد", "كُتُبَ الـولد", (1, 2), (2, 12)),
        ("Schön, die Maße! [Lachen]", "schon die Masse", (2, 3), (3, 14)),
        ("Vie\u0302\u0323t Nam ma\u0301", "việt nam mà", (1, 3), (1, 11)),
        ("İyi GÜNLER", "iyi günler", (0, 2), (0, 10)),
        ("كَتَبَ الوَلَدُ", "كتب الولد", (0, 2), (0, 9)),
        ("שָׁלוֹם", "שלום", (0, 1), (0, 4)),
        ("يك كتاب", "یک کتاب", (0, 2), (0, 7)),
        ("şi ţara", "și țara", (0, 2), (0, 7)),
        ("п\u02bcять днів", "п\u2019ять дня", (1, 2), (2, 10)),
        ("شُكْرًا لَكَ يَا صَدِيقِي", "شكراً لك يا صديقي", (0, 4), (0, 16)),
        ("他说\u2018你好\u2019吗", "他说'你好'吗", (0, 5), (0, 5)),
        ("er kam (endlich) an", "er kam an", (1, 4), (8, 17)),
    ],
)
def test_errors_are_counted_in_every_script(written, heard, words, characters):
    texts = evenly_vowelled(plain_text(written), plain_text(heard))
    assert count_errors(*texts) == {"wer": words, "cer": characters}


def test_a_language_is_known_by_any_of_its_names():
    assert {*map(language_code, ["hi", "HI", "hin", "hi-IN", "hin_Deva", " Hindi"])} == {"hi"}
    assert [*map(language_code, ["zh-CN", "nb_no", "haw", "klingon"])] == ["zh", "no", "haw", None]


def always_hearing(heard):
    """Saves a CTC model that hears the same in everything."""
    import transformers

    Path("judge").mkdir()
    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4, heard: 5}
    Path("judge/vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.Wav2Vec2CTCTokenizer("judge/vocab.json")
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained("judge")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 6}
    config = transformers.Wav2Vec2Config(**sizes, intermediate_size=16, conv_dim=[4] * 7)
    model = transformers.Wav2Vec2ForCTC(config)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.eye(6)[5]
    model.save_pretrained("judge")
    return "judge"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("written", "heard", "rate"),
    [
        ("मेरा बेटा अच्छा गाता है", "मेरी बेटी अच्छी गाती है", 0.8),
        ("es ist schon da", "es ist schön da", 0.25),
    ],
)
def test_evaluate_counts_a_wrong_vowel(written, heard, rate):
    write("in/a.wav", speech(1))
    Path("in/metadata.csv").write_text(f"file_name,text\na.wav,{written}\n")
    options = {"metrics": ["wer"], "recogniser": always_hearing(heard)}
    assert hvdac.evaluate("decoded:in", make_store("store", "in"), **options)["wer"] == rate


@pytest.mark.slow
def test_whisper_is_told_the_language_that_is_known(capsys, monkeypatch):
    from transformers import WhisperForConditionalGeneration as Whisper

    told, guesses = [], []

    def generate(self, features, language, **_):
        told.append(language.strip("<|>"))
        return torch.tensor([[1000]])

    def guess(self, features):
        guesses.append("<|de|>" if not guesses else "<|fr|>")
        return [self.generation_config.lang_to_id[guesses[-1]]]

    monkeypatch.setattr(Whisper, "generate", generate)
    monkeypatch.setattr(Whisper, "detect_language", guess)
    for seed, seconds in enumerate([0.5, 21]):  # the second is scored in two pieces
        write(f"in/{seed}.wav", speech(seconds, seed))
    Path("in/metadata.csv").write_text("file_name,text,language\n0.wav,a,Hindi\n1.wav,b,\n")
    command = "evaluate", "decoded:in", make_store("store", "in"), "--metric", "wer"
    command += "--recogniser", "openai/whisper-tiny"
    cli(capsys, *command, "--csv", "rows.csv")
    assert told == ["hi"] * 2 + ["de"] * 4 and len(guesses) == 1
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert [row["language"] for row in rows] == ["hi", "de"]
    cli(capsys, *command, "--language", "ta")
    assert told[6:] == ["ta"] * 6  # the originals too, whose cached words were of another language
    assert "'klingon'" in cli(capsys, *command, "--language", "klingon", status=2).err


def test_no_delay_is_found_in_real_speech_from_opus_or_griffin_lim(shared):
    stft = InvertibleStft(160, 4)
    for path in sorted((shared / "audio/valid").rglob("*.flac"))[:4]:
        real = soundfile.read(path, 64000, dtype="float32")[0]
        rebuilt = stft.griffin_lim(stft(torch.from_numpy(real)[None]).abs(), 4)[0].numpy()
        for fake in (
            rebuilt,
            systems.Opus("6").code(systems.Piece(real, 1, 0, 0), 16000).audio[None],
        ):
            assert find_delay(fake, real, 16000) == 0
            assert find_delay(np.roll(fake, 960), real, 16000) == pytest.approx(960, abs=64)
