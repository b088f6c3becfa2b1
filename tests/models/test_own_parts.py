"""Codecs, discriminators and losses that a config names."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import own_parts
import pytest
import torch
from support import (
    MICRO,
    ROOT,
    cli,
    final_digest,
    final_state,
    logged,
    losses,
    make_store,
    make_task,
    mpirun,
    run,
    run_commands,
    sets,
    voice,
)

import hvdac
from hvdac.config.loading import load_config
from hvdac.formats.load import load_weights
from hvdac.scores.signals import stft_distance
from hvdac.torchkit import device

pytestmark = pytest.mark.slow

FSQ = ROOT / "examples/fsq_codec.yaml"
SMALL_FSQ = sets(model__width=8, phases__reconstruction=1, phases__discriminator=1, compile=False)
SMALL_FSQ += [*sets(device="cpu", precision="fp32", data__valid_seconds=0.5), "--log-every", 1]


def test_the_example_codec_gets_everything_that_dac_gets(store, capsys):
    assert len((ROOT / "examples/fsq_codec.py").read_text().splitlines()) < 100
    train = ["train", FSQ, "--train", store, "--valid", store, *SMALL_FSQ, "--batch-size", 5]
    run(*mpirun(2), "hvdac", *train, "--out", "run", "--steps", 2)
    assert "from step 2 on 3" in run(*mpirun(3), "hvdac", *train, "--out", "run", "--steps", 4)
    cli(capsys, *train, "--out", "alone", "--steps", 4)
    np.testing.assert_allclose(losses("run"), losses("alone"), rtol=5e-3)
    assert {"loss/envelope", "loss/features"} < logged("run")[-1].keys()

    cli(capsys, *train, "--out", "tuned", "--steps", 2, "--init", "run", "--freeze", "encoder")
    before, after = final_state("run"), final_state("tuned")
    for part, is_same in (("encoder", True), ("decoder", False)):
        key = f"generator/{part}.0.weight"
        assert np.array_equal(before[key], after[key]) == is_same

    cli(capsys, "features", "tokenize", "run", store, "--out", "codes", "--trust", FSQ)
    cli(capsys, "decode", "tuned", "codes", "--out", "decoded", "--trust", FSQ)
    cli(capsys, "reconstruct", "tuned", "decoded", "--out", "again", "--trust", FSQ)
    assert len(list(Path("again").iterdir())) == 7
    scores = hvdac.evaluate("tuned", store, metrics=["mel_distance"], trust=FSQ)
    assert scores["bitrate"] == pytest.approx(125 * 5 * np.log2(7)) and scores["mel_distance"] > 0
    assert np.array_equal(
        hvdac.load("run").encode(hvdac.Store(store).audio(3), 16000).codes,
        hvdac.Store("codes").codes(3),
    )
    assert ".safetensors file" in cli(capsys, "export", "run", "--out", "w.pth", status=2).err
    assert "kbit/s" in (cli(capsys, "report", "run") and Path("run/report.html").read_text())


def test_a_checkpoint_never_causes_an_import(store, capsys, monkeypatch):
    Path("code").mkdir()
    source = (ROOT / "examples/fsq_codec.py").read_text()
    Path("code/private_codec.py").write_text(source + "open('imported', 'w').close()\n")
    Path("code/mine.yaml").write_text(FSQ.read_text().replace("fsq_codec", "private_codec"))
    cli(
        capsys,
        "train",
        "code/mine.yaml",
        "--train",
        store,
        "--out",
        "run",
        *SMALL_FSQ,
        "--steps",
        1,
    )

    def forget():
        Path("imported").unlink()
        del sys.modules["private_codec"]

    forget()
    evaluate = "evaluate", "run", store, "--metric", "si_sdr", "--limit", 1
    for trusted in ("code/mine.yaml", "code/private_codec.py"):
        cli(capsys, *evaluate, "--trust", trusted)
        forget()
    monkeypatch.syspath_prepend("code")  # so that only hvdac's own rule is in the way
    for command in (evaluate, ("train", MICRO, "--train", store, "--init", "run", "--out", "next")):
        said = cli(capsys, *command, status=2).err
        assert "private_codec:FsqCodec" in said and "--trust" in said
    cli(capsys, "report", "run")
    assert not Path("imported").exists()
    cli(capsys, *evaluate, "--trust", "private_codec")
    forget()


def test_a_preset_hands_another_codec_only_the_keys_that_it_has(store, capsys):
    shutil.copy(ROOT / "examples/fsq_codec.py", "nearby_codec.py")
    command = "config", "tiny", *sets(model__type="nearby_codec:FsqCodec")
    printed = cli(capsys, *command).out
    assert "levels: 7" in printed and "encoder_dim" not in printed and "commitment" not in printed
    assert "model.width?" in cli(capsys, *command, *sets(model__widht=4), status=2).err
    assert "revive_after: null" in printed
    train = "train", *command[1:], "--train", store, "--out", "run"
    said = cli(capsys, *train, *sets(codebooks__revive_after=10, compile=False), status=2).err
    assert "codebooks.revive_after to null" in said


def test_the_extra_losses_are_what_they_say_and_have_their_weights(store):
    task = make_task(store, "loss.stft=2", "loss.waveform=3", "quantizer_dropout=0")
    batch = task.batch(0)
    real = task.finished_audio(batch).numpy()[:, 0]
    padded = torch.nn.functional.pad(task.finished_audio(batch), (0, 20))
    fake = task.generator(padded, {}).audio.detach().numpy()[:, 0, : real.shape[1]]
    found = {k: float(v.total) for k, v in task.train_batch(0, batch).items()}
    distances = [stft_distance(*pair, 16000) for pair in zip(fake, real, strict=True)]
    assert found["loss/stft"] == pytest.approx(np.mean(distances), rel=1e-4)
    assert found["loss/waveform"] == pytest.approx(np.abs(fake - real).mean(), rel=1e-4)
    plain = make_task(store, "quantizer_dropout=0")
    without = {k: float(v.total) for k, v in plain.train_batch(0, batch).items()}
    extra = 2 * found["loss/stft"] + 3 * found["loss/waveform"]
    assert found["loss"] == pytest.approx(without["loss"] + extra, rel=1e-4)
    assert found["gradient_norm/generator"] != without["gradient_norm/generator"]


def test_a_loss_knows_where_each_excerpt_came_from(store, corpus):
    other = make_store("other", corpus / "high")
    located = {"where": {"type": "own_parts:Located", "weight": 0}}
    stores = {"train": [other, store], "out": "run", "data": {"shift_phase": False}}
    hvdac.train(MICRO, **stores, loss=located, steps=3, micro_batch=3)
    assert [line["loss/where"] for line in logged("run")] == pytest.approx([0] * 3, abs=1e-5)


EVERYTHING = sets(
    model__type="own_parts:Noisy",
    discriminator__stft="{fft_sizes: [128, 64], channels: 4}",
    discriminator__plain__type="own_parts:Plain",
    loss__teacher="{type: 'own_parts:Distilled', weight: 1}",
    average=0.9,
    keep=9,
)


def test_ranks_and_micro_batches_do_not_change_what_a_users_parts_learn(store, capsys):
    train = ["train", MICRO, "--train", store, "--valid", store, *EVERYTHING, "--steps", 3]
    cli(capsys, *train, "--out", "one")
    run(*mpirun(3), "hvdac", *train, "--out", "three", "--micro-batch", 1)
    for key, value in logged("one")[-1].items():
        if key.startswith(("loss", "gradient_norm", "valid/mel")):
            assert logged("three")[-1][key] == pytest.approx(value, rel=5e-3), key
    start, end = final_state("one", "0"), final_state("one")
    for key in ("losses/named_teacher.head.weight", "discriminator/named_plain.first.weight"):
        assert not np.array_equal(start[key], end[key])
    assert not any("teacher.teacher" in key for key in end)
    cli(capsys, *train, "--out", "bf16", "--precision", "bf16")
    assert losses("bf16") != losses("one")
    np.testing.assert_allclose(losses("bf16"), losses("one"), rtol=0.1)


def test_buffers_and_dropout_resume_exactly_on_several_ranks(store):
    train = ["hvdac", "train", MICRO, "--train", store, "--save-every", 1, "--steps", 3]
    train += sets(model__type="own_parts:Stateful", average=0.5, keep=9)
    runs = ["whole"], ["broken", "--steps", 1], ["broken"]
    assert "from step 1" in run_commands(mpirun(2), *([*train[1:], "--out", *one] for one in runs))
    assert final_digest("broken") == final_digest("whole")
    encoder, state = hvdac.load("whole", trust="own_parts").module.encoder, final_state("whole")
    assert encoder[1].num_batches_tracked == 3
    ema = state["generator_adamw/average/encoder.3.weight"]
    np.testing.assert_array_equal(encoder[4].weight.detach(), ema)


def test_a_dac_with_a_changed_layer_starts_from_the_weights_that_fit(store, weights, capsys):
    train = ["train", MICRO, "--train", store, "--out", "run", "--init", weights, "--steps", 1]
    train += sets(model__type="own_parts:Changed", phases__discriminator=0)
    assert "--partial-init" in cli(capsys, *train, status=2).err
    said = cli(capsys, *train, "--partial-init").err
    assert "random values: decoder.model.3.0." in said and "left out: decoder.model.1." in said
    codec = hvdac.load("run")
    assert codec.module.receptive_field() is None
    assert codec.decode(codec.encode(voice(0.3), 16000)).shape == (4800,)
    said = cli(capsys, "export", "run", "--format", "dac", "--out", "w", status=2).err
    assert "has other layers" in said


@pytest.mark.parametrize(
    "change",
    ["loss.waveform=1", "discriminator.plain.type=own_parts:Plain", "model.type=own_parts:Short"],
)
def test_a_resume_cannot_gain_a_part(store, capsys, change):
    train = "train", MICRO, "--train", store, "--out", "run", "--steps", 1
    cli(capsys, *train)
    assert "holds a different run" in cli(capsys, *train, "--set", change, status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("loss.own={type: 'own_parts:Scalar', weight: 1}", r"loss own.*shape \[4\], and not \[\]"),
        ("model.type=own_parts:Short", r"Short.decode must have the shape"),
        ("model.type=own_parts:Undeclared", r"power.*loss_weights"),
        ("discriminator.own.type=own_parts:ScoresOnly", r"ScoresOnly.forward must return scores"),
        ("model.type=own_parts:Negative", r"Negative.encode gave codes from -"),
        ("model.type=own_parts:Shifted", r"Shifted.forward gave codes from .* Number the codes"),
        ("loss.own={type: 'own_parts:Located', weight: 1}", "loss own has no gradient"),
        ("freeze=[encode]", "the parts of DAC are: encoder, quantizer, decoder"),
        ("freeze=[encoder, quantizer, decoder]", "nothing to learn"),
    ],
)
def test_a_slip_in_a_users_module_is_named(store, change, message):
    with pytest.raises(hvdac.UserError, match=message):
        task = make_task(store, change)
        task.evaluate()
        task.train_batch(0, task.batch(0))


def test_a_module_of_the_same_name_never_stands_in_for_the_one_named(weights):
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "twin.py").write_text(f"from own_parts import Scalar as Loss  # {folder}")
        Path(folder, "c.yaml").write_text("base: tiny\nloss: {own: {type: 'twin:Loss', weight: 1}}")
    load_config("a/c.yaml")
    with pytest.raises(hvdac.UserError, match=r"b/twin\.py cannot be imported.*a/twin\.py"):
        load_config("b/c.yaml")
    with pytest.raises(hvdac.UserError, match=r"nowhere/twin\.py: No such file"):
        hvdac.load(weights, trust="nowhere/twin.py")


def test_a_subclass_that_computes_something_else_is_neither_exported_nor_chunked(store, weights):
    frozen = {"init": weights, "partial_init": True, "freeze": ["encoder", "quantizer"]}
    hvdac.train(MICRO, train=store, out="run", steps=1, model={"type": own_parts.Halved}, **frozen)
    with pytest.raises(hvdac.UserError, match="Nothing was exported"):
        hvdac.export("run", "weights.pth")
    assert hvdac.load("run").module.receptive_field() is None
    assert load_weights("run").encoder_digest() == load_weights(weights).encoder_digest()


@pytest.mark.parametrize("trained", [True, False])
def test_buffers_count_each_micro_batch_once_and_only_while_the_codec_learns(store, trained):
    task = make_task(store, "model.type=own_parts:Stateful", "micro_batch=1")
    task._first_steps["generator"] = 0 if trained else 1
    task.train_batch(0, task.batch(0))
    assert task.generator.encoder[1].num_batches_tracked == (4 if trained else 0)


def test_init_hands_on_what_matches_and_the_loudness(store, capsys):
    train = "train", MICRO, "--train", store, "--steps", 1, *sets(keep=9)
    teacher = sets(loss__teacher="{type: 'own_parts:Distilled', weight: 1}")
    cli(capsys, *train, *teacher, "--out", "first", *sets(data__loudness=-30))
    second = *train, *teacher, "--out", "second", "--init", "first"
    said = cli(capsys, *second, *sets(discriminator__plain__type="own_parts:Plain")).err
    assert "config's plain, so it is fresh" in said and "-30 LUFS, so this run" in said
    before, after = final_state("first"), final_state("second", "0")
    for key in ("losses/named_teacher.head.bias", "discriminator/discriminators.0.conv_post.bias"):
        assert np.array_equal(before[key], after[key])
    assert hvdac.load("second").loudness == -30
    cli(capsys, *second, *sets(discriminator__plain__type="own_parts:Plain"), "--steps", 2)
    said = cli(capsys, *train, "--out", "third", "--init", "first", *sets(data__loudness=-16)).err
    assert "its codes will be others" in said and hvdac.load("third").loudness == -16


def test_the_manuals_loss_trains_as_it_is_written(store, capsys):
    page = (ROOT / "docs/extending.md").read_text()
    module, config = (page.split(f"```{kind}\n")[1].split("```")[0] for kind in ("python", "yaml"))
    assert len((module + config).splitlines()) < 20
    Path("my_loss.py").write_text(module)
    Path("mine.yaml").write_text(config.replace("base: tiny", f"base: {MICRO}"))
    cli(capsys, "train", "mine.yaml", "--train", store, "--out", "run", "--steps", 1)
    assert json.loads(cli(capsys, "status", "run", "--json").out)["metrics"]["loss/emphasis"] > 0


def test_layers_that_are_not_ours_are_kept_from_bf16_on_a_cpu(store, monkeypatch, capsys):
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: True)
    for config, wanted in ((MICRO, torch.bfloat16), (FSQ, torch.float32)):
        task = make_task(store, "precision=auto", "device=cpu", "compile=false", config=config)
        assert task.options.dtype == wanted
    for change in ("model.type=own_parts:Halved", "discriminator.plain.type=own_parts:Plain"):
        task = make_task(store, "precision=auto", change)  # its forward might call F.conv1d
        assert task.options.dtype == torch.float32
    assert "wrongly" not in capsys.readouterr().err
    make_task(store, "precision=bf16", "device=cpu", "compile=false", config=FSQ)
    assert "wrongly in bf16" in capsys.readouterr().err
