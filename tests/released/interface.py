"""Describes what hvdac offers to programs, as plain values.

At a release, record the description: python tests/released/interface.py VERSION
A recorded file is never changed. test_released.py holds each as a subset of today's.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch
import yaml

import hvdac
from hvdac.cli import main
from hvdac.corpus.recipe import Group, Recipe
from hvdac.sampling.sampler import Excerpts, Sampling
from hvdac.tasks.codec import finishing

HERE = Path(__file__).resolve().parent
FIXTURE = HERE.parent / "stored/v1"


def signature(function):
    """Each parameter's place, if it may be given by position, and its default."""
    found = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        facts = {"required": parameter.default is parameter.empty}
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            facts["place"] = place
        if isinstance(parameter.default, bool | int | float | str | None):
            facts["default"] = parameter.default
        found[parameter.name] = facts
    required = [name for name, facts in found.items() if facts["required"]]
    return {"parameters": found, "required": " ".join(required)}


def python_api():
    found = {}
    for name in hvdac.__all__:
        value = getattr(hvdac, name)
        if not inspect.isclass(value):
            found[name] = signature(value)
            continue
        members = {key: {} for key in [*vars(value), *inspect.get_annotations(value)]}
        members = {key: facts for key, facts in members.items() if not key.startswith("_")}
        for key, member in vars(value).items():
            if inspect.isfunction(member) and (key in members or key in ("__len__", "__enter__")):
                members[key] = signature(member)
        if not (issubclass(value, Exception) or getattr(value, "_is_protocol", False)):
            members["()"] = signature(value)
        found[name] = members
    with hvdac.Store("store") as store:
        found["Store"] |= {key: {} for key in vars(store) if not key.startswith("_")}
        found["Store"]["recording()"] = dict(enumerate(store.recording(0)._fields))
    return found


def commands(command):
    found = {name: commands(inner) for name, inner in getattr(command, "commands", {}).items()}
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    found |= {f"argument {place}": one.nargs for place, one in enumerate(arguments)}
    for option in command.params:
        if isinstance(option, click.Option):
            facts = {"flag": option.is_flag, "repeats": option.multiple}
            if isinstance(option.default, int | str) and not option.is_flag:
                facts["default"] = option.default
            if isinstance(option.type, click.Choice):
                facts["choices"] = dict.fromkeys(option.type.choices, True)
            found |= dict.fromkeys([*option.opts, *option.secondary_opts], facts)
    found["required"] = " ".join(
        sorted(one.opts[0] for one in command.params if one.required and one not in arguments)
    )
    return found


def printed(*arguments):
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["hvdac", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
    ):
        assert main.run() == 0, arguments
    return output.getvalue()


def fields(value):
    """The names in a JSON value, at every depth."""
    if isinstance(value, list):
        return {"[]": fields(value[0])} if value else {}
    return {key: fields(inner) for key, inner in value.items()} if isinstance(value, dict) else {}


def json_outputs():
    found = {}
    for command in (
        "features info store",
        "features info codes",
        "status codec",
        "evaluate codec store --metric mel_distance --metric si_sdr",
        "evaluate ctc store",
    ):
        found[command] = fields(json.loads(printed(*command.split(), "--json")))
    timed = printed("benchmark", FIXTURE / "codec.yaml", "--steps", 1, "--json")
    found["benchmark"] = fields(json.loads(timed))
    for task in ("codec", "ctc"):
        stores = "--train", "store", "--valid", "store", "--test", "store"
        printed("train", FIXTURE / f"{task}.yaml", *stores, "--out", task)
        last_line = Path(task, "metrics.jsonl").read_text().splitlines()[-1]
        found[f"{task}/metrics.jsonl"] = fields(json.loads(last_line))
        found[f"{task}/test.json"] = fields(json.loads(Path(task, "test.json").read_text()))
    return found


def first_excerpts():
    """A digest of where the excerpts lie and of their stored samples, which are exact.

    Levelling and the phase shift round differently on each processor, so the finished excerpts
    are held by a few samples, to two places.
    """
    with hvdac.Store("store") as store:
        excerpts, digest = Excerpts([store], Sampling(seconds=0.13), seed=0), hashlib.sha256()
        for position in range(64):
            draw = excerpts.draw(position)
            digest.update(repr((draw.recording, draw.start, draw.angle)).encode())
            digest.update(store.audio(draw.recording, draw.start, draw.start + excerpts.length))
        draws, audio = excerpts.batch(range(8))
    targets = torch.tensor(np.stack([finishing.target_of(draw.loudness) for draw in draws]))
    turns = torch.tensor(np.stack([finishing.turn_of(draw.angle) for draw in draws]))
    finished = finishing.finished(torch.tensor(audio), 16000, targets, turns)[:, 0, 1000].numpy()
    return {"digest": digest.hexdigest(), "samples": np.round(np.float64(finished), 2).tolist()}


def describe():
    """Unpacks the version-1 fixture into the working directory, and runs commands on it."""
    with tarfile.open(FIXTURE / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall()
    presets = sorted(path.stem for path in Path(hvdac.__file__).parent.rglob("presets/*.yaml"))
    recipe_keys = [field.name for kind in (Recipe, Group) for field in dataclasses.fields(kind)]
    found = {
        "python": python_api(),
        "commands": commands(main.hvdac),
        "presets": {name: yaml.safe_load(printed("config", name)) for name in presets},
        "recipe keys": dict.fromkeys(recipe_keys, True),
        "json": json_outputs(),
        "excerpts": first_excerpts(),
    }
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        (HERE / f"{sys.argv[1]}.json").write_text(json.dumps(describe(), sort_keys=True) + "\n")
