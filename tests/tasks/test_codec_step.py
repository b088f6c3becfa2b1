"""The codec's whole update, in one process."""

import json
import re
import time

import numpy as np
import pytest
import soundfile
import torch
from dac import DAC
from support import MICRO, cli, logged, make_store, make_task, run, saved, sets, voice, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from hvdac import UserError
from hvdac.cluster.protocol import OneProcess
from hvdac.engine.checkpoints import digest
from hvdac.formats.load import load_weights
from hvdac.sampling.mix import rng_for
from hvdac.tasks.codec.task import CodecTask
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.optimizer import Optimizer
from hvdac.torchkit.optimizer_config import OptimizerConfig
from hvdac.workflows.benchmarking.stock import StockStep


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("strides", [[2, 4, 8, 8], [2, 4, 5, 8]], ids=["stride 8", "stride 5"])
def test_a_step_equals_the_stock_step(store, strides, monkeypatch):
    task = make_task(
        store,
        f"model={{encoder_dim: 8, decoder_dim: 128, encoder_rates: {strides}, "
        f"decoder_rates: {strides[::-1]}}}",
        "discriminator.periods=[3]",
        "clip={generator: 50, discriminator: 1}",  # low enough to act
        "quantizer_dropout=1",
        "batch_size=3",
        "data.seconds=0.16",  # whole frames: the stock stride-5 model returns too few samples
    )
    batch, kept = task.batch(0), torch.tensor([1, 3, 2])
    audio = task.finished_audio(batch)
    stock = StockStep(task.config, torch.device("cpu"))
    pairs = {"generator": stock.generator, "discriminator": stock.gan.discriminator}
    for name, model in pairs.items():
        model.load_state_dict(getattr(task, name).state_dict())
    before = {name: flat(model.parameters()) for name, model in pairs.items()}
    extra = task.generator.padded_length(audio.shape[2]) - audio.shape[2]
    monkeypatch.setattr(
        stock.generator, "preprocess", lambda x, _: torch.nn.functional.pad(x, (0, extra))
    )
    monkeypatch.setattr(torch, "randint", lambda *_: kept)  # the package's quantizer dropout
    wanted = {}
    for name, optimizer in stock.optimizers.items():
        optimizer.register_step_pre_hook(
            lambda *_, name=name: wanted.update(
                {name: [p.grad.clone() for p in pairs[name].parameters()]}
            )
        )

    wanted_losses = stock(audio)
    metrics = task.train_batch(0, batch | {"draws/codebooks": kept})

    assert len(wanted_losses) == 7
    for name, value in wanted_losses.items():
        assert float(metrics[name].total) == pytest.approx(float(value), rel=1e-4), name
    for name, model in pairs.items():
        assert float(metrics[f"gradient_norm/{name}"].total) > getattr(task.config.clip, name)
        ours = list(getattr(task, name).parameters())
        whole = flat(wanted[name]).norm()
        assert (flat(p.grad for p in ours) - flat(wanted[name])).norm() < 1e-3 * whole
        for parameter, gradient in zip(ours, wanted[name], strict=True):
            assert (parameter.grad - gradient).norm() < 1e-2 * gradient.norm() + 1e-7 * whole
        moved = flat(model.parameters()) - before[name]
        assert (flat(ours) - before[name] - moved).norm() < 0.05 * moved.norm()


def test_the_optimizer_follows_torchs_over_many_steps():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Conv1d(3, 5, 4), torch.nn.Conv1d(3, 5, 4)
    theirs.load_state_dict(ours.state_dict())
    optimizer = Optimizer(
        "test",
        ours.named_parameters(),
        OptimizerConfig(learning_rate=0.01, decay=0.9),
        2.0,
        Allreduces(OneProcess(), torch.device("cpu")),
    )
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, (0.8, 0.99))
    schedule = torch.optim.lr_scheduler.ExponentialLR(reference, 0.9)
    for step in range(10):
        x = torch.randn(2, 3, 9) * 10 ** (step % 3 - 1.0)
        for model, own in ((ours, optimizer), (theirs, reference)):
            own.zero_grad()
            model(x).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        reference.step()
        schedule.step()
        optimizer.set_step(step, 10)
        torch.testing.assert_close(optimizer.step(), norm)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_never_reads_from_the_device(store, precision):
    class Reads(TorchDispatchMode):
        names = ("_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "masked_select")
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function.overloadpacket.__name__ in self.names
            return function(*args, **kwargs or {})

    options = "discriminator.periods=[2]", "average=0.9", "codebooks.revive_after=1"
    task = make_task(store, f"precision={precision}", "micro_batch=3", *options)
    batch = task.batch(0)
    with Reads() as reads, pytest.MonkeyPatch.context() as patch:
        for method in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, method, None)
        metrics = task.train_batch(0, batch)
        assert reads.count == 0
        assert np.isfinite(float(metrics["loss"].total))
        assert reads.count == 1


def test_bf16_stays_near_fp32_and_keeps_its_state_in_fp32(store):
    exact, quick = (make_task(store, f"precision={kind}") for kind in ("fp32", "bf16"))
    a, b = (float(task.train_batch(0, task.batch(0))["loss"].total) for task in (exact, quick))
    assert a != b and b == pytest.approx(a, rel=0.02)
    arrays = [value for value in quick.state().values() if isinstance(value, np.ndarray)]
    assert {array.dtype for array in arrays} == {np.dtype("float32")}


def test_a_poisoned_batch_changes_no_weight(store):
    def learnt():
        return digest(task.state())

    task = make_task(store)
    task.train_batch(0, task.batch(0))
    before, batch = learnt(), task.batch(1)
    batch["audio"][2, 0, 100] = torch.nan
    assert task.train_batch(1, batch)["skipped"].total
    assert learnt() == before
    assert not task.train_batch(2, task.batch(2))["skipped"].total
    assert learnt() != before
    assert [name.split(" (")[0][-4:] for name in task.describe(1)] == [".wav", "flac"] * 2


def test_quantizer_dropout_is_by_example(store):
    task = make_task(store, "batch_size=1")
    kept = np.bincount([task._batches.codebooks_kept(position) for position in range(3000)])
    np.testing.assert_allclose(kept / 3000, [0, 1 / 6, 1 / 6, 2 / 3], atol=0.03)


def test_a_store_of_another_rate_is_refused(corpus):
    with pytest.raises(UserError, match=r"holds 8000 Hz.*--sample-rate 16000"):
        make_task(make_store("slow", corpus / "low", sample_rate=8000))


@pytest.mark.slow
def test_without_a_compiler_it_trains_and_says_that_it_is_slower(store, tmp_path):
    env = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = ["hvdac", "train", MICRO, "--train", store, "--out", "run", *sets(compile=True)]
    assert "training is slower" in run(*command, env=env)
    assert logged("run")[-1]["step"] == 4


@pytest.mark.slow
def test_from_training_to_descripts_own_commands(store, capsys, tmp_path):
    stores = ["--train", store, "--valid", store, "--test", store]
    said = cli(capsys, "train", MICRO, *stores, "--out", "run", "--steps", 5, "--profile").err
    assert re.search(
        r"step 5/5 .* ETA .* \| mel [\d.]+ \| valid [\d.]+ \| .* s/step \| .* GiB", said
    )
    assert "aten::convolution" in (tmp_path / "run/trace.json").read_text()
    last = logged("run")[-1]
    weighed = 15 * last["loss/mel"] + 2 * last["loss/features"] + last["loss/adversarial"]
    assert last["loss"] == pytest.approx(
        weighed + last["loss/commitment"] / 4 + last["loss/codebook"]
    )
    events = EventAccumulator("run/tensorboard").Reload()
    wanted = {"loss", "gradient_norm/generator", "usage/2", "entropy/2", "valid/entropy/0"}
    assert wanted <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Audio("reconstruction/0")] == [0, 5]
    assert f"{min(one.best or 99 for one in saved('run')):.4f}" in said.split("test store")[1]
    assert (tmp_path / "run/weights.pth").exists()

    cli(capsys, "export", "run", "--out", "out/weights.pth")
    model = DAC.load("out/weights.pth", strict=True).eval()
    audio = torch.from_numpy(voice(0.5))[None, None]
    ours, theirs = load_weights("run").build()(audio, {}), model(audio)
    assert torch.equal(ours.codes, theirs["codes"])
    torch.testing.assert_close(ours.audio[:, :, :7990], theirs["audio"][:, :, :7990])
    write("in/a.wav", voice(1)[:15990])  # the package fails on whole frames of a stride-5 model
    for verb, source, target in (("encode", "in", "codes"), ("decode", "codes", "back")):
        flags = ["--output", target, "--weights_path", "out/weights.pth", "--device", "cpu"]
        run("python", "-m", "dac", verb, source, *flags)
    assert soundfile.info("back/a.wav").frames == 15990


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.slow
def test_the_benchmark_times_each_side_with_its_own_code(capsys, monkeypatch):
    train_batch, now, skipped = CodecTask.train_batch, time.perf_counter, []

    def slowed(*arguments):
        skipped.append(100)
        return train_batch(*arguments)

    monkeypatch.setattr(CodecTask, "train_batch", slowed)
    monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(skipped))
    found = json.loads(cli(capsys, "benchmark", MICRO, "--steps", 1, "--json").out)
    stock = found["baselines"]["stock"]
    assert found["hvdac"]["step_seconds"] > 100 > stock["step_seconds"] and found["batch_size"] == 4
    assert (stock["speedup"] < 1) == (stock["step_seconds"] < found["hvdac"]["step_seconds"])
    said = cli(capsys, "benchmark", MICRO, "--set", "loss.waveform=1", status=2).err
    assert "--baseline none" in said


def test_a_seed_gives_the_weights_of_the_packages_classes(store):
    task = make_task(store, "discriminator.periods=[2]")
    torch.manual_seed(int(rng_for(0, "weights").integers(2**63)))
    stock = StockStep(task.config, torch.device("cpu"))
    torch.testing.assert_close(task.generator.state_dict(), stock.generator.state_dict())
    torch.testing.assert_close(
        task.discriminator.state_dict(), stock.gan.discriminator.state_dict()
    )


@pytest.mark.parametrize("fused", [False, True])
@torch.no_grad()
def test_in_bf16_the_last_stage_adds_no_rounding_noise(fused, store):
    def error(stages):
        task = make_task(
            store, "phases.reconstruction=null", "precision=bf16", f"fp32_stages={stages}"
        )
        model, latents = task.generator.decoder.model, torch.ones(1, 8, 3).cumsum(2).sin()
        # Only the last stage's input then matters, and that is the same in any precision.
        model[1].register_forward_hook(
            lambda *_: torch.linspace(-1, 1, 120).view(1, 8, 15).bfloat16()
        )
        task.use_fused_kernels(fused)
        found = model(latents)
        with task.sparing():
            wanted = model(latents)
        return (found - wanted).norm() / wanted.norm()

    assert error(1) < 1e-5 and error(0) > 1e-3
