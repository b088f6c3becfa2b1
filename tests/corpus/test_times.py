"""What a table's times mean is checked against its files."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_store, speech, write

from hvdac import Store, UserError
from hvdac.corpus.listing import Corpus
from hvdac.corpus.recipe import Group, Recipe

TALK = speech(9)


def table(header, rows):
    write("talk.wav", TALK)
    Path("m.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return "m.csv"


@pytest.mark.parametrize("scale", [1, 16000], ids=["seconds", "samples, as SpeechBrain's"])
def test_an_end_beats_the_duration_of_the_whole_file(scale, capsys):
    rows = [(9.0, "talk.wav", 3 * n * scale, 3 * (n + 1) * scale) for n in range(3)]
    extract = "features", "extract", table("duration,wav,start,stop", rows), "--strict"
    said = cli(capsys, *extract, "--sample-rate", 16000, "--out", "s", "--workers", 1).err
    assert ("the times are in samples" in said) == (scale > 1)
    store = Store("s")
    assert store.recording(1).id == "talk.wav@3.000"
    np.testing.assert_allclose([store.audio(n) for n in range(3)], TALK.reshape(3, -1), atol=1e-4)


def test_times_that_fit_in_two_units_or_in_none_are_refused_with_the_flag():
    both = table("path,start,end", [("talk.wav", 0, 3000), ("talk.wav", 3000, 8000)])
    with pytest.raises(UserError, match=r"as milliseconds or as samples.*--time-unit"):
        make_store("s", both)
    assert Store(make_store("s", both, time_unit="milliseconds")).lengths.tolist() == [48000, 80000]
    neither = table("path,start,end", [("talk.wav", 100.5, 103), ("talk.wav", 200.5, 203)])
    with pytest.raises(UserError, match="--column start= --column end="):
        make_store("t", neither)


def test_one_row_past_the_end_changes_the_meaning_of_no_other():
    rows = [("talk.wav", start, start + 2) for start in (0, 3, 6, 6000)]
    assert Store(make_store("s", table("path,start,end", rows))).lengths.tolist() == [32000] * 3


def test_a_lone_start_may_be_a_place_in_a_video():
    source = table("file_name,start_time", [("talk.wav", 4)])
    with pytest.raises(UserError, match=r"--column start= .*--column start=start_time"):
        make_store("s", source)
    for name, seconds in (("", 9), ("start_time", 5)):
        store = Store(make_store(f"s{seconds}", source, columns={"start": name}))
        assert store.lengths.tolist() == [16000 * seconds]


@given(
    st.lists(
        st.tuples(st.integers(0, 50), st.integers(5, 40)), min_size=1, max_size=8, unique=True
    ),
    st.sampled_from([0.1, 100, 1600]),
)
def test_segments_in_any_unit_are_read_rightly_or_refused(tenths, scale):
    rows = [("talk.wav", start * scale, (start + length) * scale) for start, length in tenths]
    recipe = Recipe(16000, {"a": Group([table("path,start,end", rows)])})
    try:
        found = sorted((one.offset, one.duration) for one in Corpus(recipe, Path()).entries())
    except UserError as error:
        assert scale > 1 and "--time-unit" in str(error)
    else:
        np.testing.assert_allclose(found, np.array(sorted(tenths)) / 10, atol=1e-6)


def test_samples_count_at_the_rate_that_is_decoded():
    """FFmpeg says that any Opus file has 48 kHz."""
    write("talk.opus", TALK, format="OGG", subtype="OPUS")
    Path("m.csv").write_text("wav,start,stop\ntalk.opus,48000,96000\n")
    found = Store(make_store("s", "m.csv")).recording(0)
    assert (found.offset, found.length) == (3, 48000)


def test_padded_clips_are_not_cut_again():
    starts = 0.2, 0.25, 20, 60
    for number in range(4):
        write(f"in/{number}.wav", TALK[number : 52800 + number])
    rows = "".join(f"{n}.wav,{start},{start + 3},3.3\n" for n, start in enumerate(starts))
    Path("in/metadata.csv").write_text(f"file_name,start,end,duration\n{rows}")
    assert Store(make_store("s", "in")).lengths.tolist() == [52800] * 4
