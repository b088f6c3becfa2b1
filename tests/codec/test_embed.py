"""Tracks of a teacher's hidden states, against transformers' own."""

import numpy as np
import pytest
import torch
from support import cli, make_store, speech, write

import hvdac
from hvdac.models.teachers import Teacher

pytestmark = pytest.mark.slow


def small_teacher(kind, seconds):
    """Saves a narrow model. A Whisper's windows have so many seconds, and so need no padding."""
    import transformers

    torch.manual_seed(0)
    if kind == "whisper":
        sizes = {"d_model": 8, "encoder_layers": 2, "decoder_layers": 1}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
        sizes |= {"max_source_positions": 50 * seconds, "init_std": 0.2}
        extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    else:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 8, "conv_dim": [4] * 7, "initializer_range": 0.2}
        sizes |= {"do_stable_layer_norm": kind == "wavlm"}
        extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=kind != "hubert")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(kind), extractor.save_pretrained(kind)
    return model.eval().encoder if kind == "whisper" else model.eval(), extractor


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
    monkeypatch.setattr(Teacher, "forward", lambda _, audio: audio[:, 160::320, None].tile(8))
    write("in/a.wav", 0.5 * np.sin(np.arange(22050 * 70) / 22050 * 2 * np.pi * 7), 22050)
    make_store("store", "in", sample_rate=22050)
    command = "features", "embed", "whisper", "store", "--track=teacher"
    assert "50 frames a second" in cli(capsys, *command, "--keep-level").err
    wanted = 0.5 * np.sin((np.arange(3500) + 0.5) / 50 * 2 * np.pi * 7)
    np.testing.assert_allclose(hvdac.Store("store").track("teacher", 0)[:, 0], wanted, atol=2e-3)
    assert "another layer and loudness" in cli(capsys, *command, "--layer=1", status=2).err
    assert "layers 0 to 2" in cli(capsys, *command, "--layer=3", status=2).err
