"""Transcripts and other columns, in the layouts in which corpora are shipped."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import cli, make_store, voice, write

from hvdac import Store, UserError, tokenize
from hvdac.corpus.notes import COUNTED
from hvdac.store.index import notes_of
from hvdac.workflows.extract import extract

TALK = voice(4)


def rows(source, **settings):
    store = extract(source, "store", sample_rate=16000, overwrite=True, **settings)
    found = map(store.recording, range(len(store)))
    return [(one.text, one.length, store.metadata(n)) for n, one in enumerate(found)]


def test_librispeech():
    for number in range(2):
        write(f"dev/84/121/84-121-000{number}.flac", TALK)
    Path("dev/84/121/84-121.trans.txt").write_text("84-121-0001 IT'S \"TWO\n84-121-0000 ONE\n")
    labels = {"speaker": "84", "chapter": "121"}
    assert rows("dev") == [("ONE", 64000, labels), ("IT'S \"TWO", 64000, labels)]


@pytest.mark.parametrize("source", ["lj", "lj/metadata.csv"])
def test_ljspeech(source):
    write("lj/wavs/LJ1.wav", TALK)
    write("lj/wavs/LJ2.wav", TALK)
    Path("lj/metadata.csv").write_text('LJ1|"Open, 1|"Open, one\nLJ2|audio, 2|audio, two\n')
    assert [row[0] for row in rows(source)] == ['"Open, one', "audio, two"]
    assert [row[0] for row in rows(source, columns={"text": "raw_text"})] == [
        '"Open, 1',
        "audio, 2",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,transcription,Speaker ID\nx/a.wav,one,007\n"),
        ("metadata.jsonl", '{"file_name": "x/a.wav", "transcription": "one", "speaker_id": "007"}'),
    ],
)
def test_a_hugging_face_folder(name, text, capsys):
    write("hf/train/x/a.wav", TALK)
    write("hf/train/x/b.wav", TALK)
    Path("hf/train", name).write_text(text)
    assert rows("hf") == [("one", 64000, {"speaker_id": "007"}), ("", 64000, {})]
    said = capsys.readouterr().err
    assert "text from `transcription`" in said and "1 audio files are in none" in said
    assert list(Store("store").column("id")) == ["train/x/a.wav", "train/x/b.wav"]


def test_a_table_of_something_else_does_not_stand_in_the_way(capsys):
    write("in/a.wav", TALK)
    Path("in/metadata.csv").write_text("path,text\na.wav,one,two\n")
    assert rows("in") == [("", 64000, {})]
    assert "metadata.csv: it is not used: line 2: 3 cells" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["lists", "lists/train.tsv"])
def test_fairseq(source):
    write("audio/a.flac", TALK)
    write("audio/b.flac", TALK[:8000])
    Path("lists").mkdir()
    Path("lists/train.tsv").write_text(f"{Path('audio').resolve()}\na.flac\t64000\nb.flac\t8000\n")
    Path("lists/train.wrd").write_text("ONE\nTWO\n")
    assert rows(source) == [("ONE", 64000, {}), ("TWO", 8000, {})]
    Path("lists/train.wrd").write_text("ONE\n")
    with pytest.raises(UserError, match="differ in length"):
        rows("lists/train.tsv")


@pytest.fixture
def cuts():
    import lhotse

    write("corpus/audio/talk.wav", np.stack([TALK, TALK[::-1]], 1))
    recording = lhotse.Recording.from_file("corpus/audio/talk.wav")
    supervisions = [
        lhotse.SupervisionSegment(
            f"s.{n}", "talk", 2 * n + 0.5, 1, n, f"text {n}", "en", f"p{n}", custom={"snr": 9.5}
        )
        for n in range(2)
    ]
    whole = lhotse.CutSet.from_manifests(
        lhotse.RecordingSet([recording]), lhotse.SupervisionSet(supervisions)
    )
    return whole.trim_to_supervisions(keep_overlapping=False).to_eager()


@pytest.mark.parametrize("source", ["corpus", "corpus/lists", "corpus/lists/cuts.jsonl.gz", "shar"])
def test_what_lhotse_writes(cuts, source):
    Path("corpus/lists").mkdir()
    cuts.to_file("corpus/lists/cuts.jsonl.gz")
    Path("shar").mkdir()
    cuts.to_shar("shar", {"recording": "flac"}, shard_size=1)
    assert rows(source, strict=True) == [
        (f"text {n}", 16000, {"speaker": f"p{n}", "language": "en", "snr": 9.5}) for n in range(2)
    ]
    for number, cut in enumerate(cuts):
        np.testing.assert_allclose(Store("store").audio(number), cut.load_audio()[0], atol=1e-4)


def test_a_cut_has_the_words_only_of_the_supervisions_within_it():
    import lhotse

    recording = lhotse.Recording.from_file(write("talk.wav", TALK))
    said = [(0.2, 1.0, "ann", "first"), (1.5, 2.4, "bob", "across the border")]
    supervisions = [
        lhotse.SupervisionSegment(text, recording.id, start, seconds, speaker=who, text=text)
        for start, seconds, who, text in said
    ]
    whole = lhotse.MonoCut("cut", 0, 4, 0, supervisions, recording=recording)
    whole.cut_into_windows(2).to_file("cuts.jsonl")
    assert rows("cuts.jsonl") == [
        ("first", 32000, {"speaker": "ann"}),
        ("", 32000, {"speaker": "bob"}),
    ]


def test_a_cut_that_is_in_no_file_is_refused(cuts):
    for changed, message in (cuts.pad(3), "MixedCut"), (cuts.perturb_speed(1.1), "apply Speed"):
        changed.to_file("cuts.jsonl")
        with pytest.raises(UserError, match=f"line 1: .*{message}"):
            rows("cuts.jsonl")


def test_other_names_for_the_columns(capsys):
    write("talk.wav", TALK)
    Path("a.csv").write_text("path,start,end,transcription,speaker\ntalk.wav,0:00:02,3.5,two,s2\n")
    assert rows("a.csv") == [("two", 24000, {"speaker": "s2"})]
    np.testing.assert_allclose(Store("store").audio(0), TALK[32000:56000], atol=1e-4)
    used = "text from `transcription`; start from `start`; end from `end`; other columns kept: `sp"
    assert used in capsys.readouterr().err

    Path("b.csv").write_text("Clip,t0,t1,said,start\ntalk.wav,2,3.5,two,soon\n")
    flags = [f"--column={pair}" for pair in ("path=Clip", "start=t0", "end=t1", "text=said")]
    command = ["features", "extract", "b.csv", "--sample-rate", 16000, "--out", "b", *flags]
    cli(capsys, *command)
    assert Store("b").header["digest"] == Store("store").header["digest"]
    assert "no column `sayd`" in cli(capsys, *command, "--column=text=sayd", status=2).err


def test_columns_follow_into_a_token_store(weights):
    write("talk.wav", np.stack([TALK[:800], TALK[800:1600]], 1))
    for speaker in ("ann", "bob"):
        Path("a.jsonl").write_text(json.dumps({"path": "talk.wav", "speaker": speaker, "mos": 4.5}))
        rows("a.jsonl", channels="keep")
        codes = tokenize(weights, "store", "codes", overwrite=True)
        assert codes.metadata(0) == {"speaker": speaker, "mos": 4.5}
    assert codes.column("mos").tolist() == [4.5] and codes.header["channels"] == "mix"


def test_times_within_the_source_of_a_clip_do_not_cut_it():
    write("talk.wav", TALK)
    Path("a.csv").write_text("path,begin_time,end_time\ntalk.wav,1.5,5.5\ntalk.wav,300,304\n")
    assert [row[1] for row in rows("a.csv")] == [64000, 64000]
    assert "already cut" in notes_of(Store("store"), "warnings")[0][1]


@pytest.mark.parametrize(
    ("times", "length"),
    [
        ({"duration": 1.5}, 24000),
        ({"duration": 3.95}, 64000),
        ({"offset": 1, "duration": 0}, 48000),
    ],
)
def test_nemos_durations(times, length):
    write("talk.wav", TALK)
    Path("a.json").write_text(json.dumps({"audio_filepath": "talk.wav"} | times))
    assert rows("a.json") == [("", length, {})]


def test_paths_from_the_working_directory_or_the_root():
    write("audio/a.wav", np.stack([TALK, TALK[::-1]], 1))
    Path("data").mkdir()
    Path("data/wav.scp").write_text("r audio/a.wav\n")
    Path("data/segments").write_text("s r 0 1 1\n")
    Path("data/utt2spk").write_text("s ann\n")
    assert rows("data") == [("", 16000, {"speaker": "ann"})]
    np.testing.assert_allclose(Store("store").audio(0), TALK[::-1][:16000], atol=1e-4)
    Path("data/list.csv").write_text("path,loudness\na.wav,-3\n,-4\n")
    assert rows("data/list.csv", root="audio") == [("", 64000, {"loudness": "-3"})]
    assert notes_of(Store("store"), "skipped")[0][1] == "line 3 has no path"


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("a.jsonl.gz", "", '{"path": "a.wav"}'), ("a.csv.gz", "path", "a.wav"), ("a.gz", "", "a.wav")],
)
def test_a_manifest_is_streamed(name, header, row):
    write("a.wav", TALK[:100])
    million = gzip.compress(f"{row}\n".encode() * 1_000_000)
    Path(name).write_bytes(gzip.compress(f"{header}\n".encode()) + 50 * million)
    tracemalloc.start()
    make_store("store", name, limit=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(Store("store")) == 10 and peak < 5e6


def test_lhotses_recordings_and_supervisions():
    import lhotse

    write("audio/talk.wav", np.stack([TALK, TALK[::-1]], 1))
    recordings = [lhotse.Recording.from_file(write("audio/quiet.wav", TALK[:800]))]
    recordings.append(lhotse.Recording.from_file("audio/talk.wav"))
    said = [
        lhotse.SupervisionSegment(f"s{n}", "talk", 2 * n, 1.5, n, f"text {n}") for n in range(2)
    ]
    Path("lists").mkdir()
    lhotse.RecordingSet(recordings).to_file("lists/c_recordings_dev.jsonl.gz")
    lhotse.SupervisionSet(said).to_file("lists/c_supervisions_dev.jsonl.gz")
    for source in ("lists", *Path("lists").iterdir()):
        found = rows(source, strict=True)
        assert found == [("", 800, {}), ("text 0", 24000, {}), ("text 1", 24000, {})]
        np.testing.assert_allclose(Store("store").audio(2), TALK[::-1][32000:56000], atol=1e-4)
    Path("lists/c_recordings_dev.jsonl.gz").unlink()
    with pytest.raises(UserError, match=r"Lhotse's supervisions, but c_recordings_dev"):
        rows("lists/c_supervisions_dev.jsonl.gz")


def test_a_shar_keeps_the_cuts_of_a_recording_on_one_side_and_names_what_it_lacks():
    import lhotse

    recordings = [
        lhotse.Recording.from_file(write(f"{n}.wav", voice(0.3, seed=n))) for n in range(9)
    ]
    cuts = lhotse.CutSet.from_manifests(lhotse.RecordingSet(recordings)).cut_into_windows(0.1)
    Path("shar").mkdir()
    cuts.to_shar("shar", {"recording": "wav"}, shard_size=4)
    train = extract("shar", "c", sample_rate=16000, valid_fraction=0.4, strict=True)
    sides = [{Path(key).name[0] for key in one.column("id")} for one in (train, Store("c-valid"))]
    assert len(sides[0]) + len(sides[1]) == 9 and all(sides)
    Path("shar/recording.000001.tar").unlink()
    with pytest.raises(UserError, match=r"cuts\.000001\.jsonl\.gz: it looks like labels"):
        rows("shar", strict=True)


@pytest.mark.parametrize(
    ("text", "flag", "found"),
    [
        ("a.wav|7|so it begins\nb.wav|9|and ends", None, ("and ends", {"speaker": "9"})),
        ("a.wav|so it begins|ann\nb.wav|and ends|bob", None, ("and ends", {"speaker": "bob"})),
        ("a.wav|ann|ZH|你好\nb.wav|ann|ZH|再见", None, ("再见", {"speaker": "ann", "3": "ZH"})),
        (
            "a.wav|so it begins|il pleut ici\nb.wav|and ends|oh la la",
            "2",
            ("and ends", {"3": "oh la la"}),
        ),
        ("path,text,sentence\na.wav,,one\nb.wav,,two", None, ("two", {})),
        ("path,text,words\na.wav,a.txt,one\nb.wav,b.txt,two", None, ("two", {"text": "b.txt"})),
        ("path,text\na.wav,txt/a.txt\nb.wav,txt/b.txt", "", ("", {"text": "txt/b.txt"})),
        (
            "path,text,transcript\na.wav,Who?,one\nb.wav,Why?,two",
            "transcript",
            ("two", {"text": "Why?"}),
        ),
        ("path,text,sentence\na.wav,One!,one\nb.wav,Two!,two", None, ("Two!", {"sentence": "two"})),
    ],
)
def test_the_text_column_is_checked_against_what_it_holds(text, flag, found):
    write("a.wav", TALK[:100]), write("b.wav", TALK[:200])
    Path("m.csv").write_text(text)
    if flag is not None:
        with pytest.raises(UserError, match=r"m\.csv: .*--column text="):
            rows("m.csv")
    assert rows("m.csv", columns=None if flag is None else {"text": flag})[1][::2] == found


def test_files_of_one_stem_get_their_own_labels_and_no_neighbours():
    for number, name in enumerate(["a.flac", "a.wav", "s1/x.wav", "s2/y.wav", "wavs/a.wav"], 1):
        write(f"in/{name}", TALK[:number])
    Path("in/metadata.csv").write_text("file_name,text\na.wav,2\nwavs/a.wav,5\na.flac,1\n")
    Path("in/s1/x.txt").write_text("3")
    Path("in/s1/y.txt").write_text("of a recording that has gone")
    assert [row[:2] for row in rows("in")] == [("1", 1), ("2", 2), ("3", 3), ("", 4), ("5", 5)]
    assert [note[::2] for note in notes_of(Store("store"), "warnings")] == [
        (str(Path("in/s1/y.txt").absolute()), "unused labels")
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("events.csv", "filename,start,end,event\ntalk.wav,1,2,dog\n"),
        ("said.txt", '( talk "as Festvox has it" )\n'),
        ("talk.TextGrid", "File type = ooTextFile"),
        ("talk.txt", "0.0\t1.5\tas Audacity\n1.5\t3\thas it\n"),
    ],
)
def test_labels_that_are_not_used_are_named(name, text):
    write("in/talk.wav", TALK)
    Path("in/README.txt").write_text("This is talk.wav.")
    Path("in", name).write_text(text)
    with pytest.raises(UserError, match=f"{name}: .*--strict"):
        rows("in", strict=True)
    assert rows("in") == [("", 64000, {})]
    assert [Path(note.path).name for note in notes_of(Store("store"), "warnings")] == [name]


def test_the_summary_accounts_for_every_file_and_row(capsys):
    for n in range(6):
        write(f"in/{n}.wav", voice(1, seed=n))
    write("outside.wav", TALK)
    Path("in/cover.jpg").touch()
    names = "0 1 1 2 3 4 ../outside gone".split()
    table = "".join(f"{name}.wav,said {name},{'ann' if name < '2' else ''}\n" for name in names)
    Path("in/metadata.csv").write_text(f"file_name,text,speaker\n{table}")
    flags = "--where", "text != 'said 2'", "--max-hours", 3.5 / 3600, "--workers", 1
    said = cli(capsys, "features", "extract", "in", "--sample-rate=16000", "--out=s", *flags).err
    assert "3 recordings have a text, and 2 have a speaker" in said and "by 'ann': 'said 0'" in said
    found = json.loads(cli(capsys, "features", "info", "s", "--json").out)
    counts = {key: found[key] for key in ("items", *COUNTED) if found[key]}
    ones = dict.fromkeys(["filtered", "repeated", "outside", "label_files", "not_audio"], 1)
    assert counts == {"items": 3, "capped": 3} | ones
