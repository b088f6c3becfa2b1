"""Small models of every family and with every option, and the owners' own modules."""

import json
from pathlib import Path

import numpy as np
import torch
from support import MICRO, make_store, voice, write

from hvdac.config.loading import load_config
from hvdac.formats import own, voxcpm
from hvdac.formats.weights import Weights

# Changes to tests/micro.yaml. Between them, they have every option of the convolutional codec.
OPTIONS = {
    "snac": [
        "model={type: rvq, depthwise: true, noise: true, encoder_head: snac, attention_window: 4,"
        " encoder_widths: [4, 64], decoder_dim: 64, decoder_widths: [8, 4],"
        " codebook_strides: [4, 2, 1]}",
        "codebooks.revive_after=2",
    ],
    "stereo-vae": [
        "model={type: vae, latent_dim: 4, audio_channels: 2, activation: snake_beta,"
        " decoder_head: linear, output_padding: false, scale: softplus}",
        "data.loudness_range=[-30, -12]",
    ],
    "causal-fsq": [
        "model={type: fsq, n_codebooks: 2, levels: [5, 4], causal: true, encoder_head: voxcpm,"
        " sample_rate: 8000, output_rate: 16000, decoder_rates: [5, 4, 2]}",
    ],
    "channelwise": ["model={type: rvq, audio_channels: 2, channelwise: true, noise: true}"],
}

CAUSAL_SPECTRAL = [
    "model={type: causal-spectral, stft_hop: 80, stride: 2, mel_bands: 16, width: 8, hop_width: 8,"
    " encoder_blocks: 1, decoder_blocks: 1, hop_blocks: 1, codebook_size: 16}",
    "data.loudness_range=[-30, -12]",
]

SNAC_SPEECH = {
    "sampling_rate": 24000,
    "encoder_dim": 48,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 1024,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": 4096,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": True,
    "depthwise": True,
}
SNAC_MUSIC = SNAC_SPEECH | {
    "sampling_rate": 44100,
    "encoder_dim": 64,
    "encoder_rates": [2, 3, 8, 8],
    "decoder_dim": 1536,
    "decoder_rates": [8, 8, 3, 2],
    "attn_window_size": 32,
    "vq_strides": [8, 4, 2, 1],
}
_SMALL = {"encoder_rates": [4, 5], "decoder_rates": [5, 4], "encoder_dim": 4, "decoder_dim": 16}
_SMALL_SNAC = SNAC_SPEECH | _SMALL | {"sampling_rate": 16000, "codebook_size": 32}
SMALL = {
    "snac": _SMALL_SNAC,
    "snac-music": _SMALL_SNAC | {"encoder_dim": 32, "decoder_dim": 128, "attn_window_size": 8},
    "snac-dense": _SMALL_SNAC | {"depthwise": False, "noise": False},
    "oobleck": {
        "encoder_hidden_size": 8,
        "decoder_input_channels": 4,
        "decoder_channels": 6,
        "downsampling_ratios": [2, 4],
        "channel_multiples": [1, 3],
        "sampling_rate": 16000,
    },
    "voxcpm": _SMALL | {"latent_dim": 4},
    "voxcpm-noisy": _SMALL | {"latent_dim": 4, "depthwise": False, "use_noise_block": True},
}
FULL = {"snac": SNAC_SPEECH, "snac-music": SNAC_MUSIC, "oobleck": {}, "voxcpm": {}}


def saved_by_owner(name, arguments, folder="theirs"):
    """Builds a family's own module, saves it as its owner ships it, and returns both."""
    torch.manual_seed(0)
    folder = Path(folder)
    folder.mkdir()
    if name.startswith("snac"):
        from snac import SNAC

        model = enlivened(SNAC(**arguments))
        (folder / "config.json").write_text(json.dumps(arguments))
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    elif name == "oobleck":
        from diffusers import AutoencoderOobleck

        model = enlivened(AutoencoderOobleck(**arguments))
        model.save_pretrained(folder)
    else:
        module = voxcpm._import_vae()
        config = module.AudioVAEConfig(**arguments)
        model = enlivened(module.AudioVAE(config))
        torch.save({"state_dict": model.state_dict()}, folder / "audiovae.pth")
        (folder / "config.json").write_text(json.dumps({"audio_vae_config": config.model_dump()}))
    return model.eval(), folder


def saved_model(changes, path="model.safetensors", seed=0):
    """Writes micro.yaml's codec with some changes, and random weights that all matter."""
    settings = load_config(MICRO, changes).settings
    torch.manual_seed(seed)
    module = enlivened(settings.codec_part().build())
    tensors = {name: tensor.contiguous() for name, tensor in module.state_dict().items()}
    own.write(Weights(settings.model, tensors, settings.data.level_rule()), Path(path))
    return path


def enlivened(model):
    """Makes every parameter matter, and the codes vary with the audio."""
    for name, parameter in model.named_parameters():
        if name.endswith(("alpha", "beta")):
            parameter.data += 0.3 * torch.rand_like(parameter)
        elif name.endswith(("weight_g", "original0")):
            parameter.data *= 1 + 0.3 * torch.rand_like(parameter)
        elif name.endswith("bias"):
            parameter.data = 0.002 * torch.randn_like(parameter)
    return model


def duet(seconds, seed=0, rate=16000):
    """Stereo [2, samples]: one voice to the left, and a quieter one to the right."""
    low, high = (voice(seconds, rate, pitch + 10 * seed, seed + pitch) for pitch in (120, 310))
    return np.stack([low + 0.1 * high, 0.2 * low + 0.4 * high])


def make_stereo_store(folder):
    """Three stereo recordings, and then a mono one."""
    for seed in range(3):
        write(f"{folder}/audio/{seed}.wav", duet(0.6 + 0.2 * seed, seed).T)
    write(f"{folder}/audio/mono.wav", voice(0.5))
    return make_store(f"{folder}/store", f"{folder}/audio", channels="keep")
