import dataclasses
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from dac import DAC
from support import ROOT, cli, run

import hvdac
from hvdac import UserError
from hvdac.config.loading import load_config
from hvdac.util.settings import override, plain


def load(name, *changes):
    return load_config(name, *map(override, changes))


@pytest.mark.parametrize(
    ("name", "rate", "kilobits", "millions"),
    [
        ("dac-44khz", 44100, 7.75, 76.7),
        ("dac-44khz-16kbps", 44100, 15.5, 64.2),
        ("dac-24khz", 24000, 24, 74.7),
        ("dac-16khz", 16000, 6, 74.2),
        ("tiny", 16000, 1.6, 0.8),
    ],
)
def test_presets(name, rate, kilobits, millions):
    model = load(name).settings.model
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
    model = config.settings.model
    assert (model.n_codebooks, model.codebook_size, model.encoder_dim) == (2, 64, 8)
    assert config.settings.optimizer.learning_rate == 3e-4
    assert config.settings.data.weights == {"no": 2}
    assert (config.schedule.steps, config.schedule.epochs) == (None, 3)
    assert load("mine.yaml", "steps=5").schedule.epochs is None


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
        ("loss.zzz=1", "The keys are: mel, features"),
        ("batch_size=0", "batch_size is 0: input should be greater"),
        ("steps=yes", "steps is True: a number is needed"),
        ("optimizer.learning_rate=.nan", "finite"),
        ("model=3", "it is a section"),
        ("model.encoder_rates=[2,2]", "must undo encoder_rates, as [2, 2]"),
        ("data.seconds=0.01", "data.seconds"),
        ("milestones={../x: 1}", "letters, digits"),
        ("task=os:system", "is no task"),
        ("seed", "KEY=VALUE"),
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


@pytest.mark.parametrize("preset", ["tiny", "ctc"])
def test_every_setting_is_in_the_reference(preset):
    reference = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("config", "ctc"))
    for key, value in load(preset).values().items():
        for name in [f"{key}.{k}" for k in value] if isinstance(value, dict) and value else [key]:
            assert f"`{name}`" in reference


def test_help_imports_nothing_heavy():
    code = (
        "import sys, hvdac.cli.main as m; m.run(); assert not {'torch', 'numpy'} & {*sys.modules}"
    )
    assert "install-horovod" in run(sys.executable, "-c", code, "--help")


def test_the_public_names_exist():
    assert [getattr(hvdac, name).__name__ for name in hvdac.__all__] == hvdac.__all__
