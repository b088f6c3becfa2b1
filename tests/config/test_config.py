import dataclasses
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from dac import DAC
from support import cli, run

import hvdac
from hvdac import UserError
from hvdac.config.loading import load_config
from hvdac.util.settings import plain


def load(name, *changes):
    return load_config(name, changes)


@pytest.mark.parametrize(
    ("name", "rate", "kilobits", "millions"),
    [
        ("dac-44khz", 44100, 7.75, 76.7),
        ("dac-44khz-16kbps", 44100, 15.5, 64.2),
        ("dac-24khz", 24000, 24, 74.7),
        ("dac-16khz", 16000, 6, 74.2),
        ("dac-44khz-fast", 44100, 7.75, 76.7),
        ("tiny", 16000, 1.6, 0.8),
        ("tiny-fast", 16000, 1.6, 0.9),
    ],
)
def test_presets(name, rate, kilobits, millions):
    model = load(name).settings.codec_part().config
    frames = model.sample_rate / math.prod(model.encoder_rates)
    assert model.sample_rate == rate
    assert frames * model.n_codebooks * math.log2(model.codebook_size) / 1000 == pytest.approx(
        kilobits, abs=0.01
    )
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in DAC(**plain(model)).parameters())
    assert size / 1e6 == pytest.approx(millions, abs=0.06)


def test_a_file_builds_on_a_preset_and_the_command_line_on_both():
    text = "base: tiny\nepochs: 3\noptimizer:\n  learning_rate: 3e-4\nmodel: {n_codebooks: 2}\n"
    Path("mine.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    config = load("mine.yaml", "model.codebook_size=64", "data.weights.no=2")
    model = config.settings.codec_part().config
    assert (model.n_codebooks, model.codebook_size, model.encoder_dim) == (2, 64, 8)
    assert config.settings.optimizer.learning_rate == 3e-4
    assert config.settings.data.weights == {"no": 2}
    assert (config.schedule.steps, config.schedule.epochs) == (None, 3)
    assert load("mine.yaml", "steps=5").schedule.epochs is None


def test_a_change_of_type_drops_only_what_the_earlier_type_had():
    model = load_config("tiny", ["model.causal=true", "model.type=vae"]).settings.model
    assert model["causal"] and "n_codebooks" not in model
    with pytest.raises(UserError, match="casual"):
        load_config("tiny", ["model.casual=true", "model.type=rvq"])


def test_a_run_has_one_length():
    with pytest.raises(UserError, match="either --steps or --epochs"):
        load_config("tiny", steps=10, epochs=2)


def test_one_key_of_a_section_leaves_the_others_as_they_were():
    before, after = (load("ctc", *more).settings.optimizer for more in ([], ["optimizer.warmup=7"]))
    assert after == dataclasses.replace(before, warmup=7) and after.learning_rate != 1e-4


def test_the_printed_config_is_a_config(capsys):
    Path("all.yaml").write_text(cli(capsys, "config", "dac-24khz", "--set", "milestones.on=5").out)
    assert load("all.yaml") == load("dac-24khz", "milestones.on=5")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("batchsize=4", "unknown key batchsize. Did you mean batch_size?"),
        ("model.n_codebook=4", "Did you mean model.n_codebooks?"),
        ("learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("loss.zzz=1", "The keys are: mel, stft, waveform, perceptual, intelligibility, teacher"),
        ("batch_size=0", "batch_size is 0: input should be greater"),
        ("steps=yes", "steps is True: a number is needed"),
        ("optimizer.learning_rate=.nan", "finite"),
        ("model=3", "it is a section"),
        ("model.encoder_rates=[2,2]", "must undo encoder_rates, as [2, 2]"),
        ("data.seconds=0.01", "data.seconds"),
        ("milestones={../x: 1}", "letters, digits"),
        ("task=os:system", "is no task"),
        ("seed", "KEY=VALUE"),
        ("loss.mell=1", "Did you mean loss.mel?"),
        ("loss.mel=-1", "loss.mel.weight is -1"),
        ("loss.stft.fft_sizes=[64]", "loss.stft.weight is missing"),
        ("loss.stft={weight: 1, fft_size: [64]}", "Did you mean loss.stft.fft_sizes?"),
        ("loss.stft={weight: 1, fft_sizes: [16384]}", "data.seconds"),
        ("loss.features={weight: 1, power: 2}", "has only a weight"),
        ("loss.own={weight: 1, type: 'os:system'}", "Name a subclass of hvdac.Loss"),
        ("loss.own={weight: 1, type: 'absent:Loss'}", "absent cannot be imported"),
        ("discriminator.period=[2]", "Did you mean discriminator.periods?"),
        ("discriminator.stft=1", "it is a section"),
        ("discriminator.stft.channels=0", "discriminator.stft.channels is 0"),
        ("discriminator.fft_sizes=[]", "at least one period"),
        ("model.type=snack", "new-decoder or module:Class"),
    ],
)
def test_a_wrong_setting_is_named(change, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load("tiny", change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: tiny\nseed: 1\nseed: 2", "line 3: the key 'seed' comes twice"),
        ("model:\n\tlatent_dim: 1", "line 2"),
        ("seed: !!python/object/apply:os.mkdir [sprung]", "line 1"),
        ("base: mine.yaml", "its own base"),
        ("base: tini", "Did you mean tiny?"),
        ("steps: 5", "batch_size is missing"),
        ("", "no settings"),
    ],
)
def test_a_wrong_file_is_named(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load("mine.yaml")
    assert not Path("sprung").exists()


def test_help_imports_nothing_heavy():
    code = (
        "import sys, hvdac.cli.main as m; m.run(); assert not {'torch', 'numpy'} & {*sys.modules}"
    )
    assert "install-horovod" in run(sys.executable, "-c", code, "--help")


def test_a_groups_name_may_hold_dots():
    changes = "data.weights.VCTK-0=1", "data.weights.VCTK-0.92=2"
    assert load("tiny", *changes).settings.data.weights == {"VCTK-0": 1, "VCTK-0.92": 2}


def test_a_losss_weight_and_its_settings_are_given_apart_and_null_removes_it():
    def losses(*changes):
        return load("tiny", *changes).settings.loss

    stft = {"weight": 3, "type": "stft", "fft_sizes": [64]}
    assert losses("loss.stft=2", "loss.stft.fft_sizes=[64]", "loss.stft=3")["stft"] == stft
    assert losses("loss.mel={fft_sizes: [512], bands: [40]}")["mel"]["weight"] == 15
    assert losses("loss.mel.weight=15") == losses("loss.stft=1", "loss.stft=null") == losses()


def test_a_leading_zero_is_not_octal():
    Path("mine.yaml").write_text("base: tiny\nsteps: 0600\nlog_every: 0x10\nmax_time: 1:30\n")
    schedule = load("mine.yaml", "keep=010").schedule
    assert (schedule.steps, schedule.keep, schedule.log_every, schedule.max_time) == (
        600,
        10,
        16,
        90,
    )


def test_a_typo_is_refused_in_any_section_of_a_users_config():
    Path("sections.py").write_text(
        "from dataclasses import dataclass\n"
        "@dataclass\nclass Extra:\n    width: int = 1\n"
        "class Task:\n"
        "    @dataclass\n    class Config:\n"
        "        extra: Extra | None = None\n        many: tuple[Extra, ...] = ()\n"
    )
    Path("mine.yaml").write_text("task: sections:Task\nbatch_size: 1\nsteps: 1\n")
    assert load("mine.yaml", "extra.width=2").settings.extra.width == 2
    for change in ("extra.widht=2", "many=[{widht: 2}]"):
        with pytest.raises(UserError, match=r"unknown key \S*widht"):
            load("mine.yaml", change)


@pytest.mark.parametrize("wrong", [{"precision": "fp16"}, {"device": "tpu"}, {"micro_batch": 0}])
def test_compute_checks_its_values(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        hvdac.Compute(**wrong)
