"""Excerpts and their tracks line up to the sample. The audio and the frames hold their places."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support import make_store, voice, write

import hvdac
from hvdac import Store
from hvdac.sampling.sampler import Excerpts, Sampling

RATE, LENGTH = 16000, 2000
LENGTHS = 300, 1999, 2000, 2001, 9000, 30001


@pytest.fixture
def ramps():
    """Sample n of each recording is (n + 1) / 32768."""
    for number, length in enumerate(LENGTHS):
        write(f"in/{number}.wav", np.arange(1, length + 1, dtype=np.int16), subtype="PCM_16")
    return make_store("store", "in")


def add_places(name, hop, **options):
    def places(number):
        return np.arange(math.ceil(LENGTHS[number] / hop)) * float(hop)

    return hvdac.add_track("store", name, places, hop=hop, **options)


def drawn(*names, stereo=False, margins=None, **settings):
    sampling = Sampling(seconds=LENGTH / RATE, tracks=names, min_loudness=-200, **settings)
    excerpts = Excerpts([Store("store")], sampling, 0, stereo, margins)
    draws, audio = excerpts.batch(range(120))
    return zip(draws, audio if stereo else audio[:, 0], strict=True)


@pytest.mark.parametrize(
    "hops", [[1], [320], [2000], [Fraction(81920, 441)], [320, 160, 128], [Fraction(400, 3), 250]]
)
def test_every_frame_lies_at_its_sample(ramps, hops):
    for number, hop in enumerate(hops):
        add_places(f"t{number}", hop)
    starts = set()
    for draw, audio in drawn(*(f"t{number}" for number in range(len(hops)))):
        real = min(LENGTH, LENGTHS[draw.recording] - draw.start)
        np.testing.assert_array_equal(audio[:real] * 32768 - 1, draw.start + np.arange(real))
        assert not audio[real:].any()
        for hop, (frames, offset, _) in zip(hops, draw.frames.windows.values(), strict=True):
            within = math.ceil(real / hop)
            assert len(frames) == math.ceil(LENGTH / hop) and offset == 0
            wanted = draw.start + np.arange(within) * float(hop)
            np.testing.assert_allclose(frames[:within], wanted, 0, 0.5 if hop % 1 else 1e-9)
            assert (frames[within:] == frames[within - 1]).all()
        starts.add(draw.start)
    assert len(starts) > 4


def test_a_track_whose_frames_seldom_meet_the_firsts_gives_its_nearest(ramps):
    add_places("first", 512), add_places("second", 441)
    errors = []
    for draw, _ in drawn("first", "second"):
        first, second = (window.frames[0] for window in draw.frames.windows.values())
        assert first == draw.start
        errors.append(abs(second - draw.start))
    assert 0 < max(errors) <= 441 / 2


def test_a_track_of_long_frames_leaves_no_audio_unheard(ramps):
    add_places("speaker", 10000), add_places("fine", 100)
    starts = set()
    for draw, _ in drawn("speaker", "fine"):
        (middle,), (first, *_) = (window.frames for window in draw.frames.windows.values())
        assert (middle, first) == ((draw.start + LENGTH // 2) // 10000 * 10000, draw.start)
        starts.add(draw.start)
    assert len(starts) > 25


def test_margins_are_the_frames_around_and_stay_within_the_recording(ramps):
    add_places("codes", 100)
    offsets = set()
    for draw, _ in drawn(margins={"codes": (30, 20)}):
        frames, offset, _ = draw.frames.windows["codes"]
        assert len(frames) == 70 and frames[offset] == draw.start
        assert LENGTHS[draw.recording] < 7000 or (np.diff(frames) == 100).all()
        assert offset >= 30 or frames[0] == 0
        assert offset <= 30 or frames[-1] == (LENGTHS[draw.recording] - 1) // 100 * 100
        offsets.add(np.sign(offset - 30))
    assert offsets == {-1, 0, 1}


def test_an_invariant_track_leaves_the_levelling_and_the_phase_shift(ramps):
    add_places("labels", 1, invariant=True)
    assert not Excerpts([Store("store")], Sampling(tracks=("labels",)), 0).are_exact
    for (draw, audio), (_, without) in zip(drawn("labels"), drawn(), strict=True):
        np.testing.assert_array_equal(audio, without)
        assert draw.frames.windows["labels"].frames[0] == draw.start


@pytest.mark.parametrize("mono", ["mix", "random"])
def test_an_excerpt_is_the_very_audio_that_the_encoder_heard(weights, mono):
    swelling = voice(1) * np.linspace(0.05, 1, RATE, dtype=np.float32)
    write("in/both.wav", np.stack([swelling, voice(1, pitch=310) / 9], 1))
    write("in/opposed.wav", np.stack([-0.9 * swelling, swelling], 1))
    make_store("store", "in", channels="keep")
    store, codec = hvdac.tokenize(weights, "store", track="codes"), hvdac.load(weights)
    heard = [store.audio(0), store.audio(1, mono=False)[1]]
    tokens = [codec.encode(audio, RATE) for audio in heard]
    for draw, audio in drawn("codes", mono=mono):
        own, first = tokens[draw.recording], draw.start // codec.module.hop_length
        gain = draw.frames.place.gain
        assert gain == pytest.approx(own.gain, 0.01)  # a channel is measured by the stored powers
        np.testing.assert_allclose(audio, gain * heard[draw.recording][draw.start :][:LENGTH], 1e-6)
        frames = draw.frames.windows["codes"].frames
        assert (frames == own.codes[first : first + len(frames)]).mean() > 0.9
