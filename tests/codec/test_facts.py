"""`hvdac info`, against counts that are made another way."""

import json

import numpy as np
import published
import pytest
import torch
from families import CAUSAL_SPECTRAL, OPTIONS, saved_model
from support import cli, stock_model
from torch.utils.flop_counter import FlopCounterMode

import hvdac
from hvdac.codec import facts
from hvdac.config.loading import load_config
from hvdac.torchkit.layers import portable

SPECTRAL = (
    "model={type: spectral, stft_hop: 64, mel_bands: 16, width: 8, encoder_blocks: 1,"
    " decoder_blocks: 1}"
)


def test_a_dac_has_the_parameters_and_the_arithmetic_of_the_stock_classes(weights, capsys):
    found, stock = json.loads(cli(capsys, "info", weights, "--json").out), stock_model()
    with FlopCounterMode(display=False) as encoding:
        latents = stock.encode(torch.zeros(1, 1, 16000))[0]
    with FlopCounterMode(display=False) as decoding:
        stock.decode(latents)
    assert found["parameters"] == sum(one.numel() for one in stock.parameters())
    assert found["decoder"]["parameters"] == sum(x.numel() for x in stock.decoder.parameters())
    assert found["encoder"]["flops_per_second"] == encoding.get_total_flops()
    lookups = 2 * 3 * 800 * 8 * 8  # from the codes to the latents
    assert found["decoder"]["flops_per_second"] == decoding.get_total_flops() + lookups
    assert found["flops_per_second"] == sum(
        x["flops_per_second"] for x in (found["encoder"], found["decoder"])
    )
    assert found["bitrate"] == 3 * 4 * 800
    assert "3 of 16 codes" in cli(capsys, "info", weights).out


def test_ffts_attention_and_lstms_are_counted():
    x, lstm = torch.zeros(1, 1, 10, 64), torch.nn.LSTM(64, 32)
    for work, wanted in (
        (lambda: torch.fft.irfft(torch.fft.rfft(x)), 2 * 10 * 2.5 * 64 * 6),
        (lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x), 2 * 2 * 10 * 10 * 64),
        (lambda: lstm(x[0].transpose(0, 1)), 2 * 10 * 4 * 32 * (64 + 32)),
        (lambda: torch.cdist(x[0], x[0]), 2 * 10 * 10 * 64),
    ):
        with torch.no_grad(), facts._counting() as counter:
            work()
        assert counter.get_total_flops() == wanted


@pytest.mark.parametrize("changes", [[], OPTIONS["snac"], OPTIONS["stereo-vae"], [SPECTRAL]])
def test_the_latency_is_the_furthest_input_that_reaches_an_output(changes):
    module = hvdac.load(saved_model(changes)).module
    hop, latency = module.hop_length * module.frame_multiple, module.latency()
    audio = torch.randn(1, module.audio_channels, (latency // hop + 4) * hop, requires_grad=True)
    with portable(module):  # since Winograd's rounding would reach further
        decoded = module(audio / 10, {}).audio  # a quantizer passes gradients straight through
    ahead = []
    for sample in range(hop, 2 * hop):
        [gradient] = torch.autograd.grad(decoded[0, 0, sample], audio, retain_graph=True)
        ahead.append(int(gradient[0].abs().sum(0).nonzero().max()) - sample + 1)
    assert latency - 2 <= max(ahead) <= latency  # a Hann window's first sample is 0


def test_scores_come_with_what_each_codec_costs(store, capsys):
    model = saved_model(CAUSAL_SPECTRAL)
    shown = cli(capsys, "evaluate", model, "opus:6", store, "--metric=si_sdr", "--limit=1").out
    heading, row = shown[shown.index("parameters") :].splitlines()[:2]
    assert "latency" in heading and row.startswith(model) and " 10 ms " in row


@pytest.mark.slow
def test_mimi_is_causal_and_a_vae_has_no_bitrate(capsys):
    published.small_hub_codec("mimi")
    mimi = json.loads(cli(capsys, "info", "mimi", "--json").out)
    assert mimi["latency_seconds"] == 1 / mimi["frame_rate"]
    assert np.all([mimi[half]["flops_per_second"] > 0 for half in ("encoder", "decoder")])
    shown = cli(capsys, "info", saved_model(OPTIONS["stereo-vae"])).out
    assert "Latent dimensions  4" in shown and "Bitrate" not in shown


@pytest.mark.parametrize(("preset", "seconds"), [("tiny-stream", 0.04), ("stream-24khz", 0.03)])
def test_the_streaming_presets_keep_to_their_budgets(preset, seconds):
    module = load_config(preset).settings.codec_part().build()
    found = facts.facts_of(hvdac.TrainedCodec(module, -16))
    assert found["latency_seconds"] == seconds and found["flops_per_second"] < 700e6
    assert preset != "tiny-stream" or (found["parameters"] < 1.5e6 and found["bitrate"] <= 2000)
