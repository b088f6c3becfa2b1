"""Other people's models load as they are published, and give their own library's codes."""

import json
import re
import shutil
import tracemalloc
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import published
import pytest
import safetensors.torch
import soundfile
import torch
from dac import DAC
from families import duet, enlivened
from support import cli, make_store, speech, stock_model, write

import hvdac
from hvdac import UserError
from hvdac.codec import inference
from hvdac.codec.trained import TrainedCodec
from hvdac.formats.dac_transformers import layer_names
from hvdac.formats.load import load_weights
from hvdac.models.hub_codec import HubCodec

QUIET = np.round(0.1 * speech(0.73) * 32768).astype(np.float32) / 32768  # it ends within a frame


def publish(folder, config, tensors, name="model.safetensors"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, Path(folder, name))
    return folder


def batch_of(audio):
    return torch.from_numpy(np.atleast_2d(audio))[None]


@torch.no_grad()
def test_descripts_folder_gives_the_codes_of_transformers():
    import transformers

    narrow = {"encoder_hidden_size": 2, "hidden_size": 32, "decoder_hidden_size": 16}
    config = published.DESCRIPT_44KHZ | narrow
    model = transformers.DacModel(transformers.DacConfig.from_dict(config)).eval()
    for name, parameter in model.named_parameters():
        spread = 0.001 if name.endswith("bias") else parameter[0].numel() ** -0.5
        parameter.data = torch.randn_like(parameter) * spread + name.endswith("alpha")
    codec = hvdac.load(publish("theirs", config, model.state_dict()))
    extractor = transformers.DacFeatureExtractor(sampling_rate=44100, hop_length=512)
    given = extractor(QUIET, sampling_rate=44100, return_tensors="pt")["input_values"]
    wanted = model.encode(given).audio_codes[0].T
    assert np.array_equal(codec.encode(QUIET, 44100).codes, wanted) and len(wanted.unique()) > 9


@torch.no_grad()
def test_parlers_folder_states_no_rate_and_gives_the_packages_codes():
    model = enlivened(DAC(encoder_dim=2, decoder_dim=16)).eval()
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    codec = hvdac.load(publish("parler", published.PARLER, tensors))
    assert (
        codec.sample_rate == load_weights("parler", sample_rate=16000).model["sample_rate"] == 44100
    )
    wanted = model.encode(model.preprocess(batch_of(QUIET), None))[1][0].T
    assert np.array_equal(codec.encode(QUIET, 44100).codes, wanted) and len(wanted.unique()) > 9


def narrow_oobleck(config):
    from diffusers import AutoencoderOobleck

    config = config | {"encoder_hidden_size": 4, "decoder_channels": 2, "decoder_input_channels": 2}
    return enlivened(AutoencoderOobleck.from_config(config)).eval(), config


@pytest.mark.parametrize("config", [published.STABLE_AUDIO_OPEN_VAE, published.ACE_STEP_VAE])
@torch.no_grad()
def test_a_pipelines_vae_gives_the_latents_of_diffusers(config):
    model, config = narrow_oobleck(config)
    publish("pipeline/vae", config, model.state_dict(), "diffusion_pytorch_model.safetensors")
    audio = duet(1)[:, : 4 * model.hop_length]
    found = hvdac.load("pipeline").encode(audio, config["sampling_rate"]).codes
    np.testing.assert_allclose(
        found.T, model.encode(batch_of(audio)).latent_dist.mode()[0], atol=1e-4
    )


def as_stable_audio_tools(model, prefix):
    """Renames diffusers' tensors to those of the library that they were converted from."""
    layers, tensors = {theirs: ours for ours, theirs in layer_names(5).items()}, {}
    for name, tensor in model.state_dict().items():
        layer, _, kind = name.rpartition(".")
        name = re.sub(r"\.(block|model)\.", ".layers.", layers[layer])
        tensors[f"{prefix}{name}.{kind}"] = (
            tensor.flatten() if kind in ("alpha", "beta") else tensor
        )
    return tensors


@torch.no_grad()
def test_a_vae_of_stable_audio_tools_loads_alone_from_training_and_from_a_whole_model(capsys):
    (model, config), (stale, _) = (narrow_oobleck(published.STABLE_AUDIO_OPEN_VAE) for _ in "ab")
    publish("vae", config, model.state_dict(), "diffusion_pytorch_model.safetensors")
    wanted = load_weights("vae").digest()
    torch.save({"state_dict": as_stable_audio_tools(model, "")}, "vae.ckpt")
    with pytest.raises(UserError, match="does not state its sample rate"):
        hvdac.load("vae.ckpt")
    cli(capsys, "export", "vae.ckpt", "--sample-rate", 44100, "--out", "new.safetensors")
    assert load_weights("new.safetensors").digest() == wanted

    described = published.STABLE_AUDIO_TOOLS_VAE
    Path("model_config.json").write_text(json.dumps(described))
    training = as_stable_audio_tools(stale, "autoencoder.")
    training |= as_stable_audio_tools(model, "autoencoder_ema.ema_model.")
    torch.save({"state_dict": training, "epoch": 3}, "training.ckpt")
    assert load_weights("training.ckpt").digest() == wanted
    own = described | {"sample_rate": 48000}  # which beats a neighbour's config
    torch.save({"state_dict": training, "model_config": own}, "training.ckpt")
    assert hvdac.load("training.ckpt").sample_rate == 48000
    own["model"] = own["model"] | {"bottleneck": {"type": "tanh"}}
    torch.save({"state_dict": training, "model_config": own}, "training.ckpt")
    with pytest.raises(UserError, match=r"training\.ckpt"):
        hvdac.load("training.ckpt")

    whole = as_stable_audio_tools(model, "pretransform.model.") | {"model.dit": torch.ones(1)}
    Path("open").mkdir()
    safetensors.torch.save_file(whole, "open/model.safetensors")
    inner = {"decoder": {"config": {}}}  # which leaves `final_tanh` at its default, true
    described = described | {"model": {"pretransform": {"config": inner}}}
    Path("open/model_config.json").write_text(json.dumps(described))
    latents = 3 * torch.randn(3, 2)
    found = hvdac.load("open").decode(latents)
    np.testing.assert_allclose(found, model.decode(latents.T[None]).sample[0].tanh(), atol=1e-4)


def in_one_pass(model, audio):
    """Returns transformers' codes [codebooks, frames] with all codebooks, and their audio."""
    if model.config.model_type == "mimi":
        codes = model.encode(batch_of(audio)).audio_codes
        return codes[0], model.decode(codes).audio_values[0, 0]
    codes = model.encode(batch_of(audio), bandwidth=3.0).audio_codes
    return codes[0, 0], model.decode(codes, [None]).audio_values[0, 0]


@pytest.mark.parametrize("kind", ["mimi", "encodec", "encodec that looks ahead"])
@torch.no_grad()
def test_a_codec_of_transformers_gives_one_pass_from_bounded_chunks(kind, monkeypatch):
    model, lengths, encode = published.small_hub_codec(kind), [], HubCodec.encode
    monkeypatch.setattr(inference, "_CHUNK_SECONDS", 0.5)
    monkeypatch.setattr(HubCodec, "encode", lambda s, x: lengths.append(x.shape[2]) or encode(s, x))
    codec = hvdac.load(kind)
    for audio in (QUIET, np.tile(5 * QUIET, 9)):
        codes, decoded = in_one_pass(model, audio)
        tokens = codec.encode(audio, 24000)
        assert np.array_equal(tokens.codes, codes.T)
        np.testing.assert_allclose(codec.decode(tokens), decoded[: len(audio)], atol=2e-4)
    (again,) = codec.decode(codes[None, None], layout="codebooks_first")  # as EnCodec gives them
    np.testing.assert_allclose(again, decoded, atol=2e-4)
    assert len(codes.unique()) > 9 and max(lengths) < 40000 < len(audio) / 2


@torch.no_grad()
def test_a_token_store_has_transformers_codes_and_a_levelled_one_still_decodes(capsys, monkeypatch):
    model = published.small_hub_codec("encodec")
    write("in/a.wav", QUIET, 24000)
    store = make_store("store", "in", sample_rate=24000)
    assert np.array_equal(
        hvdac.tokenize("encodec", store, "new").codes(0), in_one_pass(model, QUIET)[0].T
    )
    with monkeypatch.context() as patch:  # as release 0.2.0 wrote it
        patch.setattr("hvdac.formats.load.as_rule", lambda _: -16.0)
        gain = hvdac.tokenize("encodec", store, "old").column("gain")[0]
    cli(capsys, "decode", "encodec", "old", "--out", "out")
    wanted = in_one_pass(model, QUIET * np.float32(gain))[1][: len(QUIET)] / gain
    np.testing.assert_allclose(soundfile.read("out/a.wav")[0], wanted, atol=1e-4)
    assert gain > 3


@pytest.mark.slow
@torch.no_grad()
def test_the_real_mimi_gives_transformers_codes_past_its_window_of_attention(monkeypatch):
    from transformers import AutoModel

    audio, codec = np.tile(speech(3.5), 5), hvdac.load("kyutai/mimi")  # 11.7 s at 24 kHz
    codes, decoded = in_one_pass(AutoModel.from_pretrained("kyutai/mimi"), audio)
    assert (codec.encode(audio, 24000).codes == codes.T.numpy()).all(1).mean() > 0.98
    np.testing.assert_allclose(codec.decode(codes.T), decoded, atol=1e-4)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # as on a compute node
    assert hvdac.load("kyutai/mimi:model.safetensors").frame_rate == 12.5
    assert hvdac.load("kyutai/mimi").frame_rate == 12.5


@pytest.mark.parametrize(
    "command",
    [
        "features tokenize {model} store --out new",
        "decode {model} codes --out new",
        "reconstruct {model} in --out new",
        "evaluate decoded:in store --metric si_sdr",
    ],
    ids=lambda command: command.removeprefix("features ").split()[0],
)
@pytest.mark.slow
def test_memory_does_not_grow_with_a_recording(command, long_recordings, capsys, monkeypatch):
    def peak(folder):
        monkeypatch.chdir(folder)
        shutil.rmtree("new", ignore_errors=True)
        tracemalloc.start()
        try:
            cli(capsys, *command.format(model="../weights.pth").split())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short, long = long_recordings
    peak(short)  # which imports what it needs
    assert peak(long) < peak(short) + 3e6  # one copy of the further audio takes 7.7 MB


@pytest.fixture(scope="module")
def long_recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    sizes = {
        "encoder_dim": 1,
        "decoder_dim": 4,
        "encoder_rates": [16, 16],
        "decoder_rates": [16, 16],
    }
    stock_model(**sizes).save(folder / "weights.pth", package=False)
    for seconds in (80, 200):
        home = folder / str(seconds)
        write(home / "in/a.wav", np.tile(speech(1.5), seconds), 24000)
        store = make_store(home / "store", home / "in", sample_rate=24000)
        hvdac.tokenize(folder / "weights.pth", store, home / "codes")
    return folder / "80", folder / "200"


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub's client, over the folders in `served`. It lists what is fetched."""
    fetched = set()

    def list_repo_files(name):
        paths = Path("served", name).rglob("*.*")
        return [str(path.relative_to(f"served/{name}")) for path in paths]

    def snapshot_download(name, allow_patterns):
        for file in list_repo_files(name):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                Path("cache", name, file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path("served", name, file), Path("cache", name, file))
                fetched.add(file)
        return f"cache/{name}"

    monkeypatch.setattr("huggingface_hub.list_repo_files", list_repo_files)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return fetched


def test_the_listing_finds_weights_of_any_name_and_never_guesses_between_two(hub, weights):
    home, names = Path("served/lab/DAC.v1.0"), [f"weights_24khz_{n}kbps_v1.0.pth" for n in (1.5, 3)]
    home.mkdir(parents=True)
    (home / "config.json").write_text("{}")
    shutil.copy(weights, home / names[0])
    for source in ("lab/DAC.v1.0", home):
        assert load_weights(source).digest() == load_weights(weights).digest()
    stock_model(n_codebooks=1).save(home / names[1], package=False)
    with pytest.raises(UserError, match=f"lab/DAC.v1.0:{names[0]}, lab/DAC.v1.0:{names[1]}"):
        hvdac.load("lab/DAC.v1.0")
    assert names[1] not in hub
    assert len(hvdac.load(f"lab/DAC.v1.0:{names[1]}").codebook_sizes) == 1


@pytest.mark.parametrize(
    "described",
    [
        {"config.json": '{"model_type": "llama"}'},
        {"config.json": '{"vocab_size": 9}'},
        {"tokenizer.model": ""},
    ],
)
def test_a_language_model_is_refused_before_its_weights_are_fetched(described, hub):
    Path("served/lab/lm").mkdir(parents=True)
    for name, text in (described | {"model.safetensors": "large"}).items():
        Path("served/lab/lm", name).write_text(text)
    with pytest.raises(UserError, match="a model that hvdac lacks"):
        hvdac.load("lab/lm")
    assert hub <= {"config.json"}


def test_only_the_vae_of_a_pipeline_is_fetched(hub):
    model, config = narrow_oobleck(published.STABLE_AUDIO_OPEN_VAE)
    name = "diffusion_pytorch_model.safetensors"
    for part in ("vae", "transformer"):
        publish(f"served/lab/open/{part}", config, model.state_dict(), name)
    Path("served/lab/open/model.safetensors").write_text("large")
    assert isinstance(hvdac.load("lab/open"), TrainedCodec)
    assert hub == {"vae/config.json", f"vae/{name}"}
