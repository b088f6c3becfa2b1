"""Corpora in tar, zip and Parquet files."""

import datetime
import decimal
import gzip
import io
import json
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from support import HVDAC, cli, make_store, mpirun, run, voice, write

from hvdac import Store, UserError
from hvdac.corpus.sources import archives
from hvdac.store.index import notes_of
from hvdac.workflows.extract import extract


def clip(number, seconds=0.25):
    return np.round(voice(seconds, pitch=100 + number, seed=number) * 32768) / 32768


def packed(number, seconds=0.25, kind="WAV"):
    data = io.BytesIO()
    soundfile.write(data, (clip(number, seconds) * 32768).astype(np.int16), 16000, format=kind)
    return data.getvalue()


def samples(numbers, seconds=0.25):
    """The members of a WebDataset."""
    for number in numbers:
        yield f"{number:03}.wav", packed(number, seconds)
        yield (
            f"{number:03}.json",
            json.dumps({"text": f"t{number}", "speaker": number % 5}).encode(),
        )


def pack(path, members):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
            for name, data in members:
                archive.writestr(name, data)
    elif path.suffix == ".parquet":
        pairs = list(members)
        rows = [
            {"audio": {"bytes": audio, "path": name}} | json.loads(labels)
            for (name, audio), (_, labels) in zip(pairs[::2], pairs[1::2], strict=True)
        ]
        options = {"row_group_size": 4, "write_page_checksum": True}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    else:
        with tarfile.open(path, f"w:{path.suffix[1:]}") as archive:
            for name, data in members:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return path


def numbers_in(store, seconds=0.25):
    """Checks that each recording has its own audio and speaker, and returns their numbers."""
    numbers = [int(text[1:]) for text in store.column("text")]
    for row, number in enumerate(numbers):
        np.testing.assert_array_equal(store.audio(row), clip(number, seconds))
        assert store.metadata(row)["speaker"] == number % 5
    return numbers


KINDS = ["tar", "tar.gz", "tar.bz2", "tar.xz", "zip", "parquet"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_alone_or_in_a_folder(kind):
    pack(f"in/a.{kind}", samples(range(3)))
    pack(f"in/b.{kind}", samples(range(3, 5)))
    Path("in/README.md").write_text("A corpus.")
    alone = extract(f"in/a.{kind}", "alone", sample_rate=16000, strict=True)
    assert numbers_in(alone) == [0, 1, 2] and list(alone.groups) == ["a"]
    assert numbers_in(extract("in", "all", sample_rate=16000, strict=True)) == [0, 1, 2, 3, 4]
    assert numbers_in(extract("in", "few", sample_rate=16000, limit=4)) == [0, 1, 2, 3]


def test_what_webdataset_writes():
    Path("in").mkdir()
    with webdataset.ShardWriter("in/%03d.tar", maxcount=2, verbose=0) as shards:
        for n in range(3):
            labels = {"json": {"speaker": n, "dnsmos": 3.25, "duration": 0.25}, "txt": f"t{n}"}
            shards.write({"__key__": f"en/{n}", "flac": packed(n, kind="FLAC"), "cls": 7} | labels)
    store = extract("in", "store", sample_rate=16000, strict=True)
    assert numbers_in(store) == [0, 1, 2] and store.recording(2).id == "001.tar/en/2.flac"
    assert store.metadata(1) == {"speaker": 1, "dnsmos": 3.25, "cls": "7"}


def test_what_datasets_writes(capsys):
    import datasets

    table = {
        "speech": [{"bytes": packed(n), "path": None} for n in range(3)],
        "transcript": ["t0", "t1", "t2"],
        "speaker": [0, 1, 2],
        "begin_time": [120.5] * 3,  # as in MLS, these refer to the book
        "end_time": [120.75] * 3,
        "mood": [1, 0, 1],
    }
    dataset = datasets.Dataset.from_dict(table).cast_column("speech", datasets.Audio(decode=False))
    dataset.cast_column("mood", datasets.ClassLabel(names=["sad", "glad"])).to_parquet("a.parquet")
    store = extract("a.parquet", "store", sample_rate=16000, strict=True)
    assert numbers_in(store) == [0, 1, 2] and list(store.column("mood")) == ["glad", "sad", "glad"]
    assert "audio from `speech`; text from `transcript`" in capsys.readouterr().err


@given(st.permutations(list(samples(range(4), 0.01))), st.sampled_from(["tar", "tar.gz"]))
def test_labels_find_their_audio_in_any_order(members, kind):
    store = Store(make_store("store", pack(f"a.{kind}", members)))
    assert sorted(numbers_in(store, 0.01)) == [0, 1, 2, 3]


def test_the_tables_of_librispeech_and_ljspeech_inside_an_archive():
    members = [
        ("L/7/9/7-9-0.flac", packed(0, kind="FLAC")),
        ("L/7/9/7-9.trans.txt", b"7-9-0 ONE\n7-9-1 TWO\n"),
        ("L/7/9/7-9-1.flac", packed(1, kind="FLAC")),
        ("J/wavs/LJ1.wav", packed(2)),
        ("J/metadata.csv", b"LJ1|3|three\n"),
    ]
    store = Store(make_store("store", pack("a.tar.bz2", members)))
    assert list(store.column("text")) == ["three", "ONE", "TWO"]
    assert list(store.column("speaker")) == ["", "7", "7"]
    chosen = Store(make_store("chosen", "a.tar.bz2", where="speaker = 7"))
    assert list(chosen.column("text")) == ["ONE", "TWO"]


@pytest.mark.parametrize("kind", ["tar", "zip", "parquet"])
@pytest.mark.slow
def test_one_large_archive_is_shared_out_and_gives_the_same_store(kind):
    source = pack(f"a.{kind}", samples(range(16), 6))
    store = extract(source, "here", sample_rate=16000, workers=1)
    assert numbers_in(store, 6) == list(range(16)) and len(store.header["files"]) > 2
    if kind == "tar":
        run(*mpirun(2), *HVDAC, "features", "extract", source, "--sample-rate=16000", "--out=ranks")
        assert Store("ranks").header == store.header


def test_extraction_resumes_by_archive(capsys):
    for number in range(3):
        pack(f"in/{number}.tar", samples([number], 35))
    whole = Path("in/2.tar").read_bytes()
    Path("in/2.tar").write_bytes(whole[:-20000])
    with pytest.raises(UserError, match=r"2\.tar"):
        extract("in", "store", sample_rate=16000, strict=True, workers=1)
    before = Path("store/shard-00001.h5").stat().st_mtime_ns
    Path("in/2.tar").write_bytes(whole)
    store = extract("in", "store", sample_rate=16000, overwrite=True, workers=1)
    assert numbers_in(store, 35) == [0, 1, 2] and "2 shards are already" in capsys.readouterr().err
    assert Path("store/shard-00001.h5").stat().st_mtime_ns == before


def cut(data):
    return data[: len(data) * 2 // 3]


def wiped(data):
    return data[: len(data) * 2 // 3] + bytes(300) + data[len(data) * 2 // 3 + 300 :]


def with_a_short_list(data):
    """Makes an entry in a zip's list of members claim the later ones as its comment."""
    at = data.rindex(b"007.json") - 14
    return data[:at] + b"\xff\x7f" + data[at + 2 :]


@pytest.mark.parametrize(
    ("kind", "harm"),
    [
        ("tar", cut),
        ("tar", lambda data: data[: data.index(b"008.wav")]),  # exactly between two members
        ("tar", lambda data: data.replace(b"008.wav", b"00x.wav")),  # a header's checksum fails
        ("tar.gz", cut),
        ("tar.gz", lambda data: data[:-40000] + data[-39000:]),
        ("tar.xz", wiped),
        ("zip", wiped),
        ("zip", with_a_short_list),
        ("parquet", wiped),
    ],
)
def test_damage_is_named_and_what_precedes_it_is_kept(kind, harm, capsys):
    path = pack(f"a.{kind}", samples(range(12), 0.5))
    path.write_bytes(harm(path.read_bytes()))
    command = ["features", "extract", path, "--sample-rate", 16000, "--out"]
    assert "Skipped" in cli(capsys, *command, "store").err
    store = Store("store")
    assert numbers_in(store, 0.5)[:4] == [0, 1, 2, 3] and len(store) < 12
    assert all(path.name in note[0] for note in notes_of(store, "skipped"))
    assert path.name in cli(capsys, *command, "strict", "--strict", status=2).err


def test_a_gzip_whose_checksum_fails_gives_no_audio():
    pack("in/a.tar", samples([0]))
    plain = pack("b.tar", samples([1, 2])).read_bytes()
    data = bytearray(gzip.compress(plain, 0))
    data[3000] ^= 0x40  # a sample of the first recording, which still decodes
    Path("in/b.tar.gz").write_bytes(data)
    store = Store(make_store("store", "in"))
    assert numbers_in(store) == [0] and "checksum" in notes_of(store, "skipped")[0][1]


def test_a_bad_member_is_skipped_alone_and_joined_tars_are_read_on():
    bad = [("x.wav", b"not audio"), ("y.wav", packed(9)), ("y.json", b"{"), ("._z.wav", b"fork")]
    parts = [
        pack("a.tar", members).read_bytes() for members in ([*samples([0]), *bad], samples([1]))
    ]
    Path("a.tar").write_bytes(b"".join(parts))
    store = Store(make_store("store", "a.tar"))
    assert list(store.column("text")) == ["t0", "t1", ""]
    assert [Path(note.path).name for note in notes_of(store, "skipped")] == ["x.wav"]
    assert [(Path(x.path).name, x.kind) for x in notes_of(store, "warnings")] == [
        ("y.json", "bad labels")
    ]


def test_a_members_name_is_only_text(tmp_path):
    write("secret.wav", voice(1))
    names = ["../up.wav", str(tmp_path / "absolute.wav"), "a\nb $(c).wav"]
    pack("in/a.tar", [(name, packed(0)) for name in names])
    with tarfile.open("in/a.tar", "a") as archive:
        link = tarfile.TarInfo("link.wav")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.wav")
        archive.addfile(link)
    store = Store(make_store("store", "in/a.tar"))
    assert set(store.column("id")) == set(names) and "link" in notes_of(store, "skipped")[0][1]
    assert {path.name for path in tmp_path.rglob("*.wav")} == {"secret.wav"}
    assert not (tmp_path.parent / "up.wav").exists()


def test_archives_beside_audio_are_not_read_and_that_is_said(capsys):
    pack("in/download.tar.gz", samples([0]))
    write("in/000.wav", clip(0))
    assert len(extract("in", "store", sample_rate=16000)) == 1
    assert "download.tar.gz" in capsys.readouterr().err


@pytest.mark.parametrize("fraction", [0.001, 0.4])
def test_selecting_and_splitting_inside_archives(fraction):
    pack("in/a.tar", samples(range(10)))
    pack("in/b.parquet", samples(range(10, 20)))
    settings = {"sample_rate": 16000, "valid_fraction": fraction, "split_by": "speaker"}
    train = extract("in", "store", where="speaker != 3", **settings)
    sides = [numbers_in(train), numbers_in(Store("store-valid"))]
    assert sorted(sides[0] + sides[1]) == [number for number in range(20) if number % 5 != 3]
    assert not {n % 5 for n in sides[0]} & {n % 5 for n in sides[1]}
    with pytest.raises(UserError, match=r"no column `speakr`.* speaker"):
        extract("in", "typo", where="speakr != 3", **settings)


PEAKS = """
import json, sys, tracemalloc
import hvdac.extraction.build
from hvdac.extraction.extract import extract_here
from hvdac.corpus.recipe import Group, Recipe
from pathlib import Path
hvdac.extraction.build.BATCH = 20
peaks = []
for number, name in enumerate(sys.argv[1:]):
    tracemalloc.start()
    extract_here(Path(f"store-{number}"), Recipe(16000, {"all": Group([name])}), Path())
    peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
print(json.dumps(peaks))
"""


def test_memory_grows_only_by_an_archives_index():
    """It has a process of its own. pathlib interns names, and in pytest's process Python's table of
    interned strings is so large that its rebuilding, at any moment, would count as megabytes.
    """
    audio, labels = packed(0, 1), json.dumps({"text": "some words"}).encode()
    for count in (40, 240):
        pairs = (((f"{n}.wav", audio), (f"{n}.json", labels)) for n in range(count))
        pack(f"{count}.tar.gz", (member for pair in pairs for member in pair))
    _, small, large = json.loads(run(sys.executable, "-c", PEAKS, *["40.tar.gz"] * 2, "240.tar.gz"))
    assert large < small + 1e6  # the further audio takes 6 MB


@pytest.mark.slow
def test_a_member_that_does_not_fit_in_memory_is_named():
    member = tarfile.TarInfo("huge.wav")
    member.size = 1 << 31
    zeros = gzip.compress(bytes(1 << 24), 1) * 128 + gzip.compress(bytes(1024))
    Path("big.tar.gz").write_bytes(gzip.compress(member.tobuf()) + zeros)
    extract = (
        "ulimit -v 1500000; exec hvdac features extract big.tar.gz --sample-rate 16000 --out s"
    )
    said = run("sh", "-c", extract, status=2)
    assert (
        re.search(r"too little memory for \S*big.tar.gz/huge.wav", said) and "Traceback" not in said
    )
    assert not list(Path().rglob("*.partial")) and not Path("s/.hvdac-unpacked").exists()


def skips(source, **settings):
    """Returns the ids and the reasons for skipping, which have to be fatal under --strict."""
    with pytest.raises(UserError, match="--strict"):
        extract(source, "strict", sample_rate=16000, strict=True, workers=1, **settings)
    store = extract(source, "lenient", sample_rate=16000, workers=1, **settings)
    return list(store.column("id")), " ".join(
        map(": ".join, notes_of(store, "skipped") + notes_of(store, "warnings"))
    )


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("inner.tar.gz", bytes(40000), "inner.tar.gz: an archive beside audio files"),
        ("metadata.csv", b"file_name\na.wav\ngone.wav\n", "gone.wav: there is no such file"),
        ("metadata.csv", "file_name,text\na.wav,é".encode("cp1252"), "Save the file as UTF-8"),
        ("labels.csv", b"clip,label\n7,dog\n", "labels.csv: it looks like labels"),
    ],
    ids=range(4),
)
def test_what_an_archive_does_not_give_is_named(name, data, reason):
    ids, notes = skips(pack("a.tar", [(name, data), ("a.wav", packed(0)), ("b.wav", packed(1))]))
    assert reason in notes and ids == ["a.wav", "b.wav"]


def test_a_short_zeroed_tail_is_named():
    with tarfile.open(path := pack("a.tar", samples(range(4)))) as archive:
        start = archive.getmember("002.wav").offset
    path.write_bytes(path.read_bytes()[:start].ljust(path.stat().st_size, b"\0"))
    ids, notes = skips(path)
    assert ids == ["000.wav", "001.wav"] and "all zeros" in notes


def test_shards_beside_one_audio_file_are_named():
    pack("in/a.tar", samples(range(4)))
    write("in/sample.wav", clip(0))
    assert "a.tar: an archive beside audio files" in skips("in")[1]


def test_a_found_manifest_is_used_up_to_its_bad_row(monkeypatch):
    write("in/a.wav", clip(0))
    rows = '{"file_name": "a.wav", "start": 0, "end": 0.1}\n{"file_name": "b.wav"}\n{"file_na'
    Path("in/metadata.jsonl").write_text(rows)
    ids, notes = skips("in")
    assert ids == ["a.wav@0.000"] and "b.wav: there is no such file" in notes and "line 3" in notes
    monkeypatch.setattr("hvdac.corpus.reading.MAX_ROWS", 1)
    with pytest.raises(UserError, match=r"metadata\.jsonl, the corpus passes the limit"):
        extract("in", "store", sample_rate=16000)


def test_a_table_after_its_audio_beats_the_sidecars_and_counts_for_where():
    pack("a.tar", [*samples(range(2)), ("metadata.csv", b"file_name,speaker\n000.wav,9\n")])
    store = extract("a.tar", "store", sample_rate=16000, where="speaker != 9")
    assert numbers_in(store) == [1]


def test_an_append_with_another_column_relabels_nothing():
    extract(pack("a.tar", samples([3])), "store", sample_rate=16000)
    with pytest.raises(UserError, match="from 't3' to '3'"):
        extract("a.tar", "store", sample_rate=16000, append=True, columns={"text": "speaker"})


def test_dates_and_decimals_in_parquet_are_kept_as_text():
    row = {"audio": packed(0), "day": datetime.date(2020, 1, 2), "mos": decimal.Decimal("3.5")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    store = extract("a.parquet", "store", sample_rate=16000, where="mos > 3")
    assert store.metadata(0) == {"day": "2020-01-02", "mos": "3.5"}


def test_a_start_that_is_no_time_gets_its_cure():
    Path("m.csv").write_text("path,start\na.wav,Paris\n")
    with pytest.raises(UserError, match="--column start="):
        extract("m.csv", "three", sample_rate=16000)


def test_a_label_that_tar_has_updated_counts_and_a_recording_twice_is_refused():
    first = [("a.txt", b"wrong"), ("a.wav", packed(0))]
    store = Store(make_store("store", pack("a.tar", [*first, ("a.txt", b"right")])))
    assert store.recording(0).text == "right" and store.header["repeated"] == 1
    with pytest.raises(UserError, match=r"2 members called a\.wav"):
        make_store("twice", pack("b.tar", [*first, ("a.txt", b"other"), ("a.wav", packed(1))]))


def test_a_compressed_tar_is_read_once_and_leaves_nothing_behind(monkeypatch):
    passes, decompressed = [], archives._decompressed
    monkeypatch.setattr(archives, "_decompressed", lambda *x: passes.append(x) or decompressed(*x))
    pack("a.tar.gz", samples(range(10)))
    for _ in range(2):  # the second finds the store up to date
        train = extract("a.tar.gz", "store", sample_rate=16000, valid_fraction=0.2, workers=1)
    assert sorted(numbers_in(train) + numbers_in(Store("store-valid"))) == list(range(10))
    assert len(passes) == 1 and [path.name for path in Path("store").glob(".*")] == [".lock"]


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet"])
def test_many_archives_are_opened_by_the_workers_and_give_the_same_stores(kind, monkeypatch):
    for first in range(0, 30, 3):
        pack(f"in/{first:02}.{kind}", samples(range(first, first + 3), 0.05))
    settings = {"sample_rate": 16000, "valid_fraction": 0.2, "where": "speaker != 7", "workers": 1}
    early = extract("in", "early", **settings)
    monkeypatch.setattr("hvdac.corpus.listing._FEW", 2)
    assert extract("in", "late", **settings).header == early.header
    assert numbers_in(Store("late-valid"), 0.05) == numbers_in(Store("early-valid"), 0.05) != []


def test_what_datasets_saves_to_disk():
    import datasets

    audio = [{"bytes": packed(n), "path": f"{n}.wav"} for n in range(3)]
    table = {"audio": audio, "text": ["t0", "t1", "t2"], "speaker": [0, 1, 2]}
    dataset = datasets.Dataset.from_dict(table).cast_column("audio", datasets.Audio(decode=False))
    dataset.save_to_disk("saved")
    assert numbers_in(extract("saved", "store", sample_rate=16000, strict=True)) == [0, 1, 2]


@pytest.mark.parametrize("form", ["path", "array", "file_name"])
def test_parquet_without_bytes(form):
    paths = [write(f"in/{n}.wav", clip(n)).name for n in range(3)]
    kind = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    audio = {
        "path": {"audio": pyarrow.array([{"bytes": None, "path": path} for path in paths], kind)},
        "array": {"audio": [{"array": clip(n).tolist(), "sampling_rate": 16000} for n in range(3)]},
        "file_name": {"file_name": paths},
    }[form]
    table = pyarrow.table(audio | {"text": ["t0", "t1", "t2"], "speaker": [0, 1, 2]})
    pyarrow.parquet.write_table(table, "in/metadata.parquet")
    for number, source in enumerate(["in/metadata.parquet", "in"][: 1 if form == "array" else 2]):
        assert numbers_in(extract(source, f"{number}", sample_rate=16000, strict=True)) == [0, 1, 2]
