"""Muon, the schedules, and the phases that freeze parts or rest the discriminator."""

import copy
import math

import numpy as np
import pytest
import torch
from support import LIGHT, MICRO, cli, final_digest, final_state, logged, make_task, saved, sets
from torch import nn

from hvdac import UserError
from hvdac.cluster.protocol import OneProcess
from hvdac.config.loading import load_config
from hvdac.torchkit import muon
from hvdac.torchkit.allreduce import Allreduces
from hvdac.torchkit.layers import NormedConv
from hvdac.torchkit.optimizer import Optimizer
from hvdac.torchkit.optimizer_config import OptimizerConfig


def muon_optimizer(model, **settings):
    config = OptimizerConfig(type="muon", learning_rate=0.01, decay=1, **settings)
    allreduces = Allreduces(OneProcess(), torch.device("cpu"))
    matrices = muon.weight_matrices(model)
    return Optimizer("test", model.named_parameters(), config, 2.0, allreduces, matrices=matrices)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_muon_follows_torchs_on_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(12, 30), nn.Tanh(), nn.Linear(30, 12), nn.Linear(12, 12))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    optimizer = muon_optimizer(ours, weight_decay=3)
    matrices, vectors = ([p for p in theirs.parameters() if p.ndim == n] for n in (2, 1))
    references = (
        torch.optim.Muon(matrices, 0.01, 3, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, 0.01, (0.8, 0.99), weight_decay=3),
    )
    for step in range(6):
        x, y = torch.randn(2, 200, 12) * 3 ** (step % 3)
        optimizer.zero_grad()
        theirs.zero_grad()
        for model in (ours, theirs):
            (model(x) - y).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        for reference in references:
            reference.step()
        optimizer.set_step(step, 6)
        optimizer.step()
    for name, wanted in theirs.state_dict().items():  # torch orthogonalises in bf16
        assert (ours.state_dict()[name] - wanted).norm() < 0.03 * (wanted - start[name]).norm()


def test_muons_update_of_a_convolution_is_nearly_orthogonal_in_any_memory_layout():
    torch.manual_seed(0)
    layer = NormedConv(nn.Conv1d(6, 8, 5))
    assert not layer.weight_v.is_contiguous()
    optimizer, before = muon_optimizer(layer, weight_decay=0), layer.weight_v.detach().clone()
    layer.weight_v.grad.copy_(gradient := torch.randn(8, 6, 5))
    optimizer.set_step(0, 1)
    optimizer.step()
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    update = (before - layer.weight_v.detach()).flatten(1) / (0.01 * 0.2 * math.sqrt(30))
    values = (in_its_basis := left.T @ update @ right.T).diagonal()
    assert ((values > 0.65) & (values < 1.25)).all()
    torch.testing.assert_close(in_its_basis, values.diag(), rtol=0, atol=1e-3)


def test_muon_leaves_embeddings_depthwise_kernels_and_gains_to_adamw():
    layers = {"dense": nn.Conv1d(4, 4, 3), "depthwise": nn.Conv1d(4, 4, 3, groups=4)}
    layers |= {"codes": nn.Embedding(9, 4), "normed": NormedConv(nn.Conv1d(4, 4, 1))}
    model = nn.ModuleDict(layers | {"last": nn.Conv1d(4, 1, 3)})
    chosen = muon.weight_matrices(model)
    names = [name for name, parameter in model.named_parameters() if parameter in chosen]
    assert names == ["dense.weight", "normed.weight_v"]


def test_a_gradient_that_is_not_finite_leaves_muon_as_it_was():
    model = nn.Linear(4, 4)
    optimizer, states = muon_optimizer(model), []
    for scale in (1, math.nan, math.inf):
        optimizer.zero_grad()
        (scale * model(torch.randn(3, 4))).sum().backward()
        optimizer.set_step(0, 9)
        optimizer.step()
        states.append(copy.deepcopy(model.state_dict() | optimizer.tensors()))
    assert states[0]["mean/weight"].any()
    torch.testing.assert_close(states[2], states[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ("exponential", [1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16]),
        ("cosine", [1, 2 * 0.9330, 2 * 0.75, 2 * 0.5, 2 * 0.25, 2 * 0.0670]),
        ("wsd", [1, 2, 2, 2, 4 / 3, 2 / 3]),
    ],
)
def test_the_schedules(schedule, wanted):
    config = OptimizerConfig(learning_rate=2, warmup=1, schedule=schedule, decay=0.5, cooldown=0.5)
    assert [config.rate(step, 6) for step in range(6)] == pytest.approx(wanted, rel=1e-3)


def test_each_model_has_its_own_optimizer(store):
    changes = "optimizer.type=muon", "optimizer.discriminator={type: adamw, learning_rate: 0.03}"
    task = make_task(store, *LIGHT, *changes, "optimizer.weight_decay=0")
    before = copy.deepcopy(task.state())
    task.train_batch(0, task.batch(0))
    after = task.state()

    def largest_change(model):
        names = (name for name in after if name.startswith(f"{model}/") and "bias" in name)
        return max(np.abs(after[name] - before[name]).max() for name in names)

    assert largest_change("generator") == pytest.approx(1e-4, rel=0.01)
    assert largest_change("discriminator") == pytest.approx(0.03, rel=0.01)
    assert "generator_adamw/square/encoder.block.0.weight_v" not in after
    assert any(name.startswith("discriminator_adamw/square/") and "_v" in name for name in after)
    with pytest.raises(UserError, match=r"discriminator\.learnin_rate.*Did you mean"):
        load_config(MICRO, ["optimizer.discriminator.learnin_rate=1"])


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_the_adversarial_phase_trains_the_decoder_alone_and_rests_the_discriminator(store, kind):
    phases = "{reconstruction: 2, discriminator_every: 2, adversarial_freeze: [encoder, quantizer]}"
    changes = f"phases={phases}", f"optimizer.type={kind}", "codebooks.revive_after=1"
    task, states = make_task(store, *LIGHT, *changes, "average=0.9"), []
    for step in range(6):
        metrics = task.train_batch(step, task.batch(step))
        assert ("loss/adversarial" in metrics) == (step >= 2)
        states.append(copy.deepcopy(task.state()))

    def changes_at(prefix):
        names = [name for name in states[0] if name.startswith(prefix)]
        assert names
        same = (
            all(np.array_equal(states[i][n], states[i - 1][n]) for n in names) for i in range(1, 6)
        )
        return [step for step, is_same in enumerate(same, 1) if not is_same]

    assert changes_at("generator/decoder") == [1, 2, 3, 4, 5]
    assert changes_at("discriminator/") == [3, 5]
    for part in ("encoder", "quantizer"):  # the EMA is the model that gives the codes
        assert changes_at(f"generator_adamw/average/{part}") == [1]
        assert changes_at(f"generator/{part}") == [1, 2]  # at step 2, it takes the EMA's values
    key = "encoder.block.0.weight_v"
    assert np.array_equal(*(states[-1][f"generator{at}/{key}"] for at in ("", "_adamw/average")))


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("{adversarial_freeze: [encoder]}", "would keep their random weights"),
        ("{reconstruction: null, adversarial_freeze: [encoder]}", "needs a number of steps"),
        ("{reconstruction: 2, adversarial_freeze: [encodr]}", "parts of DAC are: encoder"),
        (
            "{reconstruction: 2, adversarial_freeze: [encoder, quantizer, decoder]}",
            "nothing to learn",
        ),
    ],
)
def test_a_freeze_that_makes_no_sense_is_refused_before_training(store, capsys, phases, message):
    command = "train", MICRO, "--train", store, "--out", "run", *sets(phases=phases)
    assert message in cli(capsys, *command, status=2).err
    assert not saved("run")


def test_a_decoder_can_learn_from_the_discriminator_alone(store):
    task = make_task(store, *LIGHT, "freeze=[encoder, quantizer]", "loss.mel=0")
    assert task.train_batch(0, task.batch(0))["gradient_norm/generator"].total > 0


def test_what_a_change_of_steps_does(store, capsys):
    def train(out, steps, *more):
        changes = [f"--set={one}" for one in ("phases.reconstruction=99", "optimizer.cooldown=0.5")]
        command = "train", MICRO, "--train", store, "--out", out, "--steps", steps, *changes
        return cli(capsys, *command, *sets(optimizer__schedule="wsd", batch_size=1), *more).err

    train("long", 6)
    assert [line["learning_rate"] for line in logged("long")][2:] == pytest.approx(
        [1e-4, 1e-4, 2e-4 / 3, 1e-4 / 3]
    )
    train("short", 4)
    assert [(one.step, one.milestone) for one in saved("short")][1] == (2, "cooldown")
    assert "Warning" not in train("extended", 6, "--branch", "short", "--checkpoint", "cooldown")
    assert "the checkpoint `cooldown` would have no" in train("late", 5, "--branch", "short")
    assert final_digest("extended") == final_digest("long")

    assert "Warning" not in train("short", 4)
    said = train("short", 6)
    assert "is now 6, so at step 4 the generator's learning rate is 6.67e-05 and not 0." in said
    assert final_state("short")["generator_adamw/updates"] == 6
