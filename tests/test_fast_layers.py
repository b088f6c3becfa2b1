"""Each fast module beside its stock twin, forward and backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from audiotools import AudioSignal
from dac import DAC
from dac.model.dac import ResidualUnit
from dac.model.discriminator import MPD, MRD, WNConv2d
from dac.nn.layers import Snake1d, WNConv1d, WNConvTranspose1d
from support import voice

from hvdac.config.loading import load_config
from hvdac.tasks.codec.discriminator import judge
from hvdac.tasks.codec.generator import reconstruct
from hvdac.tasks.codec.spectra import mel_distance
from hvdac.tasks.codec.stock import stock_mel_distance
from hvdac.torchkit.kernels import convolution, products
from hvdac.torchkit.kernels.compiled import Kernel
from hvdac.torchkit.kernels.layers import Layers
from hvdac.torchkit.kernels.pointwise import Distance, compile_kernels
from hvdac.util.settings import plain


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(found, wanted, tolerance=2e-5):
    assert found.shape == wanted.shape
    assert (found.float() - wanted).norm() <= tolerance * wanted.norm()


def compare(module, x, layers, tolerance=2e-5):
    """x is [batch, channels, (height,) width], as the stock module takes it."""
    x.requires_grad_()
    inputs = [x, *module.parameters()]
    wanted = module(x)
    last = (x if x.ndim == 4 else x[:, :, None]).movedim(1, -1)
    found = layers(module, last).movedim(-1, 1).reshape(wanted.shape)
    assert_near(found, wanted, tolerance)
    push = torch.randn_like(wanted)
    gradients = (torch.autograd.grad(y, inputs, push.to(y.dtype)) for y in (found, wanted))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, tolerance)


CONVOLUTIONS = {
    "first": (lambda: WNConv1d(1, 8, 7, padding=3), (2, 1, 50)),
    "last": (lambda: WNConv1d(8, 1, 7, padding=3), (2, 8, 50)),
    "two channels": (lambda: WNConv1d(2, 4, 8, stride=4, padding=2), (2, 2, 48)),
    "one tap": (lambda: WNConv1d(32, 40, 1), (2, 32, 50)),
    "dilated": (lambda: WNConv1d(32, 40, 7, dilation=9, padding=27), (3, 32, 400)),
    "Winograd": (lambda: WNConv1d(192, 200, 7, dilation=9, padding=27), (2, 192, 101)),
    "Winograd, short": (lambda: WNConv1d(200, 192, 5, padding=2), (3, 200, 3)),
    "Winograd, whole tiles": (lambda: WNConv1d(192, 192, 7, padding=3), (1, 192, 16)),
    "stride 8": (lambda: WNConv1d(32, 64, 16, stride=8, padding=4), (2, 32, 64)),
    "stride 5": (lambda: WNConv1d(32, 64, 10, stride=5, padding=3), (2, 32, 65)),
    "up 8": (lambda: WNConvTranspose1d(64, 32, 16, stride=8, padding=4), (2, 64, 9)),
    "up 5": (lambda: WNConvTranspose1d(64, 32, 10, stride=5, padding=3), (2, 64, 9)),
    "up, narrow": (lambda: WNConvTranspose1d(4, 2, 4, stride=2, padding=1), (2, 4, 9)),
    "spectrum": (lambda: WNConv2d(2, 32, (3, 9), padding=(1, 4), act=False), (2, 2, 6, 25)),
    "band": (lambda: WNConv2d(32, 32, (3, 9), (1, 2), (1, 4), act=False), (2, 32, 7, 51)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("as_if_wide", [False, True])
@pytest.mark.parametrize("as_if_amd", [False, True])
def test_convolutions(name, as_if_wide, as_if_amd, monkeypatch):
    for module in (convolution, products):
        monkeypatch.setattr(module, "mkl_is_slow", lambda: as_if_amd)
    if as_if_wide:
        monkeypatch.setattr(products, "_PATCH_VALUES", 1)
        monkeypatch.setattr(convolution, "_WIDE", 33 if name == "band" else 32)
    make, shape = CONVOLUTIONS[name]
    compare(make(), torch.randn(shape), Layers())


def test_onednn_is_given_dense_matrices_alone(monkeypatch):
    """It multiplies others rightly, but a step then takes many minutes."""
    real, dense = torch.ops.mkldnn._linear_pointwise, []

    def watched(x, weight, *rest):
        dense.append(weight.is_contiguous() or weight.T.is_contiguous())
        return real(x, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    monkeypatch.setattr(products, "mkl_is_slow", lambda: True)
    make, shape = CONVOLUTIONS["Winograd"]
    compare(make(), torch.randn(shape), Layers())
    assert set(dense) == {True}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_gpus_form_of_the_convolutions(name, monkeypatch):
    monkeypatch.setattr(convolution._CpuConvolution, "apply", convolution._library)
    make, shape = CONVOLUTIONS[name]
    compare(make(), torch.randn(shape), Layers())


@pytest.mark.parametrize("fused", [False, True])
def test_snake_and_distance(fused):
    assert not fused or compile_kernels(torch.device("cpu"), torch.float32)
    for channels, length, scale in [(8, 101, 1), (8, 64, 1e-3), (96, 40, 1), (24, 7, 10)]:
        snake = Snake1d(channels)
        snake.alpha.data.uniform_(0.3, 3).mul_(torch.randn(channels, 1).sign())
        x = scale * torch.randn(3, channels, length)
        compare(snake, x, Layers(fused=fused), 1e-5)
    a, b = torch.randn(3, 5, 7, requires_grad=True), torch.randn(3, 5, 7)
    found, wanted = Distance.apply(a, b, fused), F.l1_loss(a, b)
    assert_near(found, wanted)
    assert_near(*(torch.autograd.grad(3 * y, a)[0] for y in (found, wanted)))


def test_a_kernel_that_is_compiled_wrongly_is_never_used(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: torch.cos)
    kernel, x = Kernel(torch.sin), torch.arange(9.0)
    with pytest.raises(AssertionError, match="its results are wrong"):
        kernel.compile(x)
    assert torch.equal(kernel(True, x), x.sin())


@pytest.mark.parametrize("hardware", [False, True])
def test_a_residual_unit_in_bf16_and_recomputed(hardware, monkeypatch):
    monkeypatch.setattr(convolution, "cpu_has_bf16", lambda: hardware)
    unit = ResidualUnit(32, 3)
    compare(unit, torch.randn(2, 32, 200), Layers(recompute=True))
    compare(unit, torch.randn(2, 32, 200), Layers(torch.bfloat16), 2e-2)


def test_recomputation_keeps_fewer_activations():
    def kept(layers):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
            layers(ResidualUnit(8), torch.randn(1, 1, 4000, 8, requires_grad=True))
        return sum(sizes)

    assert kept(Layers(recompute=True)) < 0.3 * kept(Layers())


@pytest.mark.parametrize("critic", [lambda: MPD(3), lambda: MPD(2), lambda: MRD(512)])
def test_discriminators(critic):
    critic, audio = critic(), torch.randn(2, 2100, requires_grad=True)
    *wanted_maps, wanted = critic(audio[:, None])
    found, maps = judge(Layers(), critic, audio)
    for ours, theirs in zip([*maps, found], [*wanted_maps, wanted], strict=True):
        if isinstance(critic, MPD):
            ours = ours.view(2, critic.period, -1, ours.shape[-1]).transpose(1, 2)
        assert_near(ours.movedim(-1, 1), theirs)
    inputs = [audio, *critic.parameters()]
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (found, wanted))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, 2e-3)  # rounding may put a unit on the other side of its kink


def test_a_frozen_discriminator_gets_no_gradient():
    critic, audio = MRD(256), torch.randn(1, 2100, requires_grad=True)
    judge(Layers().frozen(), critic, audio)[0].sum().backward()
    assert audio.grad.abs().sum() > 0
    assert all(parameter.grad is None for parameter in critic.parameters())


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.filterwarnings("ignore:Empty filters")
def test_mel_distance(rate):
    real = torch.from_numpy(voice(0.3, rate))[None]
    fake = (real + 0.05 * torch.randn_like(real)).requires_grad_()
    found = mel_distance(fake, real, rate)
    wanted = stock_mel_distance()(*(AudioSignal(x[:, None], rate) for x in (fake, real)))
    assert_near(found, wanted)
    assert_near(*(torch.autograd.grad(y, fake)[0] for y in (found, wanted)), 1e-3)


@pytest.mark.parametrize(
    "name", ["dac-44khz", "dac-44khz-16kbps", "dac-24khz", "dac-16khz", "tiny"]
)
@torch.no_grad()
def test_output_is_as_long_as_input(name):
    narrow = {"encoder_dim": 2, "decoder_dim": 16, "n_codebooks": 1}
    model = DAC(**plain(load_config(name).settings.model) | narrow)
    hop = int(model.hop_length)
    for length in (1, hop - 9, hop - 8, hop - 7, hop, hop + 1, 6080, 19 * hop, 16758):
        assert reconstruct(Layers(), model, torch.randn(1, length))[0].shape == (1, length)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_gpu_agrees_with_the_cpu():
    unit, x = ResidualUnit(64, 3), torch.randn(2, 1, 300, 64)
    twin = ResidualUnit(64, 3).cuda()
    twin.load_state_dict(copy.deepcopy(unit.state_dict()))
    assert compile_kernels(torch.device("cuda"), torch.float32)
    assert_near(Layers(fused=True)(twin, x.cuda()).cpu(), Layers()(unit, x), 5e-3)
