"""The step is static: a record of its operations and addresses can stand in for it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from published import small_teacher
from support import LIGHT, MICRO, ROOT, cli, final_digest, losses, make_task, mpirun, run, sets

import hvdac
from hvdac.cluster.protocol import OneProcess
from hvdac.engine.checkpoints import digest
from hvdac.engine.metrics import gather
from hvdac.tasks.codec.step import AdversarialStep
from hvdac.torchkit import allreduce, optimizer
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.step import replay

pytestmark = pytest.mark.slow

# Every scalar that changes from step to step: warm-up, decay, the EMA's warm-up and code revival.
MOVING = "optimizer={warmup: 5, decay: 0.9}", "average=0.99", "codebooks.revive_after=2"
SMALL = "batch_size=3", "micro_batch=2", *LIGHT
FAST_RECIPE = (
    "optimizer.type=muon",
    "phases={discriminator_every: 2, adversarial_freeze: [encoder]}",
)


def steps(task, numbers, poisoned=None):
    """Returns each step's metrics and a digest of the state after it."""
    found = []
    for step in numbers:
        batch = task.batch(step)
        if step == poisoned:
            batch["audio"][0, 0, 9] = torch.nan
        metrics = gather(task.context.cluster, task.train_batch(step, batch))[0]
        del metrics["time/communication"]
        found.append((json.dumps(metrics), digest(task.state())))
    return found


@pytest.mark.parametrize(
    ("changes", "forms"),
    [(["precision=bf16"], 2), (FAST_RECIPE, 3)],
    ids=["the paper's recipe in bf16", "Muon, frozen parts and a resting discriminator"],
)
def test_replayed_steps_equal_eager_ones_through_a_skip_a_new_phase_and_a_resume(
    store, changes, forms, monkeypatch
):
    changes = *MOVING, *SMALL, "phases.reconstruction=3", *changes
    wanted = steps(make_task(store, *changes), range(16), poisoned=6)
    assert ['"skipped": 1.0' in metrics for metrics, _ in wanted] == [i == 6 for i in range(16)]

    calls, call = [], AdversarialStep.__call__
    monkeypatch.setattr(AdversarialStep, "__call__", lambda *args: calls.append(1) or call(*args))
    task = make_task(store, *changes, "fast_step=true")
    found = steps(task, range(14), poisoned=6)
    assert (
        len(calls) == 2 * forms
    )  # one warm-up and one capture for each form, and then only replays
    resumed = make_task(store, *changes, "fast_step=true")
    resumed.restore(task.state())
    assert found + steps(resumed, range(14, 16)) == wanted


def test_a_python_scalar_in_the_step_is_noticed(store, monkeypatch):
    def as_a_float(self, step, steps):
        self._learning_rate = self._settings.rate(step, steps)

    monkeypatch.setattr(optimizer.Optimizer, "set_step", as_a_float)
    changes = "optimizer.warmup=5", "phases.reconstruction=9"
    eager, replayed = (
        steps(make_task(store, *changes, f"fast_step={fast}"), range(2)) for fast in (False, True)
    )
    assert replayed[0] == eager[0] and replayed[1] != eager[1]


@pytest.mark.parametrize(
    "changes",
    [
        ["discriminator.periods=[2]", "recompute=true", "loss={stft: 1, waveform: 1}"],
        ["model.type=own_parts:Stateful", *SMALL],
        ["model.type=own_parts:Noisy", "loss.a={type: 'own_parts:Distilled', weight: 1}", *SMALL],
    ],
    ids=["DAC's discriminators", "buffers and dropout", "draws and a trained loss"],
)
def test_other_parts_can_be_replayed(store, changes):
    eager, replayed = (
        steps(make_task(store, *changes, "batch_size=2", f"fast_step={fast}"), range(2))
        for fast in (False, True)
    )
    assert replayed == eager


def test_the_example_codec_can_be_replayed(store):
    changes = "model.width=4", "batch_size=2", "compile=false", "device=cpu"
    eager, replayed = (
        steps(
            make_task(
                store, *changes, f"fast_step={fast}", config=ROOT / "examples/fsq_codec.yaml"
            ),
            range(3),
        )
        for fast in (False, True)
    )
    assert replayed == eager


def test_three_ranks_replay_with_allreduces_between_their_graphs(store):
    changes = [
        *MOVING,
        *SMALL,
        *FAST_RECIPE,
        "phases.reconstruction=1",
        "optimizer.schedule=wsd",
        "optimizer.cooldown=0.5",
    ]
    Path("both.py").write_text(f"""
import shutil, hvdac
from hvdac.cluster.protocol import on_rank_zero
from hvdac.torchkit import allreduce

def train(out, **settings):
    hvdac.train({str(MICRO)!r}, train={str(store)!r}, out=out, overrides={changes}, **settings)

with hvdac.joined() as cluster:
    train("eager", steps=1)
    on_rank_zero(cluster, lambda: shutil.copytree("eager", "replayed"))
    on_rank_zero(cluster, lambda: shutil.copytree("eager", "overlapped"))
    train("eager")
    allreduce._WORTH_OVERLAPPING = 100
    train("replayed", fast_step=True)
    allreduce._WORTH_OVERLAPPING = -100
    train("overlapped", fast_step=True)
""")
    assert run(*mpirun(3), "python", "both.py").count("Finished at step 4") == 3
    for name in ("replayed", "overlapped"):
        assert losses(name) == losses("eager") and final_digest(name) == final_digest("eager")


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_waits_twice_and_is_cut_at_buckets_only_if_it_overlaps(
    store, overlaps, fused, monkeypatch
):
    """This looks only at the order of one rank's calls. The test above has real ranks."""
    from hvdac.config.loading import load_config
    from hvdac.torchkit import weights
    from hvdac.workflows.benchmarking import count
    from hvdac.workflows.benchmarking.counting import WorkCounter

    monkeypatch.setattr(optimizer, "BUCKET", 2000)
    monkeypatch.setattr(weights, "_GROUP", 2000)
    task = count.task_on_meta(load_config(MICRO, LIGHT), hvdac.Store(store))
    task.use_fused_kernels(fused)
    task.allreduces.overlaps = overlaps
    with WorkCounter():
        task.train_batch(0, task.batch(0))
    [eager] = task.runner.prepared.values()
    actions = replay.Replay(eager, task.allreduces, count.Uncaptured()).actions
    names = [getattr(action, "func", action).__name__ for action in actions]
    assert names.count("_wait") == 2 and names.count("_start") > 5
    graphs = names.count("<lambda>")
    assert graphs > 6 if overlaps else graphs == 3


@pytest.mark.parametrize(("bandwidth", "overlaps"), [(2e11, False), (1.5e10, True)])
def test_the_allreduce_overlaps_by_its_bandwidth_and_not_its_latency(
    bandwidth, overlaps, monkeypatch
):
    clock = [0.0]

    class Link(OneProcess):
        size = 2

        def allreduce(self, name, array):
            array *= 2
            clock[0] += 0.005 + array.nbytes / bandwidth
            return lambda: None

    monkeypatch.setattr(allreduce, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    allreduces = allreduce.Allreduces(Link(), torch.device("cpu"))
    allreduces.choose_overlap()
    assert allreduces.overlaps == overlaps


def test_all_ranks_give_up_the_fast_step_if_one_does(store):
    Path("check.py").write_text(f"""
import hvdac
from hvdac.tasks.codec.task import CodecTask
from hvdac.torchkit.step.runner import StepRunner

class Task(CodecTask):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        own = self, self.allreduces, self.device
        self.runner = StepRunner(*own, "auto", graphs=True, fused=True)

    def use_fused_kernels(self, fused):
        if fused and self.context.cluster.rank == 1:
            raise RuntimeError("no Triton here")

settings = dict(steps=2, overrides={LIGHT}, task="__main__:Task")
hvdac.train({str(MICRO)!r}, train={str(store)!r}, out="run", **settings)
""")
    said = run(*mpirun(2), "python", "check.py")
    assert said.count("On rank 1, the fast step failed (RuntimeError: no Triton here)") == 2
    assert "Finished at step 2" in said


def test_the_counts_of_a_gpus_step(capsys):
    flags = sets(discriminator__periods=[2], precision="bf16", compile=True)
    found = json.loads(cli(capsys, "benchmark", MICRO, "--count", "--json", *flags).out)
    stock, plain, fast = (found["steps"][name] for name in ("stock", "plain", "fast"))
    assert found["batch_size"] == 9 and fast["host_dispatches"] < 40
    for key in ("launches", "bytes"):
        assert fast[key] < 0.8 * plain[key] and plain[key] < stock[key]
    assert fast["flop"] == plain["flop"] < stock["flop"] < 1.3 * plain["flop"]


def test_steps_from_codes_and_with_teachers_are_counted(capsys, store):
    def flop(*flags):
        command = "benchmark", MICRO, "--count", "--json", "--baseline=none", "--batch-size=2"
        found = cli(capsys, *command, "--set=phases.reconstruction=null", *flags).out
        return json.loads(found)["steps"]["fast"]["flop"]

    small_teacher("whisper", 30)
    hvdac.train(MICRO, train=store, out="run", steps=1, phases={"reconstruction": None})
    teacher = "--set=loss.teacher={weight: 1, model: whisper, track: teacher}"
    from_codes = flop("--init=run", "--set=from_codes.track=auto")
    assert 0 < from_codes < flop() < flop(teacher, "--set=loss.distillation=1")


def test_the_counter_on_work_that_can_be_counted_by_hand():
    from hvdac.workflows.benchmarking.counting import WorkCounter

    a, b = torch.empty(4, 8, device="meta"), torch.empty(8, 2, device="meta")
    with WorkCounter() as counter:
        (a @ b).t().add_(1).view_as(torch.empty(2, 4, device="meta"))
    assert counter.launches == {"mm": 1, "add_": 1} and counter.flop == 2 * 4 * 8 * 2
    assert counter.bytes == 4 * ((32 + 16 + 8) + (8 + 8))


def test_one_process_needs_no_cut():
    allreduces, x = Allreduces(OneProcess(), torch.device("cpu")), torch.ones(2)

    def step():
        allreduces.start("x", x, during_backward=True)
        allreduces.wait()
        return 2 * x

    captured = replay.Replay(step, allreduces, replay.RecordedCapture())
    x += 1
    assert len(captured.actions) == 1 and captured().tolist() == [4, 4]
