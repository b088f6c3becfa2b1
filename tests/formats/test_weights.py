"""Codecs from the files of Descript's package and of transformers, and back."""

import collections
import dataclasses
import inspect
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from dac import DAC
from dac.model import Discriminator
from support import MICRO, as_ours, cli, final_state, saved, sets, stock_model, voice

from hvdac import UserError
from hvdac.formats import dac_file, dac_transformers
from hvdac.formats.load import load_weights as load

AUDIO = torch.from_numpy(voice(0.5))[None, None]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.fixture
def transformers():
    return dac_transformers.import_transformers()


def hub_model(transformers):
    torch.manual_seed(0)
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "downsampling_ratios": [4, 5]}
    config = transformers.DacConfig(**sizes, n_codebooks=2, codebook_size=32, sampling_rate=16000)
    model = transformers.DacModel(config).eval()
    for name, parameter in model.named_parameters():
        spread = 0.01 if name.endswith("bias") else parameter[0].numel() ** -0.5
        parameter.data = torch.randn_like(parameter) * spread + name.endswith("alpha")
    return model


@torch.no_grad()
def assert_alike(ours, theirs):
    """One of hvdac's DACs and a `DacModel`."""
    codes = ours.encode(AUDIO)
    assert len(codes.unique()) > 4
    assert torch.equal(theirs.encode(AUDIO).audio_codes, codes)
    found = theirs.decode(audio_codes=codes).audio_values
    torch.testing.assert_close(
        found[0], ours.decode(codes)[0, 0, : found.shape[1]], atol=1e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("package", [False, True])
def test_a_file_of_the_package_gives_its_architecture_and_weights(package):
    model = stock_model(latent_dim=12, codebook_dim=4, n_codebooks=2)
    model.metadata = {
        "logs": collections.defaultdict(list, step=[1]),
        "last": collections.deque([1]),
    }
    model.save("model.pth", package=package)
    found = load("model.pth")
    assert [found.model[key] for key in ("latent_dim", "codebook_dim", "n_codebooks")] == [12, 4, 2]
    torch.testing.assert_close(found.generator, dict(model.state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("normed", [False, True])
def test_a_transformers_folder_gives_the_same_codec(transformers, normed):
    model = hub_model(transformers)
    if normed:
        model.apply_weight_norm()
    model.save_pretrained("folder")
    assert_alike(load("folder").build(), model)


def test_a_checkpoint_is_never_taken_for_a_transformers_folder(transformers, store, capsys):
    cli(capsys, "train", MICRO, "--train", store, "--out", "run", "--steps", 1)
    wanted = load("run").digest()
    hub_model(transformers).save_pretrained("run")
    beside = shutil.copy(saved("run")[-1].path, "run")
    assert load("run").digest() == load(beside).digest() == wanted


def test_a_hub_name_goes_through_the_hubs_cache(transformers, tmp_path, monkeypatch):
    model, repository = hub_model(transformers), tmp_path / "hub/models--lab--codec"
    model.save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_alike(load("lab/codec").build(), model)
    with pytest.raises(UserError, match="cannot be fetched from the Hugging Face hub"):
        load("lab/other")


def test_a_released_name_goes_through_the_packages_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cache = tmp_path / ".cache/descript/dac"
    cache.mkdir(parents=True)
    files = {
        "dac-44khz": "44khz_8kbps_0.0.1",
        "dac-44khz-16kbps": "44khz_16kbps_1.0.0",
        "dac-24khz": "24khz_8kbps_0.0.4",
        "dac-16khz": "16khz_8kbps_0.0.5",
    }
    for codebooks, file in enumerate(files.values(), 1):
        stock_model(n_codebooks=codebooks).save(cache / f"weights_{file}.pth", package=False)
    assert [load(name).model["n_codebooks"] for name in files] == [1, 2, 3, 4]
    with pytest.raises(UserError, match=r"dac-48khz does not exist.*dac-44khz"):
        load("dac-48khz")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["plain", "package", "transformers"])
def test_loading_runs_no_code(kind, transformers):
    if kind == "plain":
        torch.save({"state_dict": Trap(), "metadata": {"kwargs": {}}}, "model")
    elif kind == "package":
        with zipfile.ZipFile("model", "w") as archive:
            archive.writestr("model/DAC/DAC.pth", torch.serialization.pickle.dumps(Trap()))
    else:
        hub_model(transformers).config.save_pretrained("model")
        torch.save({"weight": Trap()}, "model/pytorch_model.bin")
    with pytest.raises(UserError, match=r"model(.bin)? (is not a whole|holds objects)"):
        load("model")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder.model.0.bias": None}, "decoder.model.0.bias is missing"),
        ({"extra": torch.zeros(1)}, "extra is no part of a DAC"),
        ({"decoder.model.0.bias": torch.zeros(3)}, r"is not of the shape \[16\]"),
        ({"decoder.model.0.bias": torch.full([16], torch.nan)}, "is not finite"),
    ],
)
def test_loading_is_strict(weights, change, message):
    file = torch.load(weights)
    file["state_dict"] = {k: v for k, v in (file["state_dict"] | change).items() if v is not None}
    torch.save(file, "odd.pth")
    with pytest.raises(UserError, match=message):
        load("odd.pth")


def parametrized(name):
    new = "parametrizations.weight.original"
    return name.replace("weight_g", f"{new}0").replace("weight_v", f"{new}1")


@pytest.mark.parametrize("rename", [parametrized, "module.{}".format, "_orig_mod.codec.{}".format])
def test_other_names_for_the_same_tensors(weights, rename):
    file = torch.load(weights)
    torch.save(
        file | {"state_dict": {rename(k): v for k, v in file["state_dict"].items()}}, "a.pth"
    )
    assert load("a.pth").digest() == load(weights).digest()


@pytest.mark.parametrize("name", ["bare.pth", "bare.safetensors", "nested.pt"])
def test_weights_with_no_architecture_need_only_a_sample_rate(name, store, capsys):
    model = stock_model(n_codebooks=2, decoder_rates=[4, 5], latent_dim=6)
    tensors = dict(model.state_dict())
    safetensors.torch.save_file(tensors, "bare.safetensors")
    torch.save(tensors, "bare.pth")
    torch.save({"epoch": 3, "generator": tensors, "optimizer": {"lr": 1.0}}, "nested.pt")
    said = cli(capsys, "evaluate", name, store, status=2).err
    assert "does not state its sample rate" in said and "--sample-rate" in said
    assert "damaged" not in said and "not a whole" not in said

    cli(capsys, "export", name, "--sample-rate", 16000, "--out", "new.pth")
    cli(capsys, "train", MICRO, "--train", store, "--init", name, "--out", "run", "--steps", 1)
    model.save("whole.pth", package=False)
    assert load("new.pth").digest() == load("run").digest() == load("whole.pth").digest()
    assert load("run").model == load("whole.pth").model


@pytest.mark.parametrize("source", ["theirs", "theirs/latest", "theirs/latest/dac/weights.pth"])
def test_a_run_of_descripts_trainer_hands_on_both_models(source, store, capsys):
    models = {"dac": stock_model(), "discriminator": Discriminator(periods=[], fft_sizes=[256])}
    for name, model in models.items():
        Path("theirs/latest", name).mkdir(parents=True)
        parameters = inspect.signature(type(model)).parameters.values()
        metadata = {"kwargs": {one.name: one.default for one in parameters}}
        file = {"state_dict": model.state_dict(), "metadata": metadata}
        torch.save(file, f"theirs/latest/{name}/weights.pth")
    flags = "--train", store, "--init", source, "--steps", 1, *sets(keep=9)
    assert "starts to learn" not in cli(capsys, "train", MICRO, *flags, "--out", "run").err
    state = final_state("run", "0")
    for prefix, model in zip(("generator", "discriminator"), models.values(), strict=True):
        for name, tensor in model.state_dict().items():
            assert torch.equal(torch.from_numpy(state[f"{prefix}/{name}"]), tensor)
    assert "state its sample rate" in cli(capsys, "evaluate", source, store, status=2).err


def test_a_git_lfs_pointer_is_named():
    Path("weights.pth").write_text("version https://git-lfs.github.com/spec/v1\nsize 96044\n")
    with pytest.raises(UserError, match="git lfs pull"):
        load("weights.pth")


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_file_cut_short_is_named(weights, share):
    data = weights.read_bytes()
    Path("cut.pth").write_bytes(data[: int(share * len(data))])
    with pytest.raises(UserError, match=r"cut\.pth is not a whole"):
        load("cut.pth")


@pytest.mark.parametrize("changes", [{}, {"latent_dim": 12}], ids=["plain", "own latent_dim"])
def test_an_export_for_transformers_loads_there_and_comes_back(transformers, changes, capsys):
    model = stock_model(**changes)
    model.save("model.pth", package=False)
    for _ in range(2):  # the second replaces the first
        cli(capsys, "export", "model.pth", "--format", "transformers", "--out", "out/folder")
    assert_alike(as_ours(model), transformers.DacModel.from_pretrained("out/folder"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained("out/folder")
    assert (extractor.sampling_rate, extractor.hop_length) == (16000, 20)
    assert [path.name for path in Path("out").iterdir()] == ["folder"]
    cli(capsys, "export", "out/folder", "--out", "back.pth")
    back = DAC.load("back.pth", strict=True).eval()
    assert torch.equal(back.encode(AUDIO)[1], model.encode(AUDIO)[1])


@pytest.mark.parametrize("key", ["model_type", "_class_name"])
def test_a_folder_of_another_kind_of_model_is_refused_by_its_type(key, capsys):
    Path("other").mkdir()
    Path("other/config.json").write_text(json.dumps({key: "AutoencoderKL"}))
    refusal = cli(capsys, "export", "other", "--out", "weights.pth", status=2).err
    assert "hvdac lacks (its type is AutoencoderKL)" in refusal


def test_an_export_overwrites_no_other_folder(weights, capsys):
    Path("mine").mkdir()
    Path("mine/config.json").write_text(json.dumps({"model_type": "bert"}))
    misnamed = "--format", "dac", "--out", "a.safetensors"
    assert "Name it .pth" in cli(capsys, "export", weights, *misnamed, status=2).err
    flags = "--format", "transformers", "--out", "mine"
    assert "something other" in cli(capsys, "export", weights, *flags, status=2).err


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("kind", ["dac", "transformers"])
def test_an_export_that_computes_something_else_is_not_kept(
    weights, kind, part, capsys, monkeypatch
):
    module = dac_file if kind == "dac" else dac_transformers

    def write_badly(weights, path, write=module.write):
        tensors = weights.generator
        spoilt = {k: -v for k, v in tensors.items() if k.startswith(part) and "weight_g" in k}
        write(weights._replace(generator=tensors | dict([spoilt.popitem()])), path)

    monkeypatch.setattr(module, "FORMAT", dataclasses.replace(module.FORMAT, write=write_badly))
    said = cli(capsys, "export", weights, "--format", kind, "--out", "out", status=2).err
    assert "Nothing was exported" in said and not list(Path().iterdir())
