"""Adding, extending, checking, copying and removing a store's tracks."""

import json
import os
import pickle
import shlex
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, Job, cli, flip_a_byte, mpirun, run, voice, wait_until, write

import hvdac
from hvdac import Store, UserError
from hvdac.extraction import tracks

HOP = 100


def grow(*numbers):
    for number in numbers:
        write(f"in/{number}.wav", voice(0.3 + number / 10, seed=number))
    return hvdac.extract("in", "store", sample_rate=16000, append=True, workers=1)


def numbered(store, calls=None):
    """Returns a function whose frames hold their recording's number and their own."""

    def frames(number):
        calls is None or calls.append(number)
        return np.array([[number, n] for n in range(store.lengths[number] // HOP)], np.int32)

    return frames


def files_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(tracks, "_JOB_SECONDS", (0.5, 0.5))  # so that a track has several parts
    return grow(0, 1, 2, 3)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(), (3,), (70, 131)])
def test_any_array_comes_back_and_no_other_file_changes(small, dtype, shape):
    before, random = files_of("store"), np.random.default_rng(0)
    arrays = [(9 * random.random((n // HOP, *shape))).astype(dtype) for n in small.lengths]
    arrays[1][:] = 0  # whose chunks' checksums are zeros too
    hvdac.add_track("store", "mine", arrays.__getitem__, hop=HOP)
    for store in (small, pickle.loads(pickle.dumps(small))):  # the first was open all the while
        for number, array in enumerate(arrays):
            np.testing.assert_array_equal(store.track("mine", number), array)
            np.testing.assert_array_equal(store.track("mine", number - 4, 5, -7), array[5:-7])
    assert small.track("mine", 0).dtype.itemsize >= 4
    assert files_of("store").items() >= before.items()


def test_mel_frames_and_a_token_stores_codes_are_tracks(words, weights):
    store, codes = Store(words), hvdac.tokenize(weights, words, "codes")
    np.testing.assert_array_equal(store.track("mel", 3, 2, 9), store.mel(3)[2:9])
    np.testing.assert_array_equal(codes.track("codes", 3, 2, 9), codes.codes(3)[2:9])
    assert store.tracks()["mel"]["hop"] == [160, 1] and list(codes.tracks()) == ["codes"]
    with pytest.raises(UserError, match="lies in the shards"):
        hvdac.add_track(words, "mel", store.mel, hop=160)


def test_after_an_append_only_the_new_recordings_are_computed(small, capsys):
    first = hvdac.add_track("store", "mine", numbered(small), hop=HOP).tracks()["mine"]
    grown, calls = grow(4, 5), []
    assert grown.track("mine", 3)[0, 0] == 3
    assert "has only 4 of the" in cli(capsys, "features", "info", "store").out
    with pytest.raises(UserError, match=r"only its first 4 recordings.*add_track"):
        grown.track("mine", 4)
    whole = hvdac.add_track("store", "mine", numbered(grown, calls), hop=HOP)
    assert calls == [0, 4, 5] and whole.tracks()["mine"] == first | {"recordings": 6}
    assert [whole.track("mine", n)[0, 0] for n in range(6)] == [*range(6)]
    earlier = Store("store", digest=small.header["digest"])
    assert earlier.tracks()["mine"] == first and small.track("mine", 2)[0, 0] == 2


def test_a_track_is_replaced_only_on_request_and_never_read_as_another(small):
    reading = hvdac.add_track("store", "mine", numbered(small), hop=HOP)
    reading.track("mine", 0)

    def negated(number):
        return -numbered(small)(number)

    with pytest.raises(UserError, match=r"mine of store exists.*--overwrite"):
        hvdac.add_track("store", "mine", negated, hop=HOP)
    with pytest.raises(ZeroDivisionError):
        hvdac.add_track(
            "store", "mine", lambda n: negated(n + 0 // (3 - n)), hop=HOP, overwrite=True
        )
    assert Store("store").track("mine", 1)[0, 0] == 1
    replaced = hvdac.add_track("store", "mine", negated, hop=HOP, overwrite=True)
    assert replaced.track("mine", 1)[0, 0] == -1
    with pytest.raises(UserError, match="was replaced or removed"):
        reading.track("mine", 3)

    write("in/0.wav", voice(0.3, seed=9))
    other = hvdac.extract("in", "store", sample_rate=16000, overwrite=True, workers=1)
    with pytest.raises(UserError, match="audio that the store no longer holds"):
        other.track("mine", 1)


@pytest.mark.parametrize(
    ("name", "frames", "hop", "message"),
    [
        ("../up", lambda n: np.zeros(48), HOP, "cannot name a track"),
        ("mine", lambda n: np.zeros((3, 48)), HOP, r"got 3 frames.*has 48\.0"),
        ("mine", lambda n: np.zeros((48 + 16 * n, n + 1)), HOP, "those of recording 0"),
        ("mine", lambda n: ["a"], HOP, "Return real numbers"),
        ("mine", lambda n: np.zeros(48), 0, "The hop is 0"),
    ],
)
def test_a_slip_in_the_frames_is_named(small, name, frames, hop, message):
    with pytest.raises(UserError, match=message):
        hvdac.add_track("store", name, frames, hop=hop)
    assert small.tracks() == {}


def test_damage_is_found_and_mended_from_a_copy_and_a_track_can_be_removed(small, capsys):
    before = files_of("store")
    hvdac.add_track("store", "mine", numbered(small), hop=HOP)
    cli(capsys, "features", "stage", "store", "copy")
    assert files_of("copy") == files_of("store")
    part = Path("store/tracks/mine/part-00000.h5")
    data = part.read_bytes()
    flip_a_byte(part, (data.index(numbered(small)(0).tobytes()) + 99.5) / len(data))
    assert "tracks/mine is damaged" in cli(capsys, "features", "verify", "store", status=2).err
    with pytest.raises(UserError, match="tracks/mine is damaged"):
        Store("store").track("mine", 0)
    Path("store/tracks/mine/track.json").write_text("{")
    assert "copied 1 files" in cli(capsys, "features", "stage", "copy", "store").err
    assert files_of("copy") == files_of("store")

    hvdac.add_track("copy", "mine", lambda n: -numbered(small)(n), hop=HOP, overwrite=True)
    assert "another track" in cli(capsys, "features", "stage", "store", "copy", status=2).err
    cli(capsys, "features", "remove-track", "store", "mine")
    assert files_of("store") == before
    assert "no track mine" in cli(capsys, "features", "remove-track", "store", "mine", status=2).err


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_earlier_releases_store_gains_a_track(version, weights):
    with tarfile.open(ROOT / "tests/stored" / version / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(members=[one for one in archive if one.name.startswith("store")])
    before, store = files_of("store"), hvdac.tokenize(weights, "store", track="codes")
    codes = hvdac.tokenize(weights, "store", "codes")
    assert all(np.array_equal(store.codes(n), codes.codes(n)) for n in range(4))
    assert files_of("store").items() >= before.items()


def test_the_error_gives_the_command_that_extends_a_track(small, weights, capsys):
    command = "features", "tokenize", weights, "store", "--track=two", "--codebooks=2"
    cli(capsys, *command, "--keep-level")
    assert "another loudness" in cli(capsys, *command, status=2).err
    with pytest.raises(UserError, match="Run: hvdac") as caught:
        grow(4).track("two", 4)
    before = files_of("store/tracks/two")
    cli(capsys, *shlex.split(str(caught.value).partition("Run: hvdac")[2]))
    assert files_of("store/tracks/two").items() - before.items() == {
        (name, Path("store/tracks/two", name).read_bytes())
        for name in ("track.json", f"part-{len(before) - 1:05}.h5")
    }
    codec, store = hvdac.load(weights), Store("store")
    wanted = codec.encode(store.audio(4), 16000, keep_level=True).codes[:, :2]
    np.testing.assert_array_equal(store.track("two", 4), wanted)
    info = json.loads(cli(capsys, "features", "info", "store", "--json").out)["tracks"]["two"]
    assert (info["codebooks"], info["loudness"], info["recordings"]) == (2, None, 5)


@pytest.mark.slow
def test_ranks_carry_on_a_track_whose_writer_was_killed(weights, capsys):
    for number in range(6):
        write(f"in/{number}.wav", voice(21, seed=number))
    hvdac.extract("in", "store", sample_rate=16000, workers=1)
    shutil.copytree("store", "whole")
    cli(capsys, "features", "tokenize", weights, "whole", "--track", "codes")
    command = "hvdac", "features", "tokenize", weights, "store", "--track", "codes"
    with Job(*command) as job:
        wait_until(Path("store/tracks/codes/.hvdac-unfinished/00000.json").exists, 0.002)
        os.kill(job.process.pid, signal.SIGKILL)
    with pytest.raises(UserError, match="is unfinished"):
        Store("store").track("codes", 0)
    assert "Carrying on" in run(*mpirun(2), *command)
    assert all(np.array_equal(*(Store(x).codes(n) for x in ("store", "whole"))) for n in range(6))
