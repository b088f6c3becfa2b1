"""What a table's times mean is checked against its files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_store, speech, write

import hvdac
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


@pytest.mark.parametrize(
    ("names", "scale"),
    [("onset,offset", 1), ("start_s,end_s", 1), ("start_sample,end_sample", 16000)],
)
def test_other_names_for_the_times(names, scale):
    rows = [("talk.wav", 3 * n * scale, (3 * n + 2) * scale) for n in range(3)]
    store = Store(make_store("s", table(f"path,{names}", rows)))
    np.testing.assert_allclose(
        [store.audio(n) for n in range(3)], TALK.reshape(3, -1)[:, :32000], atol=1e-4
    )


def test_segments_whose_times_have_unknown_names_are_not_stored_whole():
    source = table(
        "path,t0,t1,text", [("talk.wav", 3 * n, 3 * n + 2, f"say {n}") for n in range(3)]
    )
    with pytest.raises(UserError, match="--column start=t0 --column end=t1"):
        make_store("s", source)
    cut = make_store("s", source, columns={"start": "t0", "end": "t1"})
    assert Store(cut).lengths.tolist() == [32000] * 3


def test_gigaspeechs_nested_segments_cut_a_folder():
    write("in/audio/POD1.wav", TALK)
    segments = [
        {"sid": f"S{n}", "begin_time": n, "end_time": n + 0.5, "text_tn": f"SAY {n}"}
        for n in (1, 4)
    ]
    audios = [{"aid": "POD1", "path": "audio/POD1.wav", "duration": 9, "segments": segments}]
    Path("in/GigaSpeech.json").write_text(
        json.dumps({"dataset": "GigaSpeech", "audios": audios}, indent=4)
    )
    store = Store(make_store("s", "in"))
    assert store.column("text").tolist() == ["SAY 1", "SAY 4"]
    np.testing.assert_allclose(store.audio(1), TALK[64000:72000], atol=1e-4)


def test_a_copy_of_a_corpus_keeps_the_segments_that_name_the_original():
    path = write("original/wav/talk.wav", TALK)
    row = {"audio_filepath": str(Path(path).absolute()), "offset": 1, "duration": 2, "text": "hi"}
    Path("original/manifest.json").write_text(json.dumps(row))
    shutil.copytree("original", "copy")
    assert Store(make_store("s", "copy")).recording(0)[2:5] == ("hi", "copy", 32000)
    write("copy/wav/talk.wav", TALK[::-1])
    with pytest.raises(UserError, match="label only audio elsewhere"):
        hvdac.extract("copy", "t", sample_rate=16000, strict=True)


def test_an_append_says_that_it_leaves_out_other_cuts_of_stored_audio():
    options = {"sample_rate": 16000, "append": True, "strict": True}
    for _ in range(2):
        hvdac.extract(
            table("path,start,end", [("talk.wav", 0, 6), ("talk.wav", 1, 2)]), "s", **options
        )
    for row in ("talk.wav", 4, 5), ("talk.wav", 0, 8):
        with pytest.raises(UserError, match="stored in other cuts"):
            hvdac.extract(table("path,start,end", [row]), "s", **options)


def test_a_speaker_after_the_text_is_not_taken_for_it():
    write("a.wav", TALK[:999]), write("b.wav", TALK[:888])
    Path("list.txt").write_text("a.wav|yes|0\nb.wav|no|1\n")
    with pytest.raises(UserError, match="the text may be in column 2 or 3"):
        make_store("s", "list.txt")
