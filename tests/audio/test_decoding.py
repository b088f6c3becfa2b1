"""What goes into a store, and what is kept out."""

import json
import os
import re
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pyloudnorm
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_store, read_whole, voice, write
from torchaudio.transforms import MelSpectrogram

from hvdac import Store, UserError, extract
from hvdac.audio.decode import AudioFile
from hvdac.audio.spectra import LogMel
from hvdac.store.summary import summarise


def encode(path, codec, samples, rate=16000):
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


def notes(store, kind):
    return {Path(note["path"]).name: note["reason"] for note in summarise(Store(store))[kind]}


def test_16_bit_audio_is_exact_and_any_slice_is_right():
    whole = np.random.default_rng(0).integers(-32768, 32768, 3001).astype(np.int16)
    whole[:600] //= 1000
    whole[700:702] = -32768, 32767
    write("in/a.wav", whole[:77])
    write("in/b.wav", whole)
    store = Store(make_store("store", "in"))

    @given(st.integers(-3100, 3100), st.none() | st.integers(-3100, 3100))
    def check(start, stop):
        np.testing.assert_array_equal(store.audio(1, start, stop), whole[start:stop] / 32768)

    check()


@pytest.mark.parametrize(("gain", "subtype"), [(1, "PCM_24"), (40, "FLOAT"), (1e-6, "FLOAT")])
def test_any_level_survives(gain, subtype):
    samples = gain * voice(1)
    write("in/a.wav", samples, subtype=subtype)
    error = Store(make_store("store", "in")).audio(0) - samples
    assert np.linalg.norm(error) < 10 ** (-85 / 20) * np.linalg.norm(samples)


def test_resampling_and_loudness_across_blocks():
    samples = voice(20, 44100) * np.repeat([1, 0.01], 441000).astype(np.float32)
    write("in/a.wav", samples, 44100, subtype="FLOAT")
    store = Store(make_store("store", "in"))
    wanted = soxr.resample(samples, 44100, 16000)
    np.testing.assert_allclose(store.audio(0), wanted, atol=3e-5)
    reference = pyloudnorm.Meter(16000).integrated_loudness(wanted)
    assert store.recording(0).loudness == pytest.approx(reference, abs=0.1)


def test_content_decides_the_format():
    encode("in/a.m4a", "alac", voice(1))
    encode("in/b.mp3", "mp3", voice(1))
    encode("in/c.g722", "g722", voice(1))
    write("in/d.mp3", voice(1), format="FLAC")
    write("in/e", voice(1), format="OGG")
    write("in/f.raw", voice(1), format="WAV")
    Path("in/a.m4a").rename("in/a.WAV")
    store = Store(make_store("store", "in"))
    assert store.lengths.tolist() == [16000] * 6 and not notes("store", "warnings")


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "alac"), ("a.flac", "flac")])
def test_segments_in_any_order_are_exact(name, codec):
    encode(name, codec, voice(10))
    whole, audio = read_whole(Path(name))[0], AudioFile(name)
    for start, stop in [(5, 70000), (69000, 69001), (131000, None), (3, 9), (159990, 170000)]:
        np.testing.assert_array_equal(
            np.concatenate([*audio.blocks(start, stop)]), whole[start:stop]
        )
    assert not list(audio.blocks(170000))


def test_clutter_does_no_harm():
    for name in ("in/a.wav", "in/sub/b.wav", "elsewhere/c.wav", "neighbour.wav"):
        write(name, voice(0.1))
    for name in ("._a.wav", ".DS_Store", "cover.jpg", "README", "notes.xyz"):
        Path("in", name).write_text("not audio")
    Path("in/list").write_text("ffconcat version 1.0\nfile a.wav\n")  # FFmpeg would follow it
    os.mkfifo("in/pipe")
    for link, target in (("sub/loop", ".."), ("up", ".."), ("linked", "../elsewhere")):
        Path("in", link).symlink_to(target)
    write("in/plain.wav", voice(0.1)).rename(os.fsdecode(b"in/caf\xe9.wav"))
    store = Store(make_store("store", "in"))
    assert list(store.column("id")) == ["a.wav", "caf\\udce9.wav", "linked/c.wav", "sub/b.wav"]
    assert not notes("store", "skipped") and store.header["not_audio"] == 5


def test_broken_files_are_skipped_and_leave_no_trace(capsys):
    write("in/z-good.wav", voice(1))
    clean = Store(make_store("clean", "in", mel=8)).header
    Path("in/empty.wav").touch()
    Path("in/text.flac").write_text("hello" * 100)
    Path("in/dangling.wav").symlink_to("gone")
    write("in/frameless.wav", voice(0))
    write("in/late-nan.wav", np.append(voice(14), np.nan), subtype="FLOAT")
    extract = ["features", "extract", "in", "--sample-rate", 16000, "--mel", 8, "--out"]
    assert "Skipped: 5" in cli(capsys, *extract, "store").err
    assert "not finite" in notes("store", "skipped")["late-nan.wav"]
    header = Store("store").header
    assert (header["digest"], header["mel"]) == (clean["digest"], clean["mel"])
    for out in ("strict", "store"):
        assert "dangling.wav" in cli(capsys, *extract, out, "--strict", status=2).err
    with pytest.raises(UserError, match="unfinished"):
        Store("strict")


def test_a_source_with_nothing_usable_is_fatal(corpus, capsys):
    Path("bad").mkdir()
    extract = ["features", "extract", corpus / "low", "bad", "--sample-rate", 16000, "--out", "s"]
    assert "holds no audio" in cli(capsys, *extract, status=2).err
    Path("bad/a.wav").touch()
    assert re.search("bad has no usable audio.*empty", cli(capsys, *extract, status=2).err)
    assert not Path("s/store.json").exists()


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "aiff"])
def test_a_truncated_file_is_kept_with_a_warning(suffix):
    cut = write(f"in/cut.{suffix}", voice(10))
    write(f"in/whole.{suffix}", voice(10))
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    lengths = Store(make_store("store", "in")).lengths
    assert 50000 < lengths[0] < 90000 and lengths[1] == 160000
    assert list(notes("store", "warnings")) == [cut.name]
    with pytest.raises(UserError, match=f"{cut.name}: truncated.*--strict"):
        extract("in", "strict", sample_rate=16000, strict=True, workers=1)


@pytest.mark.parametrize("blocks", [25, 26])
def test_a_whole_gsm_file_is_not_called_truncated(blocks, capsys):
    Path("in").mkdir()
    soundfile.write("in/a.wav", voice(blocks * 0.04, 8000), 8000, "GSM610")
    data = Path("in/a.wav").read_bytes()
    Path("in/cut.wav").write_bytes(data[: len(data) // 2])
    assert Store(make_store("store", "in", sample_rate=8000)).lengths[0] == 320 * blocks
    assert list(notes("store", "warnings")) == ["cut.wav"]
    assert "2 recordings, 1.5 seconds at" in cli(capsys, "features", "info", "store").out


def test_channels(capsys):
    left, right = voice(1), voice(1, pitch=310, seed=1)
    write("in/opposed.wav", np.stack([left, -0.95 * left], 1))
    write("in/stereo.wav", np.stack([left, right], 1))
    mixed = Store(make_store("mixed", "in"))
    np.testing.assert_allclose(mixed.audio(1), (left + right) / 2, atol=1e-4)
    np.testing.assert_allclose(mixed.audio(0), left, atol=1e-4)  # the mean would be silence
    assert list(notes("mixed", "warnings")) == ["opposed.wav"]
    assert "2 recordings are mixed down" in cli(capsys, "features", "info", "mixed").out
    split = Store(make_store("split", "in", channels="split"))
    assert split.recording(3).id == "stereo.wav#1" and split.header["channels"] == "split"
    np.testing.assert_allclose(split.audio(3), right, atol=1e-4)
    assert not notes("split", "warnings")


def test_a_group_that_is_mostly_upsampled_is_warned_of(corpus):
    make_store("store", corpus / "low", corpus / "high", sample_rate=22050)
    assert list(notes("store", "warnings")) == ["low"]


def test_mel_frames_and_their_statistics():
    for seed, seconds in enumerate((0.001, 1, 14.003)):
        write(f"in/{seed}.wav", voice(seconds, seed=seed))
    store = Store(make_store("store", "in", mel=40))
    frames = [store.mel(i) for i in range(3)]
    assert [len(one) for one in frames] == [1, 100, 1401]
    window = {"n_fft": 512, "win_length": 400, "hop_length": 160, "pad_mode": "constant"}
    mel = MelSpectrogram(16000, **window, n_mels=40, norm="slaney", mel_scale="slaney")
    power = mel(torch.from_numpy(store.audio(2))).numpy()
    np.testing.assert_allclose(frames[2], np.log(power.T), atol=0.01)
    joined = np.concatenate(frames, dtype=float)
    np.testing.assert_allclose(store.header["mel"]["mean"], joined.mean(0), rtol=1e-10)
    np.testing.assert_allclose(store.header["mel"]["std"], joined.std(0), rtol=1e-8)


@given(st.sampled_from([8000, 22050, 44100]), st.integers(1, 3000), st.integers(0, 3000))
def test_mel_frames_do_not_depend_on_the_pieces(rate, length, cut):
    samples, mel = voice(1)[:length], LogMel(rate, 8)
    pieces = np.concatenate([mel(samples[:cut], False), mel(samples[cut:], True)])
    assert len(pieces) == -(-length // mel.hop)
    np.testing.assert_allclose(pieces, LogMel(rate, 8)(samples, True), atol=1e-4)


def test_a_long_recording_is_streamed():
    write("in/long.wav", np.tile(voice(10), 120))  # 77 MB as float32
    tracemalloc.start()
    make_store("store", "in")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6 and Store("store").lengths[0] == 1200 * 16000


def test_every_public_file_that_a_decoder_reads_has_the_right_length(shared):
    checked = 0
    for line in (shared / "formats/SOURCES.md").read_text().splitlines():
        name, *readers = [cell.strip() for cell in line.split("|")[1:]] or [""]
        lengths = [int(n) for cell in readers for n in re.findall(r"^\d+ / \d+ / (\d+)", cell)]
        if lengths and lengths[-1]:
            (path,) = (shared / "formats").glob(f"*/{name}")
            found = len(read_whole(path)[0])
            # FFmpeg's versions differ in whether they drop an encoder's padding.
            assert found == lengths[-1] or (
                path.suffix == ".m4a" and 44100 <= found < lengths[-1]
            ), name
            checked += 1
    assert checked == 58


def test_no_public_file_crashes_an_extraction(shared):
    store = Store(make_store("store", shared / "formats"))
    assert len(store) >= 58 and all(notes("store", "skipped").values())


@pytest.mark.slow
def test_all_the_real_audio_goes_in(shared, capsys):
    folders = [shared / "audio" / name for name in ("digits", "music", "sounds", "speech", "valid")]
    cli(capsys, "features", "extract", *folders, "--sample-rate", 16000, "--out", "s", "--strict")
    found = json.loads(cli(capsys, "features", "info", "s", "--json").out)
    assert [group["items"] for group in found["groups"].values()] == [1200, 15, 10, 136, 14]
    assert [warning["path"] for warning in found["warnings"]] == ["digits"]


def test_shuffled_segments_decode_each_channel_once(monkeypatch):
    write("a.mp3", np.stack([voice(20), voice(20, pitch=300)], 1))
    offsets = np.random.default_rng(0).permutation(20)
    Path("m.csv").write_text("path,offset,duration\n" + "".join(f"a.mp3,{i},1\n" for i in offsets))
    passes, rewind = [], AudioFile._rewind
    monkeypatch.setattr(AudioFile, "_rewind", lambda self: passes.append(rewind(self)))
    store = Store(make_store("store", "m.csv", channels="split"))
    assert len(passes) == 2 and store.column("channel").tolist() == [0, 1] * 20
    assert store.recording(15).offset == 7
    np.testing.assert_allclose(
        store.audio(15), read_whole(Path("a.mp3"))[0][112000:128000, 1], atol=1e-4
    )
