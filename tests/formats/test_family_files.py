"""SNAC, Oobleck and VoxCPM's VAE beside their owners' code, and in and out of their files."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from families import FULL, OPTIONS, SMALL, duet, saved_by_owner
from support import LIGHT, MICRO, cli, flip_a_byte, logged, voice

import hvdac
from hvdac.config.loading import load_config
from hvdac.formats import dac_file, oobleck, snac, voxcpm
from hvdac.formats.load import load_weights
from hvdac.workflows.benchmarking import reference

pytestmark = pytest.mark.slow

OWNED = {
    "snac": reference.OwnedSnac,
    "oobleck": reference.OwnedOobleck,
    "voxcpm": reference.OwnedVoxcpm,
}


def close(found, wanted, tolerance=1e-4):
    return found.shape == wanted.shape and (found - wanted).norm() <= tolerance * wanted.norm()


def run_both(name, theirs, ours, frames, batch):
    """Returns each side's audio and losses, from the same audio and the same noise."""
    torch.manual_seed(1)
    audio = 0.2 * torch.randn(batch, ours.audio_channels, frames * ours.hop_length)
    torch.manual_seed(2)
    wanted = OWNED[name.partition("-")[0]](theirs)(audio, ours.sample_rate)
    torch.manual_seed(2)
    draws = {}
    if not ours.codebook_sizes:
        draws["posterior"] = torch.randn(batch, ours.latent_dim, frames)
    if sizes := ours.decoder.noise_per_frame:
        draws["noise"] = torch.cat([torch.randn(batch, frames, size) for size in sizes], 2)
    output = ours(audio, draws)
    return {"audio": output.audio} | {k: v.mean() for k, v in output.losses.items()}, wanted


@pytest.mark.parametrize("name", SMALL)
def test_each_family_equals_its_owners_module_forward_and_backward(name):
    theirs, folder = saved_by_owner(name, SMALL[name])
    ours = load_weights(folder).build()
    found, wanted = run_both(name, theirs, ours, frames=32, batch=2)
    assert found.keys() == wanted.keys()
    assert all(close(found[key], wanted[key]) for key in found)

    direction = torch.randn_like(found["audio"])
    for side in (found, wanted):
        ((side.pop("audio") * direction).sum() + sum(side.values())).backward()
    # The owner's gradients come over as weights would, through its file.
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    if name == "oobleck":
        theirs.save_pretrained(folder)
    else:
        torch.save(theirs.state_dict(), next(folder.glob("*.[bp]*")))
    gradients = load_weights(folder).generator
    for key, parameter in ours.named_parameters():
        assert close(parameter.grad, gradients[key], 2e-3) or gradients[key].norm() < 1e-5, key


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("snac", "snac-24khz"),
        ("snac-music", None),
        ("oobleck", "oobleck-44khz"),
        ("voxcpm", "vae-16khz-causal"),
    ],
)
def test_a_file_of_the_published_size_loads_and_is_the_presets_model(name, preset):
    theirs, folder = saved_by_owner(name, FULL[name])
    weights = load_weights(folder)
    shutil.rmtree(folder)
    ours = weights.build()
    with torch.no_grad():
        found, wanted = run_both(name, theirs, ours, max(ours.frame_multiple, 2), batch=1)
    assert close(found["audio"], wanted["audio"], 1e-3)
    if preset:
        settings = load_config(preset).settings
        assert (settings.model, settings.data.level_rule()) == (weights.model, weights.loudness)


@pytest.mark.parametrize("name", SMALL)
def test_an_export_gives_the_owner_its_own_tensors_back(name, capsys):
    theirs, folder = saved_by_owner(name, SMALL[name])
    out = Path("ours/audiovae.pth" if name.startswith("voxcpm") else "ours")
    for _ in range(2):  # the second replaces the first
        said = cli(capsys, "export", folder, "--out", out).err
    assert "Loaded again with" in said and "LUFS" not in said
    if name == "oobleck":
        found = type(theirs).from_pretrained(out, low_cpu_mem_usage=False).state_dict()
    elif name.startswith("snac"):
        found = type(theirs).from_pretrained(str(out)).state_dict()
    else:
        found = torch.load(out, weights_only=True)["state_dict"]
    torch.testing.assert_close(found, theirs.state_dict(), rtol=0, atol=0)
    assert load_weights(out).digest() == load_weights(folder).digest()


@pytest.mark.parametrize("family", [snac, oobleck, voxcpm])
@pytest.mark.parametrize("part", ["encoder", "decoder"])
def test_an_export_that_the_owner_computes_otherwise_is_not_kept(family, part, monkeypatch):
    name, write = family.__name__.rpartition(".")[2], family.write
    _, folder = saved_by_owner(name, SMALL[name])

    def write_badly(weights, path):
        tensors = weights.generator
        spoilt = {k: -v for k, v in tensors.items() if k.startswith(part) and "weight_g" in k}
        write(weights._replace(generator=tensors | dict([spoilt.popitem()])), path)

    monkeypatch.setattr(family, "FORMAT", dataclasses.replace(family.FORMAT, write=write_badly))
    with pytest.raises(hvdac.UserError, match="Nothing was exported"):
        hvdac.export(folder, "out")
    assert list(Path().iterdir()) == [folder]


def test_tuning_the_decoder_keeps_snacs_codes_in_its_own_package(store):
    theirs, folder = saved_by_owner("snac", SMALL["snac"])
    changes = [*LIGHT, "phases.discriminator=1", "optimizer.learning_rate=0.01", "average=0.9"]
    frozen = ["encoder", "quantizer"]
    hvdac.train(MICRO, train=store, out="run", init=folder, freeze=frozen, overrides=changes)
    tuned = type(theirs).from_pretrained(str(hvdac.export("run", "tuned", format="snac")))

    audio = torch.from_numpy(voice(1))[None, None]
    before, after = theirs.encode(audio), tuned.encode(audio)
    assert all(map(torch.equal, before, after)) and len(before[2].unique()) > 5
    decoded = [(torch.manual_seed(0), model.decode(before))[1] for model in (theirs, tuned)]
    assert not close(*decoded, 0.01)
    # The model still takes audio at its own level, so hvdac gives the package's codes too.
    codec = hvdac.load("tuned")
    codes = codec.encode(voice(1), 16000).codes
    assert codec.loudness is None and codec.codebook_strides == (4, 2, 1)
    for book, stride in enumerate(codec.codebook_strides):
        assert (codes[::stride, book] == before[book][0].numpy()).mean() > 0.99


@pytest.mark.parametrize(
    ("name", "format_name", "reason"),
    [
        ("snac", "dac", "model.depthwise is true, where it has false. Use --format snac"),
        ("snac", "diffusers", "only a VAE"),
        ("oobleck", "snac", "only a residual VQ. Use --format diffusers"),
        ("oobleck", "voxcpm", "model.audio_channels is 2"),
        ("voxcpm", "diffusers", "twice model.latent_dim"),
    ],
)
def test_a_model_that_a_format_cannot_hold_is_refused_with_the_reason(name, format_name, reason):
    _, folder = saved_by_owner(name, SMALL[name])
    with pytest.raises(hvdac.UserError, match=reason):
        hvdac.export(folder, "out", format=format_name)


def test_a_dac_is_known_under_either_type():
    for changes, wanted in (("output_padding: false", True), ("causal: true", False)):
        config = load_config(MICRO, [f"model={{type: rvq, {changes}}}"])
        assert (dac_file.FORMAT.misfit(config.settings.codec_part().build()) is None) == wanted


@pytest.mark.parametrize("option", OPTIONS)
def test_our_own_file_holds_any_codec_and_its_rule_for_loudness(option, stereo_store, capsys):
    hvdac.train(MICRO, train=stereo_store, out="run", steps=1, overrides=[*LIGHT, *OPTIONS[option]])
    if option != "snac":
        assert ".safetensors" in cli(capsys, "export", "run", "--out", "a.pth", status=2).err
    cli(capsys, "export", "run", "--out", "codec.safetensors")
    trained = hvdac.load("run")
    shutil.rmtree("run")
    loaded, audio = hvdac.load("codec.safetensors"), duet(0.3)[: trained.channels]
    assert loaded.loudness == trained.loudness == (None if option == "stereo-vae" else -16)
    outputs = [codec.decode(codec.encode(audio, 16000)) for codec in (trained, loaded)]
    np.testing.assert_array_equal(*outputs)
    flip_a_byte(Path("codec.safetensors"), 0.9)
    with pytest.raises(hvdac.UserError, match="damaged"):
        hvdac.load("codec.safetensors")


def test_the_other_ways_in_which_these_files_come():
    _, folder = saved_by_owner("oobleck", SMALL["oobleck"], "vae")
    assert load_weights(".").digest() == load_weights(folder).digest()  # a whole pipeline

    theirs, folder = saved_by_owner("voxcpm", SMALL["voxcpm"])
    wanted = load_weights(folder).digest()
    safetensors.torch.save_file(theirs.state_dict(), "bare.safetensors")
    with pytest.raises(hvdac.UserError, match="does not state its sample rate"):
        hvdac.load("bare.safetensors")
    hvdac.export("bare.safetensors", "new/audiovae.safetensors", sample_rate=16000)
    assert (
        safetensors.torch.load_file("new/audiovae.safetensors").keys() == theirs.state_dict().keys()
    )
    assert load_weights("new").digest() == wanted
    torch.save(theirs.state_dict() | {"decoder.sr_cond_model.2.weight": torch.ones(1)}, "2.pth")
    with pytest.raises(hvdac.UserError, match="VoxCPM 2"):
        hvdac.load("2.pth")


def test_a_damaged_folder_names_the_file_and_the_cure():
    _, folder = saved_by_owner("snac", SMALL["snac"])
    config, weights = folder / "config.json", folder / "pytorch_model.bin"
    for path, data, message in (
        (config, json.dumps(SMALL["snac"] | {"noise": False}).encode(), "do not fit"),
        (config, config.read_bytes()[:20], "config.json is not a JSON object"),
        (weights, weights.read_bytes()[:500], "pytorch_model.bin is not a whole"),
        (weights, b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ):
        whole = path.read_bytes()
        path.write_bytes(data)
        with pytest.raises(hvdac.UserError, match=message):
            hvdac.load(folder)
        path.write_bytes(whole)
    config.write_text(config.read_text(), encoding="utf-16")
    assert hvdac.load(weights).bitrate == 7000


@pytest.mark.parametrize("preset", ["tiny-snac", "tiny-vae", "tiny-causal", "tiny-stereo"])
def test_each_small_preset_takes_a_step(preset, store, stereo_store):
    audio = stereo_store if preset == "tiny-stereo" else store
    hvdac.train(preset, train=audio, out="run", steps=1, batch_size=1, compile=False)
    assert 0 < logged("run")[-1]["loss/mel"] < 20


@pytest.mark.filterwarnings("ignore:Empty filters")
def test_the_benchmark_takes_the_owners_module_as_its_baseline(capsys):
    model = "model={type: rvq, depthwise: true, noise: true, encoder_head: snac}"
    flags = "--steps=1", "--batch-size=1", f"--set={model}", "--set=quantizer_dropout=0", "--json"
    found = json.loads(cli(capsys, "benchmark", MICRO, *flags).out)
    assert found["baselines"]["stock"]["step_seconds"] > 0
