"""Ordinary files that a decoder alone would misread, cut short or wrongly call damaged."""

import io
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support import HVDAC, cli, make_store, read_whole, run, voice, write

from hvdac import Store
from hvdac.audio.decode import AudioFile
from hvdac.store.index import notes_of

EXTRACT = ["features", "extract", "in", "--sample-rate", 16000, "--out"]


def packed(samples, rate=16000, kind="WAV", subtype=None):
    data = io.BytesIO()
    soundfile.write(data, samples, rate, subtype, format=kind)
    return data.getvalue()


def encoded(kind, codec, samples, rate=16000, layout="mono", streams=1, title=None, **options):
    data = io.BytesIO()
    with av.open(data, "w", kind, options=options) as container:
        container.metadata.update({"title": title} if title else {})
        for stream in [container.add_stream(codec, rate, layout=layout) for _ in range(streams)]:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


def extracted(name, data, **settings):
    """Returns the store of one file beside a good one, and the reasons in its notes."""
    write("in/~good.wav", voice(0.1))
    Path("in", name).write_bytes(data)
    store = Store(make_store("store", "in", **settings))
    return store, *([note[1] for note in notes_of(store, kind)] for kind in ("skipped", "warnings"))


def stale_wav(data, claimed):
    header = data[:4] + struct.pack("<I", 36 + claimed) + data[8:40] + struct.pack("<I", claimed)
    return header + data[44:]


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None), ("WAV", "IMA_ADPCM"), ("WAV", "GSM610")],
)
def test_a_segment_equals_that_slice_of_the_whole(kind, subtype, monkeypatch):
    for module in ("decode", "ffmpeg"):
        monkeypatch.setattr(f"hvdac.audio.{module}.FRAMES", 5000)
    samples = voice(4)
    samples[::4001] += 0.6  # clicks make Vorbis change its block size
    Path("a").write_bytes(packed(samples, kind=kind, subtype=subtype))
    whole, audio = read_whole(Path("a"))[0], AudioFile("a")
    if kind != "MP3":
        np.testing.assert_array_equal(whole[:, 0], soundfile.read("a", len(whole), dtype="f4")[0])

    @given(st.integers(0, 63000), st.integers(1, 20000))
    def check(start, length):
        found = np.concatenate([*audio.blocks(start, start + length)])
        np.testing.assert_array_equal(found, whole[start : start + length])

    check()


def test_overlapping_segments_cost_one_pass(monkeypatch):
    monkeypatch.setattr("hvdac.audio.decode.FRAMES", 5000)
    write("a.ogg", voice(5))
    Path("m.csv").write_text("path,start,end\n" + "".join(f"a.ogg,{i},{i + 2}\n" for i in range(4)))
    passes, rewind = [], AudioFile._rewind
    monkeypatch.setattr(AudioFile, "_rewind", lambda self: passes.append(rewind(self)))
    assert Store(make_store("store", "m.csv")).lengths.tolist() == [32000] * 4 and len(passes) == 1


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "FLAC", "OGG"])
def test_joined_files_are_read_to_the_end(kind):
    parts = [packed(voice(1, seed=seed), kind=kind) for seed in (0, 0, 1)]
    store, skipped, warnings = extracted("joined", b"".join(parts))
    wanted = np.concatenate([soundfile.read(io.BytesIO(part))[0] for part in parts])
    np.testing.assert_allclose(store.audio(0), wanted, atol=1e-4)
    assert not skipped and not warnings


@pytest.mark.parametrize(
    "options",
    [{}, {"write_xing": "0"}, {"write_id3v1": "1", "title": "A"}, {"title": "long " * 3000}],
    ids=["xing", "bare", "two tags", "long tag"],
)
def test_joined_mp3s_are_whole(options):
    part = encoded("mp3", "mp3", voice(2), **options)
    store, skipped, warnings = extracted("joined.mp3", 3 * part)
    assert 6 <= store.lengths[0] / 16000 < 6.5 and not skipped and not warnings


def test_an_mp3_whose_length_can_only_be_estimated_is_not_called_truncated():
    data = io.BytesIO()
    samples = np.concatenate([np.zeros(44100), voice(3, 44100)])
    soundfile.write(data, samples, 44100, format="MP3", bitrate_mode="VARIABLE")
    store, _, warnings = extracted("vbr.mp3", data.getvalue().replace(b"Xing", bytes(4)))
    assert 4 <= store.lengths[0] / 16000 < 4.2 and not warnings


def test_a_file_whose_rate_and_channels_change_is_converted_and_says_so():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    parts = [(22050, "mono"), (44100, "stereo")]
    data = b"".join(encoded("mp3", "mp3", voice(2, rate), rate, to, **bare) for rate, to in parts)
    store, _, (warning,) = extracted("changes.mp3", data)
    assert 4 <= store.lengths[0] / 16000 < 4.2 and "44100 Hz" in warning
    for start in (8000, 44000):  # the pitch is right on both sides
        spectrum = np.abs(np.fft.rfft(store.audio(0, start, start + 16000)))
        assert abs(spectrum.argmax() - 200) < 40


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF - 36, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_whole(size):
    data = packed(voice(1))
    streamed = data[:4] + struct.pack("<I", min(size + 36, 2**32 - 1)) + data[8:40]
    store, skipped, warnings = extracted("a.wav", streamed + struct.pack("<I", size) + data[44:])
    np.testing.assert_allclose(store.audio(0), voice(1), atol=1e-4)
    assert not skipped and not warnings


@pytest.mark.parametrize(
    "tail", [b"LIST" + struct.pack("<I", 999) + b"x" * 1000, b"ID3" + b"x" * 999, bytes(5000)]
)
def test_a_tag_or_padding_after_a_wav_is_no_audio(tail):
    store, _, warnings = extracted("a.wav", packed(voice(1)) + tail)
    assert store.lengths[0] == 16000 and not warnings


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("stale.wav", lambda: stale_wav(packed(voice(3)), 16000), "80,000 bytes that lie past"),
        ("two.au", lambda: 2 * packed(voice(1), kind="AU"), "bytes that lie past"),
        ("stems.mp4", lambda: encoded("mp4", "aac", voice(1), streams=5), "its 5 audio streams"),
        ("stems.ogg", lambda: encoded("ogg", "flac", voice(1), streams=2), "its 2 audio streams"),
    ],
)
def test_audio_that_is_left_out_is_a_warning_that_strict_makes_fatal(name, make, reason, capsys):
    store, _, (warning,) = extracted(name, make())
    assert len(store) == 2 and reason in warning
    for out in ("new", "store"):
        assert reason in cli(capsys, *EXTRACT, out, "--strict", status=2).err


@pytest.mark.parametrize("suffix", ["pcm", "raw", "wav", "ul"])
def test_bare_samples_are_never_taken_for_a_format(suffix):
    """The first samples are those that FFmpeg or libsndfile takes for some format's signature."""
    samples = (voice(1) * 32767).astype("<i2")
    starts = [(4, 5, -1, -5), (1025, 3, 2, 1), (-1025, 144, 0, 0), (-1, -1, -1, -1), (0, 0, 0, 0)]
    Path("in").mkdir()
    for number, start in enumerate(starts):
        samples[:4] = start
        Path(f"in/{number}.{suffix}").write_bytes(samples.tobytes())
    store, skipped, _ = extracted("empty.txt", b"")
    assert list(store.column("id")) == ["~good.wav"]
    if suffix in ("pcm", "raw"):
        assert len(skipped) == 5 and all("no header" in one and "s16le" in one for one in skipped)


def test_an_mp3_under_another_name_is_read():
    store, _, _ = extracted("a.wav", encoded("mp3", "mp3", voice(1), id3v2_version="0"))
    assert store.lengths[0] == 16000


@pytest.mark.parametrize("name", ["a.wav", "a.tar", "a.parquet", "a.csv"])
def test_a_git_lfs_pointer_is_named(name, capsys):
    Path(name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\n")
    command = ["features", "extract", name, "--sample-rate", 16000, "--out", "store"]
    assert "git lfs pull" in cli(capsys, *command, status=2).err


# Makes reads of any file called flaky.* fail with EIO once they reach its 20,000th byte.
FAILING_READS = """
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
static bool fails(int file, off_t end) {
    char link[64], name[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (end < 20000 || readlink(link, name, 4095) < 0 || !strstr(name, "/flaky.")) return false;
    errno = EIO;
    return true;
}
extern "C" ssize_t read(int file, void *to, size_t count) {
    static auto real = (decltype(&read))dlsym(RTLD_NEXT, "read");
    return fails(file, lseek(file, 0, SEEK_CUR) + count) ? -1 : real(file, to, count);
}
extern "C" ssize_t pread64(int file, void *to, size_t count, off64_t at) {
    static auto real = (decltype(&pread64))dlsym(RTLD_NEXT, "pread64");
    return fails(file, at + count) ? -1 : real(file, to, count, at);
}
"""


@pytest.fixture(scope="module")
def failing_reads(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "failing.so"
    command = ["c++", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-xc++", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=FAILING_READS.encode(), check=True, timeout=120)
    return {"LD_PRELOAD": str(library)}


@pytest.mark.parametrize("suffix", ["wav", "mp3", "tar"])
def test_a_failing_disk_skips_nothing_and_the_same_command_carries_on(
    suffix, failing_reads, capsys
):
    if suffix == "tar":
        write("a.wav", voice(10))
        Path("in").mkdir()
        subprocess.run(["tar", "cf", "in/flaky.tar", "a.wav"], check=True, timeout=60)
    else:
        write(f"in/flaky.{suffix}", voice(10))
    said = run(*HVDAC, *EXTRACT, "store", env=failing_reads, status=1)
    assert f"flaky.{suffix}: Input/output error. Run the command again" in said
    cli(capsys, *EXTRACT, "store", "--strict")
    assert Store("store").lengths.tolist() == [160000]
