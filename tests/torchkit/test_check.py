"""The fast step's check accepts a right step and catches planted faults.

On a GPU it meets the real kernels and graphs. Elsewhere each kernel's formula stands in for it, and
a recording for the graphs.
"""

from contextlib import nullcontext

import pytest
import torch
from support import LIGHT, make_task
from torch.utils._python_dispatch import TorchDispatchMode

from hvdac import UserError
from hvdac.engine.checkpoints import digest
from hvdac.tasks.codec.batches import Batches
from hvdac.torchkit.kernels import formulas, fused
from hvdac.torchkit.optimizer import Optimizer
from hvdac.torchkit.step import check, replay, runner

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = [f"device={DEVICE}", "batch_size=3", "micro_batch=2", "precision=bf16", "steps=50"]
SMALL += ["optimizer.warmup=20", "average=0.99", "codebooks.revive_after=2"]
SMALL += ["model={encoder_rates: [5], decoder_rates: [5], decoder_dim: 8, n_codebooks: 2}"]
SMALL += ["discriminator={fft_sizes: [], stft: {fft_sizes: [128], channels: 4}}"]
SMALL += ["loss.mel={weight: 15, fft_sizes: [64, 256], bands: [5, 20]}"]
KERNELS = "activate", "activate_backward", "weight_norm", "weight_norm_backward", "l1_distances"


def replace_kernel(monkeypatch, name, after=lambda *arguments: None):
    """Runs the kernel, or on a CPU its formula, and then `after`."""
    operator = getattr(fused, f"_{name}")

    def kernel(*arguments):
        if DEVICE == "cuda":
            operator._init_fn(*arguments)
        else:
            for output, values, _ in getattr(formulas, name)(*arguments):
                adds = name == "weight_norm_backward" or (
                    name == "activate_backward" and any(output is x for x in arguments[6:8])
                )
                output.add_(values) if adds else output.copy_(values)
        after(*arguments)

    monkeypatch.setitem(operator._backend_fns, None, kernel)


@pytest.fixture
def checked(store, monkeypatch):
    """Makes a task whose step meets the check that a GPU's does."""
    for name in KERNELS:
        replace_kernel(monkeypatch, name)

    def make(*changes, graphs=True, fused=True):
        task = make_task(store, *SMALL, *changes)
        task.steps = 50
        arguments = task, task.allreduces, task.device, "auto"
        task.runner = runner.StepRunner(*arguments, graphs=graphs, fused=fused)
        return task

    return make


def problem(task, step=0):
    task.train_batch(step, task.batch(step))
    assert task.runner.is_fast == (task.runner.problem is None)
    return task.runner.problem


@pytest.mark.parametrize(
    "changes",
    [[], ["optimizer.type=muon", "recompute=true", "micro_batch=null"]],
    ids=["AdamW", "Muon"],
)
def test_a_right_step_passes(checked, changes):
    task = checked(*changes)
    assert problem(task) is None
    assert [type(one) for one in task.runner.prepared.values()] == [replay.Replay]


def test_the_real_kernels_pass_beside_a_gradient_that_is_only_rounding_error(store, monkeypatch):
    monkeypatch.setattr(fused, "_TILE", 1 << 16 if DEVICE == "cpu" else fused._TILE)  # for speed
    sizes = "model={encoder_rates: [2], decoder_rates: [2], decoder_dim: 4, n_codebooks: 1}"
    changes = sizes, "batch_size=1", "phases.reconstruction=null", "precision=fp32"
    task = make_task(store, *SMALL, *changes, "codebooks.revive_after=null")
    task.generator.encoder.block.insert(1, torch.nn.InstanceNorm1d(2))  # which undoes a bias
    arguments = task, task.allreduces, task.device, "auto"
    task.runner = runner.StepRunner(*arguments, graphs=False, fused=True)
    assert problem(task) is None


def test_kernels_of_torch_compile_may_run_among_the_fused_ones(checked):
    changes = "compile=true", "model={type: rvq, activation: snake_beta}", "precision=fp32"
    task = checked(*changes, "phases.reconstruction=null", graphs=False)
    assert task.options.compiled and problem(task) is None


def test_the_check_leaves_the_state_untouched(checked):
    tasks = [checked("phases.reconstruction=null", "device=cpu", fused=False) for _ in range(2)]
    tasks[1].runner.is_fast = False
    for task in tasks:
        for step in range(2):
            task.train_batch(step, task.batch(step))
    assert tasks[0].runner.is_fast and digest(tasks[0].state()) == digest(tasks[1].state())


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("activate", lambda a: a[5]),
        ("activate_backward", lambda a: a[7]),
        ("weight_norm", lambda a: a[2]),
        ("weight_norm_backward", lambda a: a[3][-1]),
        ("l1_distances", lambda a: a[3][0]),
    ],
)
def test_a_kernel_that_is_wrong_only_in_bf16_is_named(checked, monkeypatch, name, output):
    def spoil(*arguments):
        if task.options.dtype == torch.bfloat16 and output(arguments) is not None:
            output(arguments).mul_(1.02)

    task = checked()
    monkeypatch.setattr(check.Check, "wiring", lambda *_: None)
    replace_kernel(monkeypatch, name, spoil)
    assert f"the kernel {name} differs from its formula" in problem(task)


def test_any_one_gradient_that_is_zeroed_or_scaled_is_named(checked, monkeypatch):
    """Each fault is planted in the results of the same real trials, which are slow to repeat."""
    compare, named = check.Check._compare, []

    def with_each_fault(self, pairs, message, *in_bf16):
        if in_bf16:  # which compares only sizes
            return compare(self, pairs, message, *in_bf16)
        pairs = list(pairs)
        for name in (name for name in pairs[0][0] if name.startswith("gradient for")):
            for factor in (0, 1.1):
                wrong = [(found | {name: factor * found[name]}, plain) for found, plain in pairs]
                with pytest.raises(check.Mismatch, match=name):
                    compare(self, wrong, message)
            named.append(name)
        compare(self, pairs, message)

    monkeypatch.setattr(check.Check, "_compare", with_each_fault)
    task = checked(graphs=False)
    assert problem(task) is None
    assert len(named) == len([*task.generator.parameters(), *task.discriminator.parameters()])


def test_a_bias_that_the_fused_step_leaves_out_gives_the_plain_step(checked, monkeypatch, capsys):
    task, grad_of = checked("phases.reconstruction=null"), fused._grad_of
    bias = task.generator.decoder.model[0].bias
    monkeypatch.setattr(fused, "_grad_of", lambda p: p.grad.clone() if p is bias else grad_of(p))
    assert "gradient for generator/decoder.model.0.bias differs" in problem(task)
    assert capsys.readouterr().err.count("is using the plain step") == 1
    assert not task.options.fused and task.options.dtype == torch.bfloat16 and bias.grad.any()


def ignores_its_inputs(task, monkeypatch):
    task.kept = {name: x.to(DEVICE) for name, x in task.batch(0).items()}
    monkeypatch.setattr(task._batches, "split", lambda _: Batches.split(task._batches, task.kept))


def freezes_the_rate(task, monkeypatch):
    optimizer = task._optimizers["generator"]
    task.kept = torch.tensor(optimizer._settings.rate(1, 50), device=DEVICE)  # the next step's
    monkeypatch.setattr(optimizer, "_learning_rate", task.kept)


def never_updates(model):
    def plant(task, monkeypatch):
        monkeypatch.setattr(task._optimizers[model], "_adamw", lambda *_: None)

    return plant


def drops_a_micro_batch(task, monkeypatch):
    monkeypatch.setattr(task._batches, "split", lambda x: Batches.split(task._batches, x)[:1])


def forgets_the_ema(task, monkeypatch):
    monkeypatch.setattr(task._optimizers["generator"], "_ema_decay", None)


def scales_one_gradient(task, monkeypatch):
    step, alpha = Optimizer.step, task.generator.encoder.block[2].alpha
    monkeypatch.setattr(Optimizer, "step", lambda *a, **k: (alpha.grad.mul_(1.1), step(*a, **k))[1])


@pytest.mark.parametrize(
    ("plant", "changes", "named"),
    [
        (ignores_its_inputs, [], "gradient for generator/"),
        (freezes_the_rate, [], "change to generator/"),
        (never_updates("generator"), [], "change to generator/"),
        (never_updates("discriminator"), ["phases.reconstruction=0"], "change to discriminator"),
        (drops_a_micro_batch, [], "gradient for generator/"),
        (forgets_the_ema, [], "change to generator_adamw/average/"),
        (scales_one_gradient, [], "gradient for generator/encoder.block.2.alpha"),
    ],
)
def test_a_wrong_replay_is_named(checked, monkeypatch, plant, changes, named):
    task = checked("phases.reconstruction=99", *changes, fused=False)

    class Faulty(replay.Replay):
        def __init__(self, *arguments):
            with pytest.MonkeyPatch.context() as patch:
                plant(task, patch)
                super().__init__(*arguments)

    monkeypatch.setattr(runner, "Replay", Faulty)
    assert f"the replay's {named}" in problem(task)


def test_a_read_from_the_device_gives_the_plain_step(checked, store):
    reads = "loss.where={type: 'own_parts:Located', weight: 0}", "phases.reconstruction=null"
    assert "the fast step failed (RuntimeError" in problem(checked(*reads, fused=False))
    with pytest.raises(RuntimeError, match=r"reads from the device|synchronizing"):
        problem(make_task(store, f"device={DEVICE}", *reads, *LIGHT, "fast_step=true"))


def test_a_failure_between_micro_batches_gives_the_plain_step(checked):
    task = checked("phases.reconstruction=null")
    tracker = task._step.codebooks

    def observe(output, observe=tracker.observe):
        observe(output)
        if task.options.fused:
            raise torch.OutOfMemoryError

    tracker.observe = observe
    assert "failed (OutOfMemoryError)" in problem(task)
    assert task.state()["generator_adamw/updates"] == 1 and task._batches.micro_batch == 2


def test_a_batch_that_is_not_finite_proves_nothing(checked, monkeypatch):
    task = checked("phases.reconstruction=null")
    batch, spoiled = task.batch, {0, 1}

    def read(step):
        return batch(step) | {"audio": batch(step)["audio"] * (torch.nan if step in spoiled else 1)}

    task.batch = read
    assert problem(task) is None
    task = checked("phases.reconstruction=null")
    task.batch, spoiled = read, range(50)
    assert "not finite" in problem(task)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_gradient_that_is_lost_only_where_types_mix_is_named(is_wrong, checked, monkeypatch):
    def lose(out_grad, *arguments):
        if is_wrong and (out_grad.dtype, arguments[4].dtype) == (torch.float32, torch.bfloat16):
            arguments[4].zero_()

    two_stages = "model={encoder_rates: [4], decoder_rates: [2, 2]}", "phases.reconstruction=null"
    task = checked(*two_stages, graphs=False)
    replace_kernel(monkeypatch, "activate_backward", lose)
    monkeypatch.setattr(check.Check, "kernels", lambda self: None)  # as if it lay between kernels
    found = problem(task)
    assert "in bf16, the fused step's gradient" in found if is_wrong else found is None


@pytest.mark.parametrize("wrong", [None, "convolution", "convolution_backward"])
def test_a_librarys_convolution_that_is_wrong_in_bf16_ends_the_run(wrong):
    class Library(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket.__name__ == wrong and args[0].dtype == torch.bfloat16:
                args = args[0].flip(2), *args[1:]
            return operator(*args, **kwargs or {})

    layer = torch.nn.Conv1d(8, 8, 3).to(DEVICE, torch.bfloat16)
    x = torch.randn(2, 8, 40).to(DEVICE, torch.bfloat16)
    refused = pytest.raises(UserError, match="--precision fp32") if wrong else nullcontext()
    with refused, Library(), check._AgainstFormulas():
        layer(x).square().sum().backward()
    assert (layer.weight.grad is None) == bool(wrong)
