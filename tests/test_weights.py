"""Codecs from the files of Descript's package and of transformers, and back."""

import collections
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from dac import DAC
from support import MICRO, cli, saved, stock_model, voice

from hvdac import UserError
from hvdac.tasks.codec.weights import dac_file, sources, transformers_folder
from hvdac.tasks.codec.weights.sources import load

AUDIO = torch.from_numpy(voice(0.5))[None, None]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.fixture
def transformers():
    return transformers_folder.import_transformers()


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
    """A `dac.DAC` and a `DacModel`."""
    latent, codes, *_ = ours.encode(AUDIO)
    assert len(codes.unique()) > 4
    assert torch.equal(theirs.encode(AUDIO).audio_codes, codes)
    found = theirs.decode(audio_codes=codes).audio_values
    torch.testing.assert_close(found.flatten(), ours.decode(latent).flatten(), atol=1e-4, rtol=0)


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
    assert (found.model.latent_dim, found.model.codebook_dim, found.model.n_codebooks) == (12, 4, 2)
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


def test_a_released_name_goes_through_the_packages_cache(weights, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cache = tmp_path / ".cache/descript/dac"
    cache.mkdir(parents=True)
    for name in (
        "44khz_8kbps_0.0.1",
        "44khz_16kbps_1.0.0",
        "24khz_8kbps_0.0.4",
        "16khz_8kbps_0.0.5",
    ):
        shutil.copy(weights, cache / f"weights_{name}.pth")
    for name in sources._RELEASED:
        assert load(name).digest() == load(weights).digest()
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
    with pytest.raises(UserError, match="model is not a whole"):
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
    assert_alike(model, transformers.DacModel.from_pretrained("out/folder"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained("out/folder")
    assert (extractor.sampling_rate, extractor.hop_length) == (16000, 20)
    assert [path.name for path in Path("out").iterdir()] == ["folder"]
    cli(capsys, "export", "out/folder", "--out", "back.pth")
    back = DAC.load("back.pth", strict=True).eval()
    assert torch.equal(back.encode(AUDIO)[1], model.encode(AUDIO)[1])


def test_an_export_overwrites_no_other_folder(weights, capsys):
    Path("mine").mkdir()
    Path("mine/config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "Name it .pth" in cli(capsys, "export", weights, "--out", "a.safetensors", status=2).err
    flags = "--format", "transformers", "--out", "mine"
    assert "something other" in cli(capsys, "export", weights, *flags, status=2).err


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("kind", ["dac", "transformers"])
def test_an_export_that_computes_something_else_is_not_kept(
    weights, kind, part, capsys, monkeypatch
):
    module = dac_file if kind == "dac" else transformers_folder
    write = module.write

    def write_badly(model, tensors, path):
        spoilt = {k: -v for k, v in tensors.items() if k.startswith(part) and "weight_g" in k}
        write(model, tensors | dict([spoilt.popitem()]), path)

    monkeypatch.setattr(module, "write", write_badly)
    said = cli(capsys, "export", weights, "--format", kind, "--out", "out", status=2).err
    assert "Nothing was exported" in said and not list(Path().iterdir())
