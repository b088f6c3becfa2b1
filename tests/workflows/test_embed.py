"""Tracks of a teacher's hidden states, against transformers' own."""

import numpy as np
import pytest
import torch
from published import small_teacher
from support import cli, make_store, speech, write

import hvdac
from hvdac.models.teachers import HubTeacher

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2", "hubert", "wavlm"])
@torch.no_grad()
def test_each_layer_is_that_of_transformers(kind):
    model, extractor = small_teacher(kind, 2)
    write("in/a.wav", speech(2)), write("in/b.wav", speech(0.01))
    audio = hvdac.Store(make_store("store", "in")).audio(0)
    inputs = extractor(audio, sampling_rate=16000, return_tensors="pt")
    for layer, wanted in enumerate(model(**inputs, output_hidden_states=True).hidden_states):
        store = hvdac.embed(kind, "store", track=f"l{layer}", layer=layer, keep_level=True)
        np.testing.assert_allclose(store.track(f"l{layer}", 0), wanted[0], 2e-3, 2e-3)
        made = store.tracks()[f"l{layer}"]
        assert (made["layer"], made["hop"], made["loudness"]) == (layer, [320, 1], None)
    assert layer == 2 and len(store.track("l2", 1)) in (1, 2)


def test_a_long_recording_at_another_rate_keeps_its_frames_in_place(capsys, monkeypatch):
    small_teacher("whisper", 30)
    monkeypatch.setattr(HubTeacher, "forward", lambda _, audio: [audio[:, 160::320, None].tile(8)])
    write("in/a.wav", 0.5 * np.sin(np.arange(22050 * 70) / 22050 * 2 * np.pi * 7), 22050)
    make_store("store", "in", sample_rate=22050)
    command = "features", "embed", "whisper", "store", "--track=teacher"
    assert "50 frames a second" in cli(capsys, *command, "--keep-level").err
    wanted = 0.5 * np.sin((np.arange(3500) + 0.5) / 50 * 2 * np.pi * 7)
    np.testing.assert_allclose(hvdac.Store("store").track("teacher", 0)[:, 0], wanted, atol=2e-3)
    assert "another layer and loudness" in cli(capsys, *command, "--layer=1", status=2).err
    assert "layers 0 to 2" in cli(capsys, *command, "--layer=3", status=2).err
