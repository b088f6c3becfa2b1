"""What a mono codec takes of a store that keeps its channels."""

import numpy as np
import pytest
from support import MICRO, make_store, voice, write

import hvdac
from hvdac.sampling.sampler import Excerpts, Sampling

LEFT, OTHER = voice(0.5), voice(0.5, pitch=310, seed=1)


def stores(right):
    """Returns a store of LEFT and `right`, and one of LEFT alone."""
    write("both/a.wav", np.stack([LEFT, right], 1))
    write("left/a.wav", LEFT)
    return make_store("kept", "both", channels="keep"), make_store("alone", "left")


def test_training_hears_one_channel_where_the_mean_cancels():
    sampling = Sampling(seconds=0.2)
    kept, alone = (
        Excerpts([hvdac.Store(path)], sampling, 0).batch([0])[1] for path in stores(-LEFT)
    )
    np.testing.assert_array_equal(kept, alone)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The audio's 2 channels give way to channel 0")
@pytest.mark.parametrize(
    ("rule", "right"), [("mix", -LEFT), ("first", OTHER)], ids=["mix", "first"]
)
def test_tokens_scores_and_encode_follow_the_codecs_own_rule(rule, right):
    kept, alone = stores(right)
    settings = {"steps": 1, "data": {"mono": rule}, "phases": {"reconstruction": None}}
    hvdac.train(MICRO, train=kept, out="run", **settings)
    model = hvdac.export("run", "weights.pth")
    found, wanted = (hvdac.tokenize(model, path, f"{path}-codes") for path in (kept, alone))
    assert found.column("gain") == pytest.approx(wanted.column("gain"), rel=0.02)
    assert (found.codes(0) == wanted.codes(0)).mean() > 0.9
    scores = [hvdac.evaluate(model, path, metrics=["mel_distance"]) for path in (kept, alone)]
    assert scores[0]["mel_distance"] == pytest.approx(scores[1]["mel_distance"], rel=0.02)
    codec, both = hvdac.load(model), hvdac.Store(kept).audio(0, mono=False)
    np.testing.assert_array_equal(
        codec.encode(both, 16000).codes, codec.encode(both[0], 16000).codes
    )
