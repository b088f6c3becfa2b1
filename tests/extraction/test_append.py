"""Adding to a store, and stores that release 0.1.0 wrote."""

import contextlib
import os
import pickle
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MICRO, ROOT, cli, final_digest, voice, write, write_manifest

from hvdac import Store, UserError
from hvdac.corpus.entries import Entry
from hvdac.corpus.notes import Account
from hvdac.extraction.append import Appending, Stored, lacking
from hvdac.sampling.sampler import Excerpts, Sampling
from hvdac.workflows.extract import extract


def add(*sources, **settings):
    return extract(sources, "store", sample_rate=16000, append=True, **settings)


def contents(store):
    return {key: store.audio(n).tobytes() for n, key in enumerate(store.column("id"))}


def stamps():
    return {path.name: path.stat().st_mtime_ns for path in Path("store").glob("*.h5")}


@pytest.fixture
def first():
    for n in range(3):
        write(f"in/{n}.wav", voice(0.5, seed=n))
    return add("in", mel=4)


def test_new_files_are_added_and_nothing_is_rewritten(first, capsys):
    before, earlier = stamps(), contents(first)
    drawn = Excerpts([first], Sampling(), 0).batch(range(9))[1]
    write("in/3.wav", voice(0.5, seed=3))
    with pytest.raises(UserError, match="--append"):
        extract("in", "store", sample_rate=16000, mel=4)
    fresh = extract("in", "fresh", sample_rate=16000, mel=4)
    shutil.copy("in/0.wav", "in/2 (a copy).wav")  # whose frames must not count
    store = add("in", mel=4)
    Path("in/2 (a copy).wav").unlink()
    assert list(store.column("id")) == ["0.wav", "1.wav", "2.wav", "3.wav"]
    assert contents(store) == contents(fresh) and before.items() < stamps().items()
    for name in ("mean", "std"):
        np.testing.assert_allclose(store.header["mel"][name], fresh.header["mel"][name], rtol=1e-9)
    cli(capsys, "features", "verify", "store")

    by_digest = Store("store", digest=first.header["digest"])
    for old in (first, by_digest, pickle.loads(pickle.dumps(first))):
        assert contents(old) == earlier
        np.testing.assert_array_equal(Excerpts([old], Sampling(), 0).batch(range(9))[1], drawn)

    after = stamps()
    assert add("in", mel=4).header == store.header
    assert stamps() == after and "up to date" in capsys.readouterr().err


def test_an_appended_store_is_up_to_date_for_a_plain_extraction(first):
    write("in/3.wav", voice(0.5, seed=3))
    assert add("in", mel=4).header == extract("in", "store", sample_rate=16000, mel=4).header


def test_an_append_that_is_killed_between_its_two_stores_loses_nothing(monkeypatch):
    for n in range(12):
        write(f"in/{n}.wav", voice(0.1, seed=20 + n))
    add("in", valid_fraction=0.4)
    eight_in_a_tar()
    finish = Appending.finish
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Appending, "finish", lambda *given: (finish(*given), 1 / 0))
        add("a.tar", valid_fraction=0.4)
    assert len(add("a.tar", valid_fraction=0.4)) + len(Store("store-valid")) == 20


@pytest.mark.slow
def test_a_run_resumes_on_the_contents_that_it_began_with(first, capsys):
    def train(out, steps):
        stores = "--train", "store", "--valid", "store"
        return cli(capsys, "train", MICRO, *stores, "--out", out, "--steps", steps).err

    train("whole", 2)
    train("resumed", 1)
    write("in/3.wav", voice(1, pitch=300))
    add("in", mel=4)
    assert "carries on with its earlier contents" in train("resumed", 2)
    assert "earlier contents" not in train("new", 2)
    assert final_digest("resumed") == final_digest("whole") != final_digest("new")


def test_a_new_source_alone_joins_the_old_ones(first):
    write("more/0.wav", voice(0.3))
    store = add("more", mel=4)
    assert store.groups == {"in": 1, "more": 1} and store.group_numbers.tolist() == [0, 0, 0, 1]
    with pytest.raises(UserError, match="other sources"):
        extract("more", "store", sample_rate=16000, mel=4)
    with pytest.raises(UserError, match="mel was 4 and is now None"):
        add("more")


def test_a_corpus_that_has_moved_is_not_added_again_in_silence(first, capsys):
    shutil.copytree("in", "moved/in")
    assert add("moved/in", mel=4).header["digest"] == first.header["digest"]
    assert "3 recordings are already stored" in capsys.readouterr().err
    shutil.copytree("in", "copied/in", copy_function=shutil.copy)  # with new times
    before = stamps()
    assert len(add("copied/in", mel=4)) == 3 and stamps() == before
    assert "3 recordings are already stored" in capsys.readouterr().err


def test_a_stored_source_keeps_its_group_when_another_takes_its_name():
    for seed, name in enumerate(["en/clips/a.wav", "de/clips/a.wav"]):
        write(name, voice(0.2, seed=seed))
    add("en/clips")
    write("en/clips/b.wav", voice(0.3))
    store = add("en/clips", "de/clips")
    assert [store.recording(n).group for n in range(len(store))] == ["clips", "clips", "de-clips"]
    assert len(add("en")) == 3


def test_a_failed_append_leaves_the_store_as_it_was(first, capsys):
    write("in/3.wav", np.tile(voice(1), 40))  # a shard of its own, which is finished
    Path("in/4.wav").write_text("not audio")
    with pytest.raises(UserError, match=r"4\.wav"):
        add("in", mel=4, strict=True, workers=1)
    assert Store("store").header == first.header and Path("store/shard-00001.h5").exists()
    assert len(add("in", mel=4, workers=1)) == 4 and "Carrying on" in capsys.readouterr().err
    header = Store("store").header
    assert add("in", mel=4).header == header  # the bad file is tried again, and changes nothing


@pytest.mark.parametrize("change", ["audio", "unreadable", "a bad row", "a text", "an archive"])
def test_a_change_to_what_is_stored_is_refused_and_nothing_is_lost(change):
    write("in/a.wav", voice(2))
    rows = "file_name,start,end,text\na.wav,0,1,one\na.wav,1,2,two\n"
    Path("in/metadata.csv").write_text(rows)
    eight_in_a_tar()
    header = add("in", "a.tar").header
    write("in/new.wav", voice(0.3))
    {
        "audio": lambda: write("in/a.wav", voice(2, seed=1)),
        "unreadable": lambda: Path("in/a.wav").write_text("not audio"),
        "a bad row": lambda: Path("in/metadata.csv").write_text(rows.replace("0,1", "zero,1")),
        "a text": lambda: Path("in/metadata.csv").write_text(rows.replace("two", "too")),
        "an archive": lambda: os.truncate("a.tar", 80000),
    }[change]()
    with pytest.raises(UserError, match=r"a\.(wav|tar) has changed.*--overwrite|csv: .*line 2"):
        add("in", "a.tar")
    assert Store("store").header == header


def test_a_stored_file_that_has_gone_stays(first):
    Path("in/1.wav").unlink()
    assert contents(add("in", mel=4)) == contents(first)


def test_the_split_and_the_cap_hold_across_appends():
    def grow(count):
        for n in range(count):
            if not Path(f"{n}.wav").exists():
                write(f"{n}.wav", voice(1, seed=n))
        Path("m.csv").write_text("path,who\n" + "".join(f"{n}.wav,{n % 3}\n" for n in range(count)))
        store = add("m.csv", valid_fraction=0.3, split_by="who", max_hours=7.5 / 3600)
        return [list(side.column("who")) for side in (store, Store("store-valid"))]

    (train, valid), (more_train, more_valid) = grow(6), grow(30)
    assert (set(train), set(valid)) == (set(more_train), set(more_valid))
    assert (len(train), len(more_train), len(more_valid)) == (4, 7, 3)
    assert grow(33) == [more_train, more_valid]


def test_staging_brings_a_copy_up_to_date(first, capsys):
    cli(capsys, "features", "stage", "store", "copy")
    reader = Store("copy")
    write("in/3.wav", voice(0.5, seed=3))
    add("in", mel=4)
    assert "copied 2 files; 2 were" in cli(capsys, "features", "stage", "store", "copy").err
    assert len(Store("copy")) == 4 and contents(reader) == contents(first)


@pytest.fixture
def released():
    """The store of format 1, with its four transcripts, and without its sources."""
    with tarfile.open(ROOT / "tests/stored/v1/files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(members=[one for one in archive if one.name.startswith("store")])
    return Store("store")


def test_a_store_of_format_1_can_be_added_to(released):
    store = add(write_manifest("new", ["abba"]), mel=8)
    assert store.header["format"] == 2 and store.recording(4).text == "abba"
    for n in range(4):
        assert store.recording(n) == released.recording(n)
        np.testing.assert_array_equal(store.mel(n), released.mel(n))
    assert Store("store", digest=released.header["digest"]).header["format"] == 1


def test_a_store_of_format_1_is_replaced_only_for_other_settings(released):
    """Its sources cannot be compared, and a run may depend on it."""
    source, before = write_manifest("words", ["abba"]), stamps()
    for overwrite in (False, True):
        with pytest.raises(UserError, match=r"from release 0\.1\.0.*--append.*remove it first"):
            extract(source, "store", sample_rate=16000, mel=8, overwrite=overwrite)
    assert stamps() == before and Store("store").header == released.header
    assert len(extract(source, "store", sample_rate=16000, mel=4, overwrite=True)) == 1


def test_an_append_knows_the_files_of_a_store_of_format_1(released):
    old = released.recording(1)
    entry = Entry(old.id, old.path, old.id, old.group, "any source", 1, 0, text=old.text)
    touched = entry._replace(modified=time.time_ns())
    for store in (released, add(write_manifest("new", ["abba"]), mel=8)):
        account = Account()
        left = lacking([entry, entry._replace(text="other"), touched], [Stored(store)], account)
        assert list(left) == [touched._replace(is_stored=True)]
        assert "keep the texts" in account.notes[0].reason


def test_overwriting_removes_the_earlier_contents(first):
    write("in/3.wav", voice(0.5, seed=3))
    add("in", mel=4)
    extract("in", "store", sample_rate=16000, overwrite=True)
    assert set(stamps()) == {"index.h5", "shard-00002.h5"}  # the old store used 0 and 1
    with pytest.raises(UserError, match="has been replaced"):
        Store("store", digest=first.header["digest"])


def eight_in_a_tar():
    with tarfile.open("a.tar", "w") as archive:
        for n in range(8):
            archive.add(write(f"{n}.wav", voice(1, seed=n)))


def test_a_corrected_speaker_moves_no_recording_to_the_other_side():
    speakers = {write(f"{n}.wav", voice(0.1, seed=n)).name: f"s{n}" for n in range(10)}

    def sides():
        Path("m.csv").write_text("path,who\n" + "".join(f"{p},{s}\n" for p, s in speakers.items()))
        store = add("m.csv", valid_fraction=0.3, split_by="who", where="who != nobody")
        return [list(side.column("id")) for side in (store, Store("store-valid"))]

    train, valid = sides()
    speakers[train[0]] = speakers[valid[0]]
    assert sides() == [train, valid]


def test_renaming_the_root_adds_nothing():
    write("audio/a.wav", voice(0.1))
    Path("lists").mkdir()
    Path("lists/m.csv").write_text("path\na.wav\n")
    add("lists/m.csv", root="audio")
    os.rename("audio", "renamed")
    assert list(add("lists/m.csv", root="renamed").column("id")) == ["a.wav"]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 11)), min_size=1, max_size=5))
@hypothesis.settings(max_examples=6)
def test_any_appends_store_each_recording_once_with_its_own_samples(additions):
    """Clips come under any name in any folder, so that some are copies of others."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for seed in range(20, 32):
            write(f"a/{seed}.wav", voice(0.02, seed=seed))
        seen, held_out = set(range(20, 32)), set()
        for turn, (source, seed) in enumerate([("a", 20), *additions]):
            if turn:
                write(f"{source}/{turn}.wav", voice(0.02, seed=seed))
            seen.add(seed)
            sides = add(source, valid_fraction=0.4, workers=1), Store("store-valid")
            found = [[side.audio(n) for n in range(len(side))] for side in sides]
            train, valid = ([_seed_of(samples, seen) for samples in side] for side in found)
            assert sorted(train + valid) == sorted(seen) and held_out <= set(valid)
            held_out = set(valid)


def _seed_of(samples, seeds):
    return next(n for n in seeds if np.allclose(samples, voice(0.02, seed=n), atol=1e-4))


@pytest.mark.parametrize("second", ["day1.csv", "day2.csv"])
def test_new_segments_of_a_stored_file_are_added(second):
    talk = voice(9)
    write("talk.wav", talk)
    Path("day1.csv").write_text("path,start,end\ntalk.wav,0,4\n")
    add("day1.csv")
    Path(second).write_text("path,start,end\ntalk.wav,0,4\ntalk.wav,5,9\n")
    store = add(*sorted({"day1.csv", second}), strict=True)
    assert list(store.column("id")) == ["talk.wav@0.000", "talk.wav@5.000"]
    np.testing.assert_allclose(store.audio(1), talk[80000:], atol=1e-4)


def test_a_file_that_was_only_touched_does_not_stand_in_the_way(first):
    os.utime("in/1.wav", (1, 1))
    write("in/3.wav", voice(0.5, seed=3))
    store = add("in", mel=4)
    assert len(store) == 4 and store.header["copies"] == 3


def test_an_archive_gives_the_rest_after_a_limit_and_what_it_gains():
    eight_in_a_tar()
    assert len(add("a.tar", limit=2)) == 2 and len(add("a.tar")) == 8
    with tarfile.open("a.tar", "a") as archive:
        archive.add(write("8.wav", voice(1, seed=8)))
    assert list(add("a.tar").column("id")) == [f"{n}.wav" for n in range(9)]


def test_copies_take_no_room_under_a_cap_or_on_the_disk():
    for n in range(4):
        write(f"in/{n}.wav", voice(1, seed=n))
    before = add("in", max_hours=6.5 / 3600).header["files"]
    shutil.copytree("in", "in/again")
    write("in/new/a.wav", voice(1, seed=9))
    store = add("in", max_hours=6.5 / 3600)
    assert len(store) == 5
    assert store.header["files"]["shard-00001.h5"]["bytes"] < before["shard-00000.h5"]["bytes"] / 2


def test_a_source_that_a_recipe_moves_changes_no_weight():
    write("x/a.wav", voice(0.1)), write("y/a.wav", voice(0.2)), write("z/a.wav", voice(0.3))
    for groups in ("{sources: [x, y]}", "{sources: [x]}, noisy: {sources: [y, z], weight: 0.1}"):
        Path("r.yaml").write_text(f"{{sample_rate: 16000, groups: {{speech: {groups}}}}}")
        store = extract(None, "store", recipe="r.yaml", append=True)
    assert store.groups == {"speech": 1, "noisy": 0.1} and store.group_numbers.tolist() == [0, 0, 1]


def test_appends_keep_three_indexes_and_every_version(first):
    versions = [first]
    for n in range(3, 9):
        write(f"in/{n}.wav", voice(0.1, seed=n))
        versions.append(add("in", mel=4))
    indexes = sorted(name for name in stamps() if "index" in name)
    assert indexes == ["index-00005.h5", "index-00006.h5", "index.h5"]
    with open(os.devnull) as nothing:  # as NFS does, take a removed file from a reader
        os.dup2(
            nothing.fileno(), versions[2]._reader._kept_open[versions[2].header["index"]].descriptor
        )
    for count, opened in enumerate(versions, 3):
        for store in (opened, Store("store", digest=opened.header["digest"])):
            assert len(store) == len(store.lengths) == count
            assert contents(store) == dict(list(contents(versions[-1]).items())[:count])


def test_of_a_new_files_channels_only_the_new_one_is_added():
    left, right, other = (voice(0.3, seed=seed) for seed in range(3))
    write("a/x.wav", np.stack([left, right], 1))
    add("a", channels="split")
    write("b/y.wav", np.stack([left, other], 1))
    store = add("b", channels="split")
    assert store.column("id").tolist() == ["x.wav#0", "x.wav#1", "y.wav#1"]
    np.testing.assert_allclose(store.audio(2), other, atol=1e-4)
    assert len(add("a", "b", channels="split")) == 3
