from collections import Counter

import numpy as np
import pyloudnorm
import pytest
import torch
from audiotools import AudioSignal
from audiotools.data import transforms
from hypothesis import given
from hypothesis import strategies as st
from support import finished_excerpts, make_store, voice, write

from hvdac import Store, UserError
from hvdac.audio.loudness import Weighting, level, loudness
from hvdac.engine.prefetch import prefetched
from hvdac.sampling.mix import Mix
from hvdac.sampling.sampler import Clips, Excerpts, Sampling
from hvdac.tasks.codec.finishing import finished, target_of, turn_of


@pytest.mark.parametrize("rate", [16000, 24000, 44100])
@pytest.mark.parametrize(
    ("seconds", "shape"), [(0.38, "plain"), (0.38, "click"), (0.38, "silent"), (2.03, "fading")]
)
def test_an_excerpt_is_finished_as_descripts_transforms_finish_it(rate, seconds, shape):
    samples = voice(seconds, rate)
    if shape == "click":
        samples *= 0.02
        samples[999] = 0.9
    samples *= {"silent": 1e-5, "fading": np.geomspace(1, 1e-3, len(samples))}.get(shape, 1)
    signal = AudioSignal(torch.tensor(samples)[None, None], rate)
    assert loudness(samples, rate) == pytest.approx(float(signal.loudness()), abs=0.01)
    signal.normalize(-16).ensure_max_of_audio()
    transforms.ShiftPhase().transform(
        signal, ShiftPhase={"shift": torch.tensor([1.1]), "mask": torch.tensor([True])}
    )
    wanted = signal.audio_data[0, 0].numpy()
    given, *how = (torch.tensor(x)[None] for x in (samples[None], target_of(-16), turn_of(1.1)))
    levelled = finished(given, rate, how[0], None)[0, 0]
    np.testing.assert_allclose(levelled, level(samples, rate, -16), 1e-4)
    found = finished(given, rate, *how)[0, 0].numpy()
    assert found.dtype == np.float32
    assert np.linalg.norm(found - wanted) < 2e-3 * np.linalg.norm(wanted)


@given(st.integers(0, 2**70), st.lists(st.integers(0, 10**10), min_size=1, max_size=4))
def test_an_excerpt_depends_on_seed_and_position_alone(store, seed, positions):
    first, second, other = (Excerpts([Store(store)], Sampling(), s) for s in (seed, seed, seed + 1))
    wanted = dict(zip(positions, zip(*first.batch(positions), strict=True), strict=True))
    for position in reversed(positions):
        [draw], [audio] = second.batch([position])
        assert audio.shape == (1, 6080) and draw[1:] == wanted[position][0][1:]
        np.testing.assert_array_equal(audio, wanted[position][1])
        assert other.draw(position)[1:] != draw[1:]


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 0.1, 1 / 3]))
def test_groups_take_turns_and_deal_without_replacement(store, seed, low, high, unit):
    mix = Mix([Store(store)], {"low": low * unit, "high": high * unit}, seed)
    drawn = np.array([mix[position][1] for position in range(10 * (low + high))])
    from_low = drawn < 5
    assert (
        np.abs(np.cumsum(from_low) - np.arange(1, len(drawn) + 1) * low / (low + high)).max() <= 1
    )
    assert (np.sort(drawn[from_low].reshape(-1, 5)) == np.arange(5)).all()
    assert (np.sort(drawn[~from_low].reshape(-1, 2)) == [5, 6]).all()


def test_several_stores(store):
    write("low/more.wav", voice(1))
    write("third/a.wav", voice(1))
    stores = [Store(store), Store(make_store("second", "low", "third"))]
    mix = Mix(stores, {"high": 0}, 0)
    drawn = Counter(one.recording(number).id for one, number in map(mix.__getitem__, range(12)))
    assert drawn == {"a.wav": 6, "more.wav": 1} | {f"{i}.wav": 1 for i in range(5)}
    with pytest.raises(UserError, match="the groups are: low, high, third"):
        Mix(stores, {"lo": 1}, 0)


def test_silence_is_avoided_without_reading_samples(monkeypatch):
    write("in/a.wav", np.concatenate([voice(10) * 0.01, voice(10)]))
    excerpts = Excerpts([Store(make_store("store", "in"))], Sampling(), 0)
    monkeypatch.setattr(Store, "audio", None)
    starts = np.array([excerpts.draw(position).start for position in range(500)])
    assert (starts < 160000 - 6080 - 256).mean() < 0.02  # eight quiet tries in a row: 1 in 256
    assert len(set(starts)) > 490


def test_a_short_recording_is_padded_and_levelled():
    write("in/a.wav", voice(0.2))
    excerpt = finished_excerpts(Store(make_store("store", "in")), Sampling(shift_phase=False), [0])[
        0, 0
    ]
    assert excerpt[:3200].any() and not excerpt[3200:].any()
    assert loudness(excerpt, 16000) == pytest.approx(-16, abs=0.01)


def test_validation_clips_are_distinct_and_from_every_group(store):
    assert sorted(Clips(Store(store), Sampling(), 2048).recordings) == list(range(7))
    few = Clips(Store(store), Sampling(valid_clips=4, valid_seconds=0.15), 2048)
    assert sum(number < 5 for number in few.recordings) == 2
    assert [len(few[i]) for i in range(4)] == [2400] * 4


def test_prefetching_keeps_the_order_and_passes_errors_on():
    batches = prefetched(lambda step: 12 // (8 - step), 5)
    assert [next(batches) for _ in range(3)] == [4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(batches)


@given(st.sampled_from([8000, 44100, 192000]), st.integers(0, 400))
def test_k_weighting_in_pieces_equals_the_reference_filter(rate, runs):
    samples = voice(2)[:25600] + 0.3
    wanted = samples.astype(float)
    for stage in pyloudnorm.Meter(rate)._filters.values():
        wanted = stage.apply_filter(wanted)
    weighting = Weighting(rate)
    found = np.concatenate([weighting(samples[: 64 * runs]), weighting(samples[64 * runs :])])
    np.testing.assert_allclose(found, wanted, atol=1e-4)
