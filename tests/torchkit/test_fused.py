"""The Triton kernels beside the plain layers: on a GPU, or else under Triton's interpreter."""

import copy
import sys

import pytest
import torch
from support import ROOT, make_task, run
from torch import nn

from hvdac.torchkit import weights
from hvdac.torchkit.blocks import Block, Residual, Sequential
from hvdac.torchkit.feature_matching import feature_matching
from hvdac.torchkit.kernels import fused
from hvdac.torchkit.layers import NormedConv, Options, Snake, set_options

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter truncates to bf16 where a GPU rounds.
PRECISIONS = [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)]


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(fused, "_PROGRAMS", 2)  # so that each program loops


def assert_near(found, wanted, tolerance):
    assert found.shape == wanted.shape
    assert (found.float() - wanted).norm() <= tolerance * wanted.norm()


def conv(inputs, outputs, kernel=3):
    return NormedConv(nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2))


def unit(width):
    return Residual(Snake(width), conv(width, width), Snake(width), conv(width, width, 1))


MODELS = {
    "residual units": lambda: [conv(1, 24), Block(unit(24), unit(24), Snake(24)), conv(24, 1)],
    "a unit first and last": lambda: [unit(1), conv(1, 48), nn.GELU(), unit(48)],
    "leaky": lambda: [conv(1, 5), nn.LeakyReLU(0.1), conv(5, 160), nn.LeakyReLU(0.2)],
    "long rows": lambda: [conv(1, 6), NormedConv(nn.ConvTranspose1d(6, 140, 8, 2)), nn.Tanh()],
    "a plain layer ends a unit": lambda: [conv(1, 16), Residual(conv(16, 16), nn.ELU()), Snake(16)],
}


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_fused_layers_equal_the_plain_ones_and_add_to_the_gradients(name, dtype, tolerance):
    plain = Sequential(*MODELS[name]()).to(DEVICE)
    for key, parameter in plain.named_parameters():
        if key.endswith(("alpha", "weight_g")):
            parameter.data *= 0.5 + torch.rand_like(parameter)
    ours, x = copy.deepcopy(plain), torch.randn(2, 1, 70, device=DEVICE)
    set_options(ours, Options(dtype, fused=True))
    results = []
    for model in (ours, plain):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        given = x.clone().requires_grad_()
        with weights.shared_weights(model):
            y = model(given)
        (y * torch.arange(y.shape[2], device=DEVICE).sin()).sum().backward()
        gradients = [parameter.grad - 1 for parameter in model.parameters()]
        results.append([y, given.grad, *gradients])
    whole = torch.cat([gradient.flatten() for gradient in results[1][2:]]).norm()
    if name == "leaky" and dtype == torch.bfloat16:
        tolerance *= 3  # rounding puts some units on the other side of the kink
    for found, wanted in zip(*results, strict=True):
        assert (found.float() - wanted).norm() <= tolerance * (wanted.norm() + 0.05 * whole)


def test_frozen_and_recomputed_layers_work_among_fused_ones():
    plain = Sequential(conv(1, 16), unit(16), conv(16, 4)).to(DEVICE)
    plain[0].requires_grad_(False)
    plain[2].weight_g.requires_grad_(False)
    x, gradients = torch.randn(1, 1, 40, device=DEVICE), []
    for options in (Options(), Options(fused=True), Options(fused=True, recompute=True)):
        model = copy.deepcopy(plain)
        set_options(model, options)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        with weights.shared_weights(model):
            y = model(x)
        y.square().sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trained]))
        assert model[0].weight_v.grad is None and model[2].weight_g.grad is None
    for found in gradients[1:]:
        assert_near(found, gradients[0], 2e-5)


def test_snake_is_as_exact_as_fp32_over_many_periods():
    x = torch.linspace(-300, 300, 2000, device=DEVICE)[:, None].requires_grad_()
    alpha = torch.ones(1, device=DEVICE)
    y = fused.Activate.apply(x, None, None, alpha, 1.0, torch.float32, False)[0]
    y.sum().backward()
    exact = x.detach().double()
    torch.testing.assert_close(y.double(), exact + exact.sin() ** 2, rtol=1e-7, atol=1e-6)
    torch.testing.assert_close(x.grad.double(), 1 + (2 * exact).sin(), rtol=0, atol=2e-6)


def test_tied_weights_are_not_in_one_launch():
    model = Sequential(conv(2, 2), conv(2, 2), conv(2, 2))
    model[1].weight_v = model[0].weight_v
    set_options(model, Options(fused=True))
    assert list(weights._groups(list(model))) == [[model[1]], [model[0], model[2]]]


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS, ids=["fp32", "bf16"])
def test_feature_matching(dtype, tolerance):
    shapes = (2, 9, 7, 5), (1, 1, 1, 1), (3, 40, 50, 2)
    fake, real = (
        [torch.randn(s, device=DEVICE).to(dtype).movedim(-1, 1) for s in shapes] for _ in "ab"
    )
    fake = [one.requires_grad_() for one in fake]
    wanted = sum((a.float() - b.float()).abs().mean() for a, b in zip(fake, real, strict=True))
    found, roots = feature_matching(fake, real, 3.0, Options(fused=True))
    assert_near(found, wanted, 1e-5)
    for (_, gradient), right in zip(roots, torch.autograd.grad(3 * wanted, fake), strict=True):
        assert_near(gradient, right.float(), tolerance)
    measured, roots = feature_matching([a.detach() for a in fake], real, 3.0, Options(fused=True))
    assert_near(measured, wanted, 1e-5)
    assert not roots


def test_the_whole_fused_step_equals_the_plain_step(store, monkeypatch):
    monkeypatch.setattr(fused, "_TILE", 1 << 16 if DEVICE == "cpu" else fused._TILE)  # for speed
    changes = f"device={DEVICE}", "batch_size=2", "micro_batch=1", "fast_step=false"
    changes += (  # the interpreter's time grows with the number of layers and of their channels
        "model={encoder_rates: [5], decoder_rates: [5], decoder_dim: 4, n_codebooks: 2}",
        "discriminator={fft_sizes: [], stft: {fft_sizes: [256], channels: 2}}",
    )
    tasks = [make_task(store, *changes) for _ in range(2)]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tasks[0].use_fused_kernels(True)
    found, wanted = (task.train_batch(0, task.batch(0)) for task in tasks)
    for name in wanted:
        if name.startswith(("loss", "gradient_norm")):
            assert float(found[name].total) == pytest.approx(float(wanted[name].total), rel=1e-3)
    for name in ("generator", "discriminator"):
        ours, plain = (task._optimizers[name].gradients() for task in tasks)
        for key, gradient in plain.items():
            assert_near(ours[key], gradient, 5e-3)


def test_every_kernel_of_the_step_compiles_for_an_a100_and_an_h100():
    said = run(sys.executable, ROOT / "tests/compile_kernels.py", env={"TRITON_INTERPRET": "0"})
    for kernel in (
        "activate",
        "activate_backward",
        "weight_norm",
        "weight_norm_backward",
        "l1_distances",
    ):
        assert f"{kernel} sm_80" in said and f"{kernel} sm_90" in said
