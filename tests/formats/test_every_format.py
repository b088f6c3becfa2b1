"""What every format in the table must do.

A new format that hvdac writes is tested with no change here, if one of `MODELS` fits it. One that
hvdac only reads needs an entry in `READ_ONLY`.
"""

from pathlib import Path

import published
import pytest
import torch
from support import MICRO, cli

import hvdac
from hvdac.config.loading import load_config
from hvdac.formats.export import export
from hvdac.formats.load import load_weights
from hvdac.formats.table import FORMATS, WRITTEN
from hvdac.formats.weights import Weights, build_codec
from hvdac.util.outputs import Outputs

pytestmark = pytest.mark.slow
READ = [name for name, row in FORMATS.items() if row.holds]
# Changes to tests/micro.yaml.
MODELS = (
    "{}",
    "{type: rvq, encoder_head: snac}",
    "{type: vae, latent_dim: 2, causal: true, encoder_head: voxcpm}",
    "{type: vae, latent_dim: 1, activation: snake_beta, decoder_head: linear, scale: softplus,"
    " output_padding: false, encoder_rates: [2, 4], decoder_rates: [4, 2]}",
)


def fitting(name):
    """Returns random weights of the first model that the format can hold."""
    for changes in MODELS:
        section = load_config(MICRO, [f"model={changes}"]).settings.model
        codec = build_codec(section, MICRO)
        if not FORMATS[name].load().misfit(codec):
            return Weights(section, codec.state_dict(), -21.0, mono="first")
    pytest.fail(f"No model fits {name}. Add one to MODELS.")


def exported(name):
    weights, path = fitting(name), Path("out")
    export(weights, path, name, Outputs())
    return weights, path


def a_run(store):
    hvdac.train(MICRO, train=store, out="out", steps=1, phases={"reconstruction": None})


def descripts_folder(store):
    export(fitting("dac"), Path("out/dac/weights.pth"), "dac", Outputs())


def stable_audio_folder(store):
    tensors = fitting("diffusers").generator.items()
    renamed = {
        k.replace(".model.", ".layers.").replace(".block.", ".layers."): v for k, v in tensors
    }
    Path("out").mkdir()
    torch.save(renamed, "out/model.ckpt")
    config = '{"sample_rate": 16000, "model": {"decoder": {"config": {"final_tanh": false}}}}'
    Path("out/model_config.json").write_text(config)


READ_ONLY = {  # each writes a model to "out"
    "run": a_run,
    "mimi": lambda store: published.small_hub_codec("encodec").save_pretrained("out"),
    "stable-audio": stable_audio_folder,
    "descript": descripts_folder,
}


@pytest.mark.parametrize("name", READ)
def test_a_model_is_found_by_its_own_row_codes_audio_and_is_refused_if_cut_short(name, store):
    exported(name) if name in WRITTEN else READ_ONLY[name](store)
    out = Path("out")
    assert next(key for key, row in FORMATS.items() if row.load().locate(out)) == name
    weights = load_weights(out)
    assert load_weights(out).digest() == weights.digest()
    codec = hvdac.load(out)
    audio = torch.rand(codec.sample_rate // 10) - 0.5
    assert codec.decode(codec.encode(audio, codec.sample_rate)).shape == audio.shape

    files = [path for path in (out, *out.rglob("*")) if path.is_file()]
    largest = max(path.stat().st_size for path in files)
    for path in (path for path in files if path.stat().st_size > largest / 2):
        path.write_bytes(path.read_bytes()[: largest // 3])
    with pytest.raises(hvdac.UserError, match="out"):
        load_weights(out)


@pytest.mark.parametrize("name", [name for name in WRITTEN if name in READ])
def test_an_export_comes_back_as_the_same_codec_and_replaces_only_its_like(name):
    weights, out = exported(name)
    found, audio = load_weights(out), torch.rand(1, 1, 800) - 0.5
    assert (found.notes(), found.model["sample_rate"]) == (weights.notes(), 16000)
    with torch.no_grad():
        ours, theirs = weights.build(), found.build()
        torch.testing.assert_close(theirs.encode(audio), codes := ours.encode(audio))
        torch.testing.assert_close(theirs.decode(codes), ours.decode(codes))
    export(weights, out, name, Outputs())

    kind = FORMATS[name].load()
    mine = out / kind.files[0] if kind.files else out
    mine.write_text("somebody's own work")
    with pytest.raises(hvdac.UserError, match="left as it is"):
        export(weights, out, name, Outputs())
    assert mine.read_text() == "somebody's own work"


def test_the_help_names_every_format(capsys):
    said = ["".join(cli(capsys, name, "--help").out.split()) for name in ("export", "train")]
    assert "|".join(WRITTEN) in said[0]
    assert all(row.holds.replace(" ", "") in said[1] for row in FORMATS.values())


@pytest.mark.parametrize("name", ["step-4.safetensors", "folder/lone.safetensors"])
def test_an_export_is_known_whatever_its_name(name):
    weights = fitting("hvdac")
    export(weights, Path(name), None, Outputs())
    Path(name).with_name("config.json").write_text("{}")
    assert load_weights(Path(name).parts[0]).digest() == weights.digest()


@pytest.mark.parametrize("name", [name for name in WRITTEN if FORMATS[name].load().files])
def test_a_folder_has_a_card_whose_code_loads_it_and_a_users_own_card_stays(name, monkeypatch):
    export(fitting(name), Path("private.safetensors"), None, Outputs())
    card = hvdac.export("private.safetensors", "out", format=name) / "README.md"
    text = card.read_text()
    assert "16,000 Hz" in text and "-21 LUFS" in text and "private" not in text
    card.write_text("My own words")
    hvdac.export("private.safetensors", "out", format=name)
    assert card.read_text() == "My own words"
    monkeypatch.chdir("out")
    exec(text.split("```python")[1].split("```")[0], found := {})
    assert type(found["model"]).__module__.split(".")[0] in FORMATS[name].load().owner


def test_a_card_has_the_scores_of_these_weights_and_the_licence_of_their_start(store):
    export(fitting("transformers"), Path("private"), "transformers", Outputs())
    Path("private/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# Mine")
    phases = {"reconstruction": None}
    hvdac.train(MICRO, init="private", train=store, out="run", steps=2, save_every=1, phases=phases)
    score = hvdac.evaluate("run", store, metrics=["si_sdr"], limit=2, save=True)["si_sdr"]
    for step in (1, 2):
        out = hvdac.export("run", "out", format="transformers", checkpoint=step)
        text = (out / "README.md").read_text()
        assert (f"{score:.3f}" in text) == (step == 2) and "licence is cc-by-nc-4.0" in text
        assert not any(word in text for word in ("private", store.parent.name, "/tmp"))
    hvdac.export("run", "passed-on.safetensors")
    for model in ("passed-on.safetensors", "out"):
        assert load_weights(model).credit == {"name": None, "licence": "cc-by-nc-4.0"}
