"""Each fast module beside its twin in torch or in the `dac` package, forward and backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from audiotools import AudioSignal
from dac.model.dac import ResidualUnit
from dac.model.discriminator import MPD, MRD
from dac.nn.layers import Snake1d
from support import voice
from torch import nn

from hvdac import DAC
from hvdac.codec.inference import at_bitrates
from hvdac.config.loading import load_config
from hvdac.models.conv.config import ConvConfig
from hvdac.models.conv.networks import residual_unit
from hvdac.models.dac.discriminator import BandDiscriminator, PeriodDiscriminator
from hvdac.scores.spectral import mel_distance
from hvdac.torchkit.blocks import Sequential
from hvdac.torchkit.kernels import convolution, products
from hvdac.torchkit.kernels.compiled import Kernel
from hvdac.torchkit.kernels.pointwise import compile_kernels, l1_distance
from hvdac.torchkit.layers import NormedConv, Options, Snake, set_options
from hvdac.torchkit.weights import constant_weights
from hvdac.workflows.benchmarking.stock import stock_mel_distance


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(found, wanted, tolerance=2e-5):
    assert found.shape == wanted.shape
    assert (found.float() - wanted).norm() <= tolerance * wanted.norm()


def compare(ours, theirs, x, options=Options(), tolerance=2e-5):  # noqa: B008
    ours.load_state_dict(theirs.state_dict())
    set_options(ours, options)
    x.requires_grad_()
    found, wanted = ours(x), theirs(x.float())
    assert_near(found, wanted, tolerance)
    push, names = torch.randn_like(wanted), list(theirs.state_dict())
    gradients = (
        torch.autograd.grad(y, [x, *map(module.get_parameter, names)], push.to(y.dtype))
        for module, y in ((ours, found), (theirs, wanted))
    )
    for own, other in zip(*gradients, strict=True):
        assert_near(own, other, tolerance)


def compare_convolution(name):
    make, shape = CONVOLUTIONS[name]
    compare(NormedConv(make()), nn.utils.weight_norm(make()), torch.randn(shape))


CONVOLUTIONS = {
    "first": (lambda: nn.Conv1d(1, 8, 7, padding=3), (2, 1, 50)),
    "last": (lambda: nn.Conv1d(8, 1, 7, padding=3), (2, 8, 50)),
    "two channels": (lambda: nn.Conv1d(2, 4, 8, stride=4, padding=2), (2, 2, 48)),
    "one tap": (lambda: nn.Conv1d(32, 40, 1), (2, 32, 50)),
    "one tap, strided": (lambda: nn.Conv1d(32, 40, 1, stride=2), (2, 32, 50)),
    "one tap, padded": (lambda: nn.Conv1d(32, 40, 1, padding=2), (2, 32, 50)),
    "one tap, transposed": (lambda: nn.ConvTranspose1d(32, 40, 1), (2, 32, 50)),
    "dilated": (lambda: nn.Conv1d(32, 40, 7, dilation=9, padding=27), (3, 32, 400)),
    "Winograd": (lambda: nn.Conv1d(192, 200, 7, dilation=9, padding=27), (2, 192, 101)),
    "Winograd, short": (lambda: nn.Conv1d(200, 192, 5, padding=2), (3, 200, 3)),
    "Winograd, whole tiles": (lambda: nn.Conv1d(192, 192, 7, padding=3), (1, 192, 16)),
    "wide, unpadded": (lambda: nn.Conv1d(192, 192, 7), (1, 192, 16)),
    "wide, transposed": (lambda: nn.ConvTranspose1d(192, 192, 5, padding=2), (1, 192, 16)),
    "stride 8": (lambda: nn.Conv1d(32, 64, 16, stride=8, padding=4), (2, 32, 64)),
    "stride 5": (lambda: nn.Conv1d(32, 64, 10, stride=5, padding=3), (2, 32, 65)),
    "up 8": (lambda: nn.ConvTranspose1d(64, 32, 16, stride=8, padding=4), (2, 64, 9)),
    "up 5": (lambda: nn.ConvTranspose1d(64, 32, 10, stride=5, padding=3), (2, 64, 9)),
    "up, dilated": (lambda: nn.ConvTranspose1d(64, 32, 4, 2, dilation=3), (2, 64, 9)),
    "up, narrow": (lambda: nn.ConvTranspose1d(4, 2, 4, stride=2, padding=1), (2, 4, 9)),
    "spectrum": (lambda: nn.Conv2d(2, 32, (3, 9), padding=(1, 4)), (2, 2, 6, 25)),
    "band": (lambda: nn.Conv2d(32, 32, (3, 9), (1, 2), (1, 4)), (2, 32, 7, 51)),
    "band, dilated": (lambda: nn.Conv2d(32, 32, (3, 9), (1, 2), (2, 4), (2, 1)), (2, 32, 7, 51)),
    "both strides": (lambda: nn.Conv2d(32, 32, 3, 2), (2, 32, 8, 9)),
    "one column": (lambda: nn.Conv2d(32, 32, (5, 1), (3, 1), (2, 0)), (2, 32, 20, 1)),
    "three columns": (lambda: nn.Conv2d(32, 32, (5, 1), (3, 1), (2, 0)), (2, 32, 20, 3)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("as_if_wide", [False, True])
@pytest.mark.parametrize("as_if_amd", [False, True])
def test_convolutions(name, as_if_wide, as_if_amd, monkeypatch):
    for module in (convolution, products):
        monkeypatch.setattr(module, "mkl_is_slow", lambda: as_if_amd)
    if as_if_wide:
        monkeypatch.setattr(products, "_PATCH_VALUES", 1)
        monkeypatch.setattr(convolution, "_WIDE", 32)
    compare_convolution(name)


def test_onednn_is_given_dense_matrices_alone(monkeypatch):
    """It multiplies others rightly, but a step then takes many minutes."""
    real, dense = torch.ops.mkldnn._linear_pointwise, []

    def watched(x, weight, *rest):
        dense.append(weight.is_contiguous() or weight.T.is_contiguous())
        return real(x, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    monkeypatch.setattr(products, "mkl_is_slow", lambda: True)
    compare_convolution("Winograd")
    assert set(dense) == {True}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_gpus_form_of_the_convolutions(name, monkeypatch):
    monkeypatch.setattr(convolution._CpuConvolution, "apply", convolution._library)
    compare_convolution(name)


def test_a_subclass_or_a_hooked_layer_runs_its_own_forward():
    class Doubled(nn.LeakyReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    conv, x = NormedConv(nn.Conv1d(4, 4, 3)), torch.randn(1, 4, 9)
    plain = Sequential(conv, nn.LeakyReLU(0.1))(x)
    assert_near(Sequential(conv, Doubled(0.1))(x), 2 * plain)
    hooked = nn.LeakyReLU(0.1)
    hooked.register_forward_hook(lambda _, __, y: 3 * y)
    assert_near(Sequential(conv, hooked)(x), 3 * plain)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow
def test_snake_and_distance(compiled, dtype, tolerance):
    assert not compiled or compile_kernels(torch.device("cpu"), dtype)
    for channels, length, scale in [(8, 101, 1), (8, 64, 1e-3), (96, 40, 1), (24, 7, 10)]:
        stock = Snake1d(channels)
        stock.alpha.data.uniform_(0.3, 3).mul_(torch.randn(channels, 1).sign())
        x = (scale * torch.randn(3, channels, length)).to(dtype).float()
        compare(Snake(channels), stock, x, Options(dtype, compiled), tolerance)
    a, b = (torch.randn(3, 5, 7).to(dtype).requires_grad_() for _ in range(2))
    found, wanted = l1_distance(a, b, compiled), F.l1_loss(a.float(), b.float())
    assert_near(found, wanted)
    assert_near(*(torch.autograd.grad(3 * y, a)[0].float() for y in (found, wanted)), tolerance)


def test_a_kernel_that_is_compiled_wrongly_is_never_used(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: torch.cos)
    kernel, x = Kernel(torch.sin), torch.arange(9.0)
    with pytest.raises(AssertionError, match="its results are wrong"):
        kernel.compile(x)
    assert torch.equal(kernel(True, x), x.sin())


@pytest.mark.parametrize("hardware", [False, True])
def test_a_residual_unit_in_bf16_and_recomputed(hardware, monkeypatch):
    monkeypatch.setattr(convolution, "cpu_has_bf16", lambda: hardware)
    units = residual_unit(ConvConfig(), 32, 3), ResidualUnit(32, 3)
    compare(*units, torch.randn(2, 32, 200), Options(recompute=True))
    compare(*units, torch.randn(2, 32, 200), Options(torch.bfloat16), 2e-2)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(16, 32, 8, 4), (1, 16, 1000)),
        (lambda: nn.Conv1d(8, 32, 8, 4, 2), (1, 8, 1000)),
        (lambda: nn.ConvTranspose1d(48, 16, 32, 16), (1, 48, 257)),
        (lambda: nn.Conv2d(32, 32, (3, 9), (1, 4), (1, 0)), (2, 32, 6, 9)),
        (lambda: nn.Conv1d(128, 16, 7, 10, 3), (2, 128, 17)),
    ],
)
def test_strided_convolutions_in_bf16(make, shape):
    """These are among those that oneDNN gets wrong on some CPUs."""
    layers = NormedConv(make()), nn.utils.weight_norm(make())
    compare(*layers, torch.randn(shape), Options(torch.bfloat16), 2e-2)


def test_recomputation_keeps_fewer_activations():
    def kept(options):
        sizes, unit = [], residual_unit(ConvConfig(), 8, 1)
        set_options(unit, options)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
            unit(torch.randn(1, 8, 4000, requires_grad=True))
        return sum(sizes)

    assert kept(Options(recompute=True)) < 0.3 * kept(Options())


@pytest.mark.parametrize(
    ("kinds", "size"),
    [
        ((PeriodDiscriminator, MPD), 3),
        ((PeriodDiscriminator, MPD), 2),
        ((BandDiscriminator, MRD), 512),
    ],
)
def test_discriminators(kinds, size):
    ours, theirs = (kind(size) for kind in kinds)
    ours.load_state_dict(theirs.state_dict())
    audio = torch.randn(2, 1, 2100, requires_grad=True)
    (found, maps), (*wanted_maps, wanted) = ours(audio), theirs(audio)
    if isinstance(theirs, MPD):  # ours has each offset as an example
        maps = [x[..., 0].unflatten(0, (2, size)).movedim(1, -1) for x in maps]
        wanted = wanted.mT
    for own, other in zip([*maps, found], [*wanted_maps, wanted.flatten(1)], strict=True):
        assert_near(own, other)
    gradients = (
        torch.autograd.grad(y.square().sum(), [audio, *module.parameters()])
        for module, y in ((ours, found), (theirs, wanted))
    )
    for own, other in zip(*gradients, strict=True):
        assert_near(own, other, 2e-3)  # rounding may put a unit on the other side of its kink


def test_constant_weights_get_no_gradient_and_are_not_kept():
    model, audio = BandDiscriminator(256), torch.randn(1, 1, 2100, requires_grad=True)
    with constant_weights(model):
        before = model(audio)[0]
        before.sum().backward()
    assert audio.grad.abs().sum() > 0
    assert all(one.grad is None and one.requires_grad for one in model.parameters())
    model.conv_post.weight_g.data *= 2
    assert not torch.allclose(model(audio)[0], before)


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.filterwarnings("ignore:Empty filters")
def test_mel_distance(rate):
    real = torch.from_numpy(voice(0.6, rate)[: int(0.6 * rate) // 2 * 2]).view(2, 1, -1)
    fake = (real + 0.05 * torch.randn_like(real)).requires_grad_()
    found = mel_distance(fake, real, rate)
    pairs = zip(fake.split(1), real.split(1), strict=True)
    wanted = torch.stack([stock_mel_distance()(*(AudioSignal(x, rate) for x in p)) for p in pairs])
    assert_near(found, wanted)
    assert_near(*(torch.autograd.grad(y.sum(), fake)[0] for y in (found, wanted)), 1e-3)


@pytest.mark.parametrize(
    "name", ["dac-44khz", "dac-44khz-16kbps", "dac-24khz", "dac-16khz", "tiny"]
)
@torch.no_grad()
def test_the_decoder_makes_every_sample_of_a_reconstruction(name):
    narrow = {"encoder_dim": 2, "decoder_dim": 16, "n_codebooks": 1}
    model = DAC(load_config(name, model=narrow).settings.codec_part().config)
    hop = model.hop_length
    for length in (1, hop - 9, hop - 8, hop - 7, hop, hop + 1, 6080, 19 * hop, 16758):
        audio = at_bitrates(model, voice(2)[:length], 16000, [1])[0][1]
        assert audio.shape == (length,) and audio[-1] != 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_gpu_agrees_with_the_cpu():
    unit, x = residual_unit(ConvConfig(), 64, 3), torch.randn(2, 64, 300)
    twin = copy.deepcopy(unit).cuda()
    assert compile_kernels(torch.device("cuda"), torch.float32)
    set_options(twin, Options(compiled=True))
    assert_near(twin(x.cuda()).cpu(), unit(x), 5e-3)
