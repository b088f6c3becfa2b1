"""What a table's times mean is checked against its files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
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


def strictly(source):
    return hvdac.extract(source, "strict", sample_rate=16000, workers=1, strict=True)


def call(rows, channels=2):
    """Writes a file whose channels differ, and a table of it. Returns the channels."""
    sides = np.stack([np.roll(TALK, 999 * n) for n in range(channels)])
    write("d/call.wav", sides.T)
    Path("d/metadata.csv").write_text("\n".join(["file_name,start,end,channel,text", *rows]))
    return sides


@pytest.mark.parametrize("names", ["01", "12", "AB", ("0.0", "1.0")])
def test_a_channel_column_chooses_each_rows_side_of_a_call(names):
    sides = call([f"call.wav,1,3,{name},side {n}" for n, name in enumerate(names)])
    store = strictly("d")
    assert store.column("id").tolist() == ["call.wav@1.000#0", "call.wav@1.000#1"]
    np.testing.assert_allclose([store.audio(0), store.audio(1)], sides[:, 16000:48000], atol=1e-4)


def test_a_channel_column_that_could_mean_two_things_is_refused_or_only_kept():
    sides = call(["call.wav,1,3,1,one", "call.wav,1,3,2,two"], channels=4)
    with pytest.raises(UserError, match=r"from 0 or from 1.*--column channel=channel"):
        make_store("s", "d")
    store = Store(make_store("s", "d", columns={"channel": "channel"}))
    np.testing.assert_allclose(store.audio(1), sides[2, 16000:48000], atol=1e-4)
    call(["call.wav,1,3,2,one", "call.wav,4,6,2,two"])  # which counts the channels
    assert Store(make_store("t", "d")).column("channel").tolist() == [-1, -1]


@pytest.mark.parametrize(("scale", "seconds"), [(1, 9), (1000, 9), (1, 2)])
def test_times_beside_embedded_audio_cut_it_unless_it_is_the_clip(scale, seconds):
    data = write("a.wav", TALK[: 16000 * seconds]).read_bytes()
    rows = [{"audio": data, "start": 3 * n * scale, "end": (3 * n + 2) * scale} for n in range(3)]
    rows.append({"audio": data, "start": 0, "end": seconds * scale})  # all of it
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "t.parquet")
    unit = {"time_unit": "milliseconds"} if scale > 1 else {}
    store = Store(make_store("s", "t.parquet", **unit))
    for n in range(3):
        start = 48000 * n * (seconds == 9)
        np.testing.assert_allclose(store.audio(n), TALK[start : start + 32000], atol=1e-4)


def test_of_two_manifests_that_cut_the_same_audio_the_finer_is_used():
    write("d/talk.wav", TALK)
    for name, times in {"a": [(0, 6)], "b": [(0.5, 2), (3, 2)], "c": [(6, 3)]}.items():
        rows = [{"audio_filepath": "talk.wav", "offset": x, "duration": y} for x, y in times]
        Path(f"d/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert Store(make_store("s", "d")).column("offset").tolist() == [0.5, 3, 6]
    with pytest.raises(UserError, match=r"a\.jsonl: it cuts audio that another"):
        strictly("d")


def test_a_manifest_for_each_speaker_keeps_what_both_say_at_once():
    write("d/talk.wav", TALK)
    for name, times in {"a": [(0, 3), (6, 1), (8, 1)], "b": [(1, 0.5), (3, 3)]}.items():
        rows = [{"audio_filepath": "talk.wav", "offset": x, "duration": y} for x, y in times]
        Path(f"d/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert strictly("d").column("offset").tolist() == [0, 1, 3, 6, 8]


def test_a_manifest_with_the_right_paths_beats_one_that_fits_by_name():
    write("d/0.wav", TALK)
    Path("d/test.csv").write_text("file_name,text\n/data/test/0.wav,another\n")
    Path("d/train.csv").write_text("file_name,text\n0.wav,its own\n")
    assert Store(make_store("s", "d")).recording(0).text == "its own"


@pytest.mark.parametrize("form", ["{}/audio {}/metadata.csv", "{} {}.csv", "a/{} b/{}.parquet"])
def test_archives_with_members_of_the_same_name_keep_their_own_tables(form):
    for seconds, part in enumerate(["test", "train"], 1):
        archive, labels = (Path("d", name) for name in form.format(part, part).split())
        write(f"{part}/0.wav", TALK[: 16000 * seconds])
        shutil.make_archive(archive.absolute(), "tar", part)
        labels.parent.mkdir(exist_ok=True)
        rows = pyarrow.table({"file_name": ["0.wav"], "text": [part]})
        (pyarrow.csv.write_csv if labels.suffix == ".csv" else pyarrow.parquet.write_table)(
            rows, labels
        )
    store = strictly("d")
    assert store.column("text").tolist() == ["test", "train"]
    assert store.lengths.tolist() == [16000, 32000]
