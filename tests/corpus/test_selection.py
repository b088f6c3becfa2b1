"""--where, --max-hours and --split-by."""

import json
import operator
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, voice, write

from hvdac import Store, UserError
from hvdac.corpus.entries import Entry
from hvdac.corpus.selection import Selection, parse_where
from hvdac.workflows.extract import extract


@pytest.fixture
def table():
    """Recording n lasts (n + 1) / 10 seconds."""
    lines = ["path,text,speaker,score,language"]
    for n in range(12):
        write(f"{n}.wav", voice((n + 1) / 10, seed=n))
        lines.append(
            f"{n}.wav,{n},{n % 4:03},{n / 2 if n else ''},{['en', 'de', 'Old Norse'][n % 3]}"
        )
    Path("table.csv").write_text("\n".join(lines))
    return "table.csv"


def numbers(store):
    return [int(text) for text in store.column("text")]


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ("duration>=1.1", [10, 11]),
        ("score < 1.5", [1, 2]),  # the first has no score
        ("score == 2", [4]),
        ("Speaker = 001 AND duration < 1", [1, 5]),
        (["language = 'Old Norse'", "text != 2"], [5, 8, 11]),
        ('language not in (en, "Old Norse")', [1, 4, 7, 10]),
    ],
)
def test_where(table, where, wanted, capsys):
    assert numbers(extract(table, "store", sample_rate=16000, where=where)) == wanted
    assert f"--where left out: {12 - len(wanted)}" in capsys.readouterr().err


def test_a_limit_counts_what_passes(table):
    assert numbers(extract(table, "s", sample_rate=16000, where="language=de", limit=2)) == [1, 4]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("__import__('os').mkdir('sprung')", "cannot be read"),
        ("score > 1 or score < 0", "cannot be read"),
        ("score => 1", "cannot be read"),
        ("score > high", "needs a number"),
        ("language > 1", "the language of 0.wav is 'en'"),
        ("scor > 1", "no column `scor`. Its other columns are: speaker, score, language"),
        ("speaker = 1", "No recording is left"),  # the speaker is called 001
    ],
)
def test_a_wrong_condition_is_explained(table, where, message):
    with pytest.raises(UserError, match=message):
        extract(table, "store", sample_rate=16000, where=where)
    assert not Path("sprung").exists() and not Path("store/store.json").exists()


SIGNS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "=": "eq", "==": "eq", "!=": "ne"}
NUMBERS = st.integers(-3, 3) | st.floats(-3, 3)


@given(NUMBERS, st.sampled_from(list(SIGNS)), NUMBERS, st.booleans())
def test_numbers_compare_as_numbers_whether_or_not_they_are_text(cell, sign, value, as_text):
    metadata = json.dumps({"x": str(cell) if as_text else cell})
    entry = Entry("a", "a", "a", "g", "s", 1, 1, metadata=metadata)
    found = Selection(parse_where(f"x{sign}{value}")).passes(entry)
    assert found == getattr(operator, SIGNS[sign])(cell, value)


@given(st.lists(st.sampled_from([*"x1<=!\"'(), ", " and ", " in ", "not"])).map("".join))
def test_no_text_crashes_the_parser(text):
    try:
        assert all(condition.values for condition in parse_where(text))
    except UserError as error:
        assert "--where" in str(error)


@pytest.mark.parametrize("fraction", [0.001, 0.4, 0.999])
def test_a_speaker_stays_on_one_side(table, fraction):
    settings = {"sample_rate": 16000, "valid_fraction": fraction, "split_by": "speaker"}
    train, valid = extract(table, "store", **settings), Store("store-valid")
    assert sorted(numbers(train) + numbers(valid)) == list(range(12))
    assert not set(train.column("speaker")) & set(valid.column("speaker"))


def test_a_split_needs_its_column_and_its_fraction(table):
    with pytest.raises(UserError, match="Give --valid-fraction"):
        extract(table, "store", sample_rate=16000, split_by="speaker")
    with pytest.raises(UserError, match=r"0\.wav has no score"):
        extract(table, "store", sample_rate=16000, split_by="score", valid_fraction=0.5)


def test_max_hours_caps_each_group_whoever_builds_it(capsys):
    for n in range(12):  # two to a shard
        write(f"long/{n:02}.wav", np.tile(voice(1, 48000, seed=n), 6), 48000)
    write("short/a.wav", voice(1))
    command = ["features", "extract", "long", "short", "--sample-rate", 16000, "--mel", 4]
    for workers in (1, 3):
        cli(capsys, *command, "--max-hours", 20 / 3600, "--workers", workers, "--out", workers)
    store = Store("1")
    assert list(store.column("id")) == ["00.wav", "01.wav", "02.wav", "a.wav"]
    assert store.header == Store("3").header and len(list(Path("1").glob("shard-*"))) == 3
    frames = np.concatenate([store.mel(n) for n in range(4)], dtype=float)
    np.testing.assert_allclose(store.header["mel"]["mean"], frames.mean(0), rtol=1e-9)


def test_a_limit_counts_what_passes_a_condition_on_the_duration(table):
    store = extract(table, "s", sample_rate=16000, where="duration > 0.65", limit=4)
    assert numbers(store) == [6, 7, 8, 9]
