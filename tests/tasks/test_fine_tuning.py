"""--init, --freeze, and the options for learning faster."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from dac import DAC
from support import (
    MICRO,
    cli,
    final_digest,
    final_state,
    logged,
    make_task,
    mpirun,
    run,
    saved,
    sets,
    stock_model,
    voice,
)

from hvdac.engine.metrics import gather
from hvdac.formats.load import load_weights as load
from hvdac.tasks.codec.codebooks import replacements

pytestmark = pytest.mark.slow


@pytest.fixture
def train(store, capsys):
    def train(out, *more, status=0):
        stores = "--train", store, "--valid", store
        return cli(capsys, "train", MICRO, *stores, "--out", out, *more, status=status).err

    return train


def changed(before, after):
    """The parts of the models in which two states differ."""
    names = (k for k in before if k.startswith(("generator/", "discriminator/")))
    different = (k for k in names if not np.array_equal(before[k], after[k]))
    return {k.split(".")[0].split("/")[k.startswith("generator")] for k in different}


def test_a_fresh_discriminator_learns_alone_and_the_start_is_the_best_until_beaten(train, capsys):
    stock_model(n_codebooks=2).save("start.pth", package=False)
    flags = "--init", "start.pth", *sets(phases__discriminator=2, keep=9), "--valid-every", 1
    said = train("run", *flags, "--steps", 2)
    assert "n_codebooks 2" in said and "the codec will not change" in said
    assert load("run").digest() == load("start.pth").digest()
    assert changed(final_state("run", "0"), final_state("run")) == {"discriminator"}
    assert json.loads(cli(capsys, "status", "run", "--json").out)["best"]["step"] == 0

    train("unbroken", *flags)
    shutil.move("start.pth", "other.pth")  # a run that has begun needs it no more
    train("run", *flags)
    assert final_digest("run") == final_digest("unbroken")
    assert len(changed(final_state("run", "0"), final_state("run"))) == 4
    assert saved("run")[-1].best

    stock_model(1, n_codebooks=2).save("other.pth", package=False)
    assert "--init: " in train("run", "--init", "other.pth", *flags[2:], status=2)


@pytest.mark.parametrize("part", ["encoder", "quantizer", "decoder"])
def test_a_frozen_part_keeps_its_bits(train, weights, part):
    options = sets(phases__discriminator=0, average=0.9, codebooks__revive_after=1)
    train("run", "--init", weights, "--freeze", part, "--steps", 2, *options)
    parts = {"encoder", "quantizer", "decoder", "discriminator"}
    assert changed(final_state("run", "0"), final_state("run")) == parts - {part}
    tuned, start = load("run").generator, load(weights).generator  # the first is the EMA
    assert all(torch.equal(tuned[key], start[key]) for key in start if key.startswith(part))


def test_tuning_the_decoder_alone_leaves_the_codes(train, weights, capsys):
    frozen = "--freeze", "encoder", "--freeze", "quantizer"
    train("run", "--init", weights, *frozen, *sets(phases__discriminator=1))
    train("run", "--init", weights, *frozen[2:], *frozen[:2], *sets(phases__discriminator=1))
    cli(capsys, "export", "run", "--out", "tuned.pth")
    audio = torch.from_numpy(voice(0.5))[None, None]
    before, after = (DAC.load(path).eval()(audio) for path in (weights, "tuned.pth"))
    assert torch.equal(before["codes"], after["codes"]) and torch.equal(before["z"], after["z"])
    assert not torch.equal(before["audio"], after["audio"])
    assert "Give --init too" in train("random", *frozen, status=2)


def test_a_run_hands_on_its_discriminator_once_that_is_trained(train, capsys):
    train("first", "--steps", 2, *sets(phases__reconstruction=1, milestones={"alone": 1}))
    assert changed(final_state("first", "0"), final_state("first", "1")) == {
        "encoder",
        "quantizer",
        "decoder",
    }
    assert ["loss/adversarial" in line for line in logged("first")] == [False, True]
    second = "--steps", 1, *sets(phases__discriminator=3)
    assert "starts to learn after step 2." in train("second", "--init", "first", *second)
    assert not changed(final_state("first"), final_state("second", "0"))
    assert "starts to learn after step 1." in train("third", "--init", "second", *second)
    early = next(one.path for one in saved("first") if one.step == 1)
    assert "starts to learn after step 3." in train("fourth", "--init", early, *second)

    # The same generator in another form, which has no discriminator, is still the same run.
    assert "Using step 2 of first" in cli(capsys, "export", "first", "--out", "first.pth").err
    assert "starts to learn after step 2." in train("second", "--init", "first.pth", *second)


def test_patience_waits_for_the_generator(train, weights):
    flags = "--init", weights, "--valid-every", 1, "--patience", 1, *sets(phases__discriminator=2)
    train("run", *flags, "--steps", 3)
    assert logged("run")[-1]["step"] == 3
    flags = "--init", weights, "--epochs", 1, "--batch-size", 32
    assert "the codec will not change" in train("short", *flags)


def test_settings_that_do_not_suit_the_weights(train, weights, capsys):
    Path("fast.yaml").write_text(f"base: {MICRO}\nmodel: {{sample_rate: 44100}}\n")
    flags = "--train", "none", "--out", "run", "--init", weights, *sets(data__seconds=0.1)
    assert "must exceed 0.128" in cli(capsys, "train", "fast.yaml", *flags, status=2).err
    flags = sets(codebooks__revive_after=1, model__codebook_size=1024, steps=1)
    assert "revive_after to 10 or more" in train("run", *flags)


def test_an_architecture_that_was_asked_for_is_never_replaced(train, weights):
    flags = "--init", weights, "--steps", 1, *sets(model__n_codebooks=1, phases__discriminator=0)
    assert "model.n_codebooks is 1, but" in train("run", *flags, status=2)
    assert not Path("run").exists()
    said = train("run", *flags, "--partial-init", *sets(keep=9))
    assert "left out: quantizer.quantizers.1.codebook" in said and "random values" not in said
    start, whole = load("run", "0").generator, load(weights).generator
    assert len(start) < len(whole) and all(torch.equal(start[key], whole[key]) for key in start)
    assert "Resuming" in train("run", *flags, "--partial-init", "--steps", 2)

    flags = "--init", weights, "--partial-init", "--steps", 1, *sets(model__n_codebooks=4)
    assert "random values: quantizer.quantizers.3.codebook" in train("more", *flags)
    assert "would keep random" in train("frozen", *flags, "--freeze", "quantizer", status=2)


def test_a_subclass_of_the_task_is_treated_like_the_built_in_one(train, weights, store, capsys):
    Path("own_task.py").write_text(
        "from hvdac.tasks.codec.task import CodecTask\nclass Own(CodecTask): ...\n"
    )
    flags = "--freeze", "encoder", "--steps", 1, *sets(task="own_task:Own")
    assert "Give --init too" in train("run", *flags, status=2)
    train("run", *flags, "--init", weights, "--test", store)
    assert load("run/weights.pth").digest() == load(weights).digest()
    cli(capsys, "report", "run")
    assert "Codebook usage" in Path("run/report.html").read_text()


def test_ranks_take_the_weights_and_the_architecture_that_only_rank_zero_reads(train, store):
    stock_model(n_codebooks=2).save("start.pth", package=False)
    flags = "--init", "start.pth", "--test", store, "--steps", 2, *sets(phases__discriminator=1)
    train("one", *flags)
    Path("elsewhere").mkdir()
    command = "hvdac", "train", MICRO, "--train", store, "--valid", store, "--out", "two", *flags
    run(*mpirun(1), *command, ":", "-np", 1, "--wdir", Path("elsewhere").resolve(), *command)
    one, two = (json.loads(Path(out, "test.json").read_text()) for out in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3) and "usage/2" not in two
    assert load("two/weights.pth").digest() == load("two", "best").digest()


def test_the_average_is_what_is_validated_and_exported(train, store):
    train("plain")
    train("run", *sets(average=0.2, keep=9), "--save-every", 1)
    assert [x["loss"] for x in logged("run")] == [x["loss"] for x in logged("plain")]
    key = "decoder.model.0.weight_v"
    wanted = final_state("run", "0")[f"generator/{key}"]
    for step in range(1, 5):
        kept = min(0.2, step / (step + 9))
        wanted = kept * wanted + (1 - kept) * final_state("run", str(step))[f"generator/{key}"]
    np.testing.assert_allclose(load("run").generator[key], wanted, atol=2e-7)
    task = make_task(store)
    task.generator.load_state_dict(load("run").generator)
    score = gather(task.context.cluster, task.evaluate())[0]["mel_distance"]
    assert score == pytest.approx(logged("run")[-1]["valid/mel_distance"], rel=1e-6)
    assert score != pytest.approx(logged("plain")[-1]["valid/mel_distance"], rel=1e-5)


def test_the_learning_rate_warms_up(train):
    train("run", *sets(optimizer__warmup=2, optimizer__decay=1, optimizer__learning_rate=3e-4))
    rates = [line["learning_rate"] for line in logged("run")]
    assert rates == pytest.approx([1e-4, 2e-4, 3e-4, 3e-4])


def test_revival_has_more_codes_used(store):
    def efficiency(*changes):
        task = make_task(store, "phases.reconstruction=9", "model.codebook_size=128", *changes)
        for step in range(2):
            task.train_batch(step, task.batch(step))
        return float(task.evaluate()["bitrate_efficiency"].total)

    assert efficiency("codebooks.revive_after=1") > efficiency() + 0.15


def test_each_dead_code_gets_a_frame_of_its_own():
    dead = torch.tensor([[True, False, True, True], [False, False, False, True]])
    queries = torch.tensor([[[10.0], [11.0]], [[20.0], [21.0]]])
    revived, values = replacements(dead, queries, torch.tensor([[1, 0], [1, 0]]))
    assert revived.tolist() == [[True, False, True, False], [False, False, False, True]]
    assert values[revived].flatten().tolist() == [11, 10, 21]
