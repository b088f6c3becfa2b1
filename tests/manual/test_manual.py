"""Holds the manual to the code: its links, commands, settings, presets and Python names."""

import inspect
import math
import re
import shlex
from pathlib import Path

import click
import pytest
import torch
import yaml
from support import ROOT

import hvdac
from hvdac.cli import main
from hvdac.config.loading import load_config, presets

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The config whose defaults a section of config.md gives, if that is not dac-44khz.
SECTIONS = {
    "More layers": ("dac-44khz", ["model.type=rvq"]),
    "Finite scalar quantization": ("dac-44khz", ["model.type=fsq"]),
    "The VAE": ("dac-44khz", ["model.type=vae"]),
    "The spectral codec": ("spectral-24khz", []),
    "The causal spectral codec": ("spectral-24khz", ["model.type=causal-spectral"]),
    "The recogniser": ("ctc", []),
}
# Flags of mpirun, sbatch, srun and pip that the manual names.
OTHER_PROGRAMS_FLAGS = {"--gres", "--mca", "--mpi", "--no-deps", "--qos"}


def read(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor != "" and anchor not in anchors(target))


def rows(text):
    """Returns the cells of each table row that starts with a name in backticks."""
    lines = re.findall(r"^\| (`.*)\|$", text, re.M)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


@each_page
def test_every_link_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if is_broken(link, page)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("folder", ["hvdac", "bin", "examples", "benchmarks", "features"])
def test_every_page_that_the_code_names_exists(folder):
    files = [path for path in (ROOT / folder).rglob("*") if path.is_file()]
    broken = [
        f"{path.relative_to(ROOT)}: {link}"
        for path in files
        if path.suffix in ("", ".py", ".sh", ".yaml", ".html")
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
        if is_broken(link, ROOT / "README.md")
    ]
    assert broken == []


def commands(group=main.hvdac, prefix="hvdac"):
    """Returns each command by its whole name, such as "hvdac features info"."""
    found = {}
    for name, command in group.commands.items():
        name = f"{prefix} {name}"
        found |= commands(command, name) if isinstance(command, click.Group) else {name: command}
    return found


def check_command_line(words):
    """Parses a command line without running it, loads its preset, and returns its name."""
    name = " ".join(words[: 3 if words[1] == "features" else 2])
    command, arguments = commands()[name], words[len(name.split()) :]
    if name == "hvdac launch":  # whose other words are the launcher's
        return name
    if name == "hvdac submit":  # whose own flags come before train's config
        config = next(at for at, word in enumerate(arguments) if word in ("CONFIG", *presets()))
        check_command_line(["hvdac", "train", *arguments[config:]])
        arguments = arguments[: config + 1]
    values, unused, _ = command.make_parser(click.Context(command)).parse_args(arguments)
    assert not unused, words
    for option in command.params:
        if isinstance(option.type, click.Choice) and isinstance(values.get(option.name), list):
            assert set(values[option.name]) <= set(option.type.choices), words
    if name in ("hvdac train", "hvdac benchmark") and words[2] in presets():
        load_config(words[2], [words[at + 1] for at, word in enumerate(words) if word == "--set"])
    return name


def test_the_reference_lists_exactly_the_commands():
    usages = [row[0].strip("`") for row in rows(read("commands"))]
    assert sorted(check_command_line(usage.split()) for usage in usages) == sorted(commands())


def test_every_option_has_help():
    for name, command in commands().items():
        for option in command.params:
            assert isinstance(option, click.Argument) or option.help, (name, option.name)


@each_page
def test_every_command_line_parses(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if starts := [at for at, word in enumerate(words[:-1]) if word == "hvdac"]:
            check_command_line(words[starts[-1] :])  # which is the one that a launcher runs


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_every_flag_in_the_text_exists(page):
    options = [option for command in commands().values() for option in command.params]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    spans = [span for span in re.findall(r"`([^`]+)`", prose(page)) if not span.startswith("bin/")]
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(spans)))
    assert named - flags - OTHER_PROGRAMS_FLAGS - {"--help"} == set()


@pytest.mark.parametrize(
    ("command", "flag", "page"),
    [("evaluate", "--metric", "evaluation"), ("export", "--format", "fine-tuning")],
)
def test_every_score_and_format_has_a_row(command, flag, page):
    option = next(one for one in main.hvdac.commands[command].params if flag in one.opts)
    listed = {name for row in rows(read(page)) for name in re.findall(r"`(.+?)`", row[0])}
    assert listed - {flag} == set(option.type.choices)


def settings(preset, changes):
    """Returns a config's values by their dotted keys."""
    found = {}
    for key, value in load_config(preset, changes).values().items():
        is_section = isinstance(value, dict) and value
        found |= (
            {f"{key}.{name}": one for name, one in value.items()} if is_section else {key: value}
        )
    return found


def test_the_reference_has_every_setting_with_its_default():
    listed, existing = set(), set()
    for heading, text in re.findall(r"^##+ (.*?)\n(.*?)(?=^##|\Z)", read("config"), re.M | re.S):
        values = settings(*SECTIONS.get(heading, ("dac-44khz", [])))
        existing |= values.keys()
        for keys, defaults, _ in rows(text):
            keys = re.findall(r"`(.+?)`", keys)
            defaults = yaml.safe_load(f"[{defaults.replace('1e-', '1.0e-')}]")  # YAML's floats
            assert [values[key] for key in keys] == defaults, keys
            listed |= set(keys)
    assert listed == existing


@each_page
def test_every_config_in_the_text_loads(page):
    for text in blocks(page, "yaml"):
        if text.startswith("base:") and "my_loss" not in text:  # test_own_parts.py trains that one
            Path("mine.yaml").write_text(text)
            load_config("mine.yaml")


def test_every_preset_is_named_with_its_true_rates():
    page = read("training")
    assert [name for name in presets() if f"`{name}`" not in page] == ["ctc"]
    for name, *stated, _ in rows(page.split("## Presets")[1].split("\n## ")[0]):
        with torch.device("meta"):
            codec = load_config(name.strip("`")).settings.codec_part().build()
        frames = codec.sample_rate / codec.hop_length
        strides = codec.codebook_strides or [1] * len(codec.codebook_sizes)
        bits = sum(math.log2(n) / s for n, s in zip(codec.codebook_sizes, strides, strict=True))
        true = [codec.sample_rate, round(frames), round(frames * bits / 1000, 1)]
        assert [float(cell or 0) for cell in stated] == true, name


def test_the_manual_names_exactly_the_public_api():
    named = re.findall(r"\bhvdac\.([A-Za-z]\w*)", read("python") + read("extending"))
    assert set(named) == set(hvdac.__all__)


@pytest.mark.parametrize("name", hvdac.__all__)
def test_every_public_name_has_a_docstring(name):
    value = getattr(hvdac, name)
    members = {key: one for key, one in vars(value).items() if inspect.isfunction(one)}
    public = [value, *(one for key, one in members.items() if not key.startswith("_"))]
    for one in public:
        docstring = one.__doc__ if one is value else inspect.getdoc(one)
        assert docstring and not docstring.startswith(f"{name}("), one  # which a dataclass makes
