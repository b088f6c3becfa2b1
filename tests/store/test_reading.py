"""The reader that bypasses h5py, channels that are kept, and sampling at scale."""

import os
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_store, voice, wait_until, write

from hvdac import Store, UserError
from hvdac.audio.loudness import loudness
from hvdac.sampling import mix
from hvdac.sampling.sampler import Clips, Excerpts, Sampling
from hvdac.store.chunks import BadChunk, ChunkFile, locate_chunk_map
from hvdac.store.summary import summarise
from hvdac.store.upgrade import find_chunk_map
from hvdac.store.writer import Column, new_hdf5


@pytest.mark.parametrize("has_map", [True, False])
def test_any_slice_equals_what_h5py_reads(has_map, monkeypatch):
    monkeypatch.setattr("hvdac.store.writer._BUFFER_BYTES", 2000)  # so that the datasets interleave
    random = np.random.default_rng(0)
    with new_hdf5(Path("a.h5")) as file:
        columns = [Column(file, "flat", np.int16, 32), Column(file, "wide", np.float32, 8, 3)]
        for count in random.integers(1, 900, 40):
            for column, width in zip(columns, [(), (3,)], strict=True):
                column.append(random.integers(-32768, 32768, (count, *width)))
                column.truncate(max(column.length - random.choice([0, 0, 5, 300]), 0))
        for column in columns:
            column.flush()
    ours, theirs = ChunkFile("a.h5"), h5py.File("a.h5", locking=False)
    layouts = ours.layouts(locate_chunk_map(Path("a.h5"))) if has_map else find_chunk_map(ours)
    assert len(layouts["flat"].offsets) > 5

    @given(st.sampled_from(["flat", "wide"]), st.integers(0, 20000), st.integers(0, 20000))
    def check(name, start, stop):
        start, stop, _ = slice(start, stop).indices(len(theirs[name]))
        found, blank = ours.read(layouts[name], start, stop)
        np.testing.assert_array_equal(found, theirs[name][start:stop])
        assert not blank

    check()


def test_every_flipped_bit_of_a_chunk_is_noticed():
    with new_hdf5(Path("a.h5")) as file:
        column = Column(file, "x", np.int16, 8)
        column.append([0, -1, 255, 256, 7, -32768, 32767, 1])
        column.flush()
    file = ChunkFile("a.h5")
    layout, good = find_chunk_map(file)["x"], Path("a.h5").read_bytes()
    for bit in range(8 * 20):
        data = bytearray(good)
        data[layout.offsets[0] + bit // 8] ^= 1 << bit % 8
        Path("a.h5").write_bytes(data)
        with pytest.raises(BadChunk):
            file.read(layout, 0, 8)


@pytest.mark.parametrize("dataset", ["samples", "scale", "power", "mel"])
def test_zeroed_data_is_damage_and_silence_is_not(dataset, monkeypatch):
    write("in/a.wav", np.concatenate([voice(1), np.zeros(400_000)]))
    make_store("store", "in", mel=4)

    def read_all():
        store = Store("store")
        return store.audio(0), store.power(0), store.mel(0)

    checked, checksum = [], ChunkFile.checksum
    monkeypatch.setattr(ChunkFile, "checksum", lambda file: checked.append(1) or checksum(file))
    assert not read_all()[0][16000:].any() and len(checked) == 1  # of the index alone
    with h5py.File("store/shard-00000.h5") as file:
        chunk = file[dataset].id.get_chunk_info(0)
    with open("store/shard-00000.h5", "r+b") as file:
        os.pwrite(file.fileno(), bytes(chunk.size), chunk.byte_offset)
    with pytest.raises(UserError, match=r"damaged: shard-00000\.h5"):
        read_all()


def test_a_large_index_is_checked_as_it_is_used(store, monkeypatch):
    monkeypatch.setattr("hvdac.store.store._CHECKED_ON_OPENING", 0)
    index = shutil.copytree(store, Path("copy")) / "index.h5"
    index.write_bytes(index.read_bytes().replace(b"0.flac", b"9.flac"))
    opened = Store("copy")
    assert len(opened.audio(5)) == 24000
    with pytest.raises(UserError, match=r"index\.h5 does not match"):
        opened.recording(5)


def test_a_store_that_is_replaced_under_its_reader_is_an_error(monkeypatch):
    write("in/a.wav", voice(1))
    unread, read = Store(make_store("store", "in")), Store("store")
    audio = read.audio(0)
    write("in/a.wav", voice(1, pitch=333))  # the new files have the same sizes
    make_store("store", "in")
    np.testing.assert_array_equal(read.audio(0), audio)  # it has the old shard open
    read._reader._open_files.clear()
    for store in (unread, read):
        with pytest.raises(UserError, match="was replaced"):
            store.audio(0)


def test_an_excerpt_costs_few_reads(store, monkeypatch):
    excerpts, reads, pread = Excerpts([Store(store)], Sampling(), 0), [], os.pread
    excerpts.batch([0])
    monkeypatch.setattr(os, "pread", lambda *arguments: reads.append(1) or pread(*arguments))
    excerpts.batch(range(100))
    assert 200 <= len(reads) < 330


@given(st.lists(st.integers(0, 10**9), max_size=20), st.sampled_from(["recording", "duration"]))
def test_a_batch_equals_its_excerpts(store, positions, by):
    excerpts = Excerpts([Store(store)], Sampling(seconds=0.1, by=by), 3)
    draws, audio = excerpts.batch(positions)
    assert draws == [excerpts.draw(position) for position in positions]
    alone = [excerpts.batch([at])[1] for at in positions]
    np.testing.assert_array_equal(audio, np.reshape(alone, (-1, 1, 1600)))


def test_slow_reads_are_made_side_by_side(store, monkeypatch):
    excerpts, readers, pread = Excerpts([Store(store)], Sampling(), 0), set(), os.pread
    wanted = [excerpts.batch([position])[1][0] for position in range(30)]

    def slowly(*arguments):
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.002)  # which the sampler takes for a slow disk
        else:  # no read ends until three are waiting at once
            readers.add(threading.get_ident())
            wait_until(lambda: len(readers) > 2)
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", slowly)
    monkeypatch.setattr("hvdac.sampling.sampler._THREADED_SECONDS", 600)
    np.testing.assert_array_equal(excerpts.batch(range(30))[1], wanted)
    assert len(readers) > 2


@pytest.fixture
def stereo():
    channels = np.round(np.stack([voice(3), 0.5 * voice(3, pitch=310, seed=1)]) * 32768) / 32768
    write("in/a.wav", voice(0.1))
    write("in/b.wav", (channels.T * 32768).astype(np.int16))
    return Store(make_store("kept", "in", channels="keep", mel=4)), channels


def test_kept_channels_are_exact_and_their_mean_is_the_mixed_store(stereo):
    store, channels = stereo
    mixed = Store(make_store("mixed", "in", mel=4))
    assert [store.shape(0), store.shape(1), mixed.shape(1)] == [(1, 1600), (2, 48000), (1, 48000)]
    assert store.recording(1).loudness == pytest.approx(mixed.recording(1).loudness, abs=1e-3)
    np.testing.assert_allclose(store.mel(1), mixed.mel(1), atol=0.01)
    assert store.header["digest"] != mixed.header["digest"]

    @given(st.integers(-50000, 50000), st.none() | st.integers(-50000, 50000))
    def check(start, stop):
        wanted = channels[:, start:stop]
        np.testing.assert_array_equal(store.audio(1, start, stop, mono=False), wanted)
        np.testing.assert_array_equal(store.audio(1, start, stop), wanted.mean(0))

    check()


def test_kept_channels_are_resampled_each_alone(stereo):
    kept = Store(make_store("up", "in", channels="keep", sample_rate=24000))
    split = Store(make_store("split", "in", channels="split", sample_rate=24000))
    np.testing.assert_allclose(
        kept.audio(1, mono=False), [split.audio(1), split.audio(2)], atol=3e-5
    )
    np.testing.assert_allclose(kept.power(1, mono=False), [split.power(1), split.power(2)], 1e-3)


@pytest.mark.parametrize(("rule", "used"), [("mix", {None}), ("first", {0}), ("random", {0, 1})])
def test_the_rule_for_a_mono_model(stereo, rule, used):
    store, channels = stereo
    sampling = Sampling(mono=rule, shift_phase=False)
    draws, audio = Excerpts([store], sampling, 0).batch(range(24))
    assert {draw.channel for draw in draws if draw.recording == 1} == used
    for draw, [found] in zip(draws, audio, strict=True):
        if draw.recording == 1:
            whole = channels.mean(0) if draw.channel is None else channels[draw.channel]
            assert np.corrcoef(found, whole[draw.start :][: len(found)])[0, 1] > 0.9999
    clips = Clips(store, sampling, 100)
    assert loudness(clips[clips.recordings.index(1)], 16000) == pytest.approx(-16, abs=0.01)


def test_sampling_by_duration_and_the_warning_that_suggests_it(monkeypatch):
    monkeypatch.setattr(mix, "_RUN", 4)
    for number in range(30):
        write(f"in/{number:02}.wav", voice(4 if number == 17 else 0.001 * (1 + number)))
    store = Store(make_store("store", "in"))
    (warning,) = summarise(store)["warnings"]
    assert "90% of this group's audio, but get 3.3%" in warning["reason"]
    assert "data.by=duration" in warning["reason"]
    by_duration = mix.Mix([store, store], {}, 0, "duration")
    ends = np.cumsum([*store.lengths, *store.lengths])
    for number, end in enumerate(ends):  # each recording gets exactly its own samples
        first = end - store.lengths[number % 30]
        assert {by_duration.groups[0].at_sample(at)[1] for at in (first, end - 1)} == {number % 30}
    drawn = Counter(by_duration[position][1] for position in range(1000))
    assert 860 < drawn[17] < 940 and len(drawn) > 20


@given(st.integers(1, 700), st.binary(max_size=3))
def test_the_keyed_shuffle_is_a_permutation(count, key):
    assert sorted(mix.permuted(place, count, key) for place in range(count)) == list(range(count))


def test_the_keyed_shuffle_is_even():
    count = 40_000_000
    found = np.array([mix.permuted(place, count, b"key") for place in range(4000)]) / count
    assert np.abs(np.histogram(found, 10, (0, 1))[0] - 400).max() < 70
    assert abs(np.corrcoef(found[1:], found[:-1])[0, 1]) < 0.05


def test_a_large_corpus_is_dealt_without_a_table_unless_it_has_format_1(words, monkeypatch):
    def two_rounds(store):
        stream = mix.Mix([store], {}, 0)
        return np.reshape([stream[position][1] for position in range(120)], (2, 60))

    store = Store(words)
    with_table = two_rounds(store)
    monkeypatch.setattr(mix, "MAX_SHUFFLE_TABLE", 59)
    keyed = two_rounds(store)
    assert (np.sort(keyed) == np.arange(60)).all() and (keyed[0] != keyed[1]).any()
    assert (keyed != with_table).any()
    store.header["format"] = 1
    np.testing.assert_array_equal(two_rounds(store), with_table)
