"""The recogniser, and its buckets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    cli,
    logged,
    make_store,
    make_task,
    random_texts,
    saved,
    sets,
    spell,
    write_manifest,
)

from hvdac import Store
from hvdac.sampling.buckets import Buckets
from hvdac.scores.words import count_errors
from hvdac.tasks.ctc.config import Model
from hvdac.tasks.ctc.inputs import Features, mel_statistics
from hvdac.tasks.ctc.model import Recogniser
from hvdac.tasks.ctc.text import decode, frames_needed

pytestmark = pytest.mark.slow

SMALL = sets(model__width=32, model__layers=2, batch_size=8, optimizer__warmup=10, device="cpu")


def padding(lengths, batches):
    return 1 - sum(lengths[b].sum() for b in batches) / sum(
        len(b) * lengths[b].max() for b in batches
    )


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=200), st.integers(1, 40), st.integers(0))
def test_an_epoch_has_each_utterance_once_with_little_padding(lengths, size, seed):
    lengths = np.array(lengths)
    buckets = Buckets(lengths, size, seed)
    steps = range(buckets.steps_per_epoch, 2 * buckets.steps_per_epoch)
    batches = [buckets[step] for step in steps]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert padding(lengths, batches) < 0.15
    for batch in batches:
        assert len(batch) == 1 or len(batch) * lengths[batch].max() <= size * lengths.mean()
    assert Buckets(lengths, size, seed)[steps[-1]].tolist() == batches[-1].tolist()


def test_padding_on_real_speech(shared):
    lines = (shared / "manifests/speech.jsonl").read_text().splitlines()
    lengths = np.array([round(100 * json.loads(line)["duration"]) for line in lines])
    buckets = Buckets(lengths, 32, 0)
    assert buckets.steps_per_epoch < len(lengths) / 4
    assert padding(lengths, [buckets[step] for step in range(100)]) < 0.15


@pytest.mark.parametrize("context", [0, 2])
@pytest.mark.parametrize(
    "features", [Features("mel", 16000, 160, 3), Features("codes", 16000, 100, 3, 9)], ids=str
)
def test_padding_changes_no_result(features, context):
    torch.manual_seed(0)
    model = Recogniser(Model(8, 3, context), features, "ab")
    inputs, frames = torch.randint(9, (3, 40, 3)), torch.tensor([40, 19, 1])
    shown = (torch.arange(40) < frames[:, None])[:, :, None].expand(-1, -1, 3)
    together = model(inputs, shown, frames)
    for i, length in enumerate(frames):
        alone = model(inputs[i, None, :length], shown[i, None, :length], length[None])[0]
        assert len(alone) == model.outputs(length)
        torch.testing.assert_close(together[i, : len(alone)], alone)


def test_micro_batches_and_their_padding_change_no_gradient():
    sounds = [spell("abc")[: -200 * i] for i in range(1, 6)]
    store = make_store("store", write_manifest("in", ["abc"] * 5, sounds), mel=20)

    def gradient(*changes):
        task = make_task(store, "device=cpu", "precision=fp32", *changes, config="ctc")
        step = next(s for s in range(99) if len(set(task.batch(s).frames)) > 1)
        task.train_batch(step, task.batch(step))
        return torch.cat([parameter.grad.flatten() for parameter in task.model.parameters()])

    whole = gradient()
    assert (gradient("micro_batch=1") - whole).norm() < 1e-4 * whole.norm()


def test_text():
    assert decode([0, 2, 2, 0, 2, 1, 1, 3, 1], " ab") == "aa b"
    assert frames_needed("three") == 6
    assert count_errors("the cat", "he cats sat") == {"cer": (6, 7), "wer": (3, 2)}
    assert count_errors("a b", "") == {"cer": (3, 3), "wer": (2, 2)}


def test_the_statistics_of_two_stores_are_those_of_all_their_frames(words, corpus):
    stores = Store(words), Store(make_store("other", corpus / "high", mel=20))
    frames = np.concatenate([one.mel(number) for one in stores for number in range(len(one))])
    np.testing.assert_allclose(mel_statistics(stores), (frames.mean(0), frames.std(0)), atol=2e-3)


def test_it_learns_to_read_what_it_has_not_heard(words, capsys):
    unheard = make_store("unheard", write_manifest("more", random_texts(12, seed=1)), mel=20)
    stores = "--train", words, "--valid", unheard, "--test", unheard
    flags = *SMALL, *sets(optimizer__learning_rate=0.01), "--steps", 200, "--valid-every", 50
    assert "was heard as" in cli(capsys, "train", "ctc", *stores, "--out", "run", *flags).err
    best = min(line["valid/cer"] for line in logged("run"))
    assert best < 0.1 and [one.best for one in saved("run") if one.best is not None] == [
        round(best, 4)
    ]
    command = "evaluate", "run", unheard, "--checkpoint", "best"
    found = json.loads(cli(capsys, *command, "--json", "--csv", "heard.csv").out)
    assert found["cer"] == best == json.loads(Path("run/test.json").read_text())["cer"]
    assert len(Path("heard.csv").read_text().splitlines()) == 13
    assert f"{best:.2%}" in cli(capsys, *command).out
    cli(capsys, "report", "run")
    assert "another task" in cli(capsys, "export", "run", "--out", "w.pth", status=2).err


def test_the_speed_counts_every_batch_since_the_last_line(words, capsys):
    cli(capsys, "train", "ctc", "--train", words, "--out", "run", *SMALL, "--epochs", 1)
    (line,) = logged("run")
    seconds = line["audio_per_second"] * line["time/step"] * line["step"]
    assert seconds == pytest.approx(Store(words).column("mel_length").sum() / 100)


def test_it_trains_on_a_codecs_tokens_and_takes_no_others(weights, words, capsys):
    cli(capsys, "features", "tokenize", weights, words, "--out", "codes")
    flags = "--out", "run", *SMALL, "--steps", 40, "--log-every", 1
    cli(capsys, "train", "ctc", "--train", "codes", *flags)
    first, *_, last = (line["loss"] for line in logged("run"))
    assert last < first / 2
    assert json.loads(cli(capsys, "evaluate", "run", "codes", "--json").out)["recordings"] == 60
    assert "takes codes of the encoder" in cli(capsys, "evaluate", "run", words, status=2).err
    cli(capsys, "features", "tokenize", weights, words, "--out", "raw", "--keep-level")
    flags = "--train", "codes", "--test", "raw", "--out", "other"
    assert "with --keep-level" in cli(capsys, "train", "ctc", *flags, status=2).err
    assert not Path("other").exists()


def test_what_is_left_out_and_a_vocabulary_from_a_file(store, capsys):
    texts = ["AB", "cd" * 20, ""]
    mixed = make_store("mixed", write_manifest("in", texts, [spell("ab")] * 3), mel=20)

    def train(*more, store=mixed, status=0):
        flags = "--train", store, "--out", "run", "--steps", 1, *SMALL, *more
        return cli(capsys, "train", "ctc", *flags, status=status).err

    assert "neither log-mel frames nor codes" in train(store=store, status=2)
    for lines, message in (("a\nb", "has 'c'. Add it"), ("a\nbc", "line 2: 'bc' is not one")):
        Path("letters").write_text(lines)
        assert message in train("--set=vocabulary=letters", status=2)
    Path("letters").write_text("a\r\nb\r\nc\r\n\r\nd\r\né\r\n", "utf-16")
    said = train("--set=vocabulary=letters")
    assert "6 characters" in said and "1 too short for their text, 1 with no text" in said
    Path("letters").write_text("a\nb\nc\nd\ne")
    assert "begun with the vocabulary" in train("--set=vocabulary=letters", status=2)
