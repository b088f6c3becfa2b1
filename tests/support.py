"""Audio, stores and real jobs for the tests."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
import yaml

from hvdac import Store
from hvdac.audio.decode import checked_blocks, opened
from hvdac.cli.main import run as run_cli
from hvdac.cluster.protocol import OneProcess
from hvdac.cluster.supervisor import mpirun_flags, search_path
from hvdac.config.loading import load_config
from hvdac.corpus.recipe import Recipe, groups_of
from hvdac.engine import checkpoints
from hvdac.extraction.extract import extract_here
from hvdac.runs.plan import make_context
from hvdac.util.settings import parse

ROOT = Path(__file__).parents[1]
TOY = ROOT / "tests/toy.yaml"
MICRO = ROOT / "tests/micro.yaml"
LIGHT = ("discriminator={fft_sizes: [], stft: {fft_sizes: [128], channels: 4}}",)  # for MICRO
HVDAC = [sys.executable, "-m", "hvdac"]
DEADLINE = 400  # seconds for any process or wait: ten times what the slowest takes
is_slow = False  # whether the present test is marked so


def voice(seconds, rate=16000, pitch=200.0, seed=0):
    """A wavering buzz with some noise."""
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * pitch * (time + 0.01 * np.sin(2 * np.pi * 3 * time))
    buzz = sum(np.sin(k * phase) / k for k in range(1, 8)) * (1.2 + np.sin(2 * np.pi * 2 * time))
    noise = np.random.default_rng(seed).normal(size=len(time))
    return (0.08 * buzz + 0.01 * noise).astype(np.float32)


def speech(seconds, seed=0):
    """A gliding buzz in syllables of random lengths, so that no two stretches are alike."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * 16000)) / 16000
    knots = np.arange(0, seconds + 0.1, 0.08)
    pitch, level = (np.interp(time, knots, random.random(len(knots))) for _ in range(2))
    phase = 2 * np.pi * np.cumsum(110 + 90 * pitch) / 16000
    buzz = sum(np.sin(k * phase) / k for k in range(1, 10)) + 0.1 * random.normal(size=len(time))
    return (0.3 * buzz * (0.03 + level**2)).astype(np.float32)


def read_whole(path):
    """Returns a file's audio as hvdac decodes it, [frames, channels], and its rate."""
    with opened(path) as audio:
        return np.concatenate([*checked_blocks(audio)]), audio.rate


def write(path, samples, rate=16000, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def write_corpus(folder):
    for i in range(5):
        write(folder / f"low/{i}.wav", voice(0.2 + 0.3 * i, pitch=100 + 10 * i, seed=i))
    for i in range(2):
        write(folder / f"high/{i}.flac", voice(1.5, 22050, 400 + 50 * i, seed=9 + i), 22050)
    return folder


def spell(text, seed=0):
    """A made-up language in which each character is a buzz of its own pitch."""
    sounds = [voice(0.08, pitch=150 + 90 * " abcd".index(c), seed=seed) for c in text]
    return np.concatenate([np.pad(sound, 320) for sound in sounds])


def write_manifest(folder, texts, sounds=None):
    lines = []
    for i, text in enumerate(texts):
        write(Path(folder) / f"{i}.wav", sounds[i] if sounds else spell(text, i))
        lines.append(json.dumps({"audio_filepath": f"{i}.wav", "text": text}))
    manifest = Path(folder) / "words.jsonl"
    manifest.write_text("\n".join(lines))
    return manifest


def random_texts(count, seed=0):
    random = np.random.default_rng(seed)
    words = ("".join(random.choice([*"abcd"], random.integers(1, 4))) for _ in itertools.count())
    return [" ".join(itertools.islice(words, random.integers(1, 4))) for _ in range(count)]


def stock_model(seed=0, **changes):
    """A `dac.DAC` like micro.yaml's, whose codes vary with the audio."""
    import torch
    from dac import DAC

    torch.manual_seed(seed)
    model = DAC(**yaml.safe_load(MICRO.read_text())["model"] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith(("alpha", "weight_g")):
            parameter.data *= 1 + torch.rand_like(parameter)
        elif name.endswith("bias"):
            parameter.data = 0.002 * torch.randn_like(parameter)
    return model.eval()


def as_ours(model):
    """hvdac's DAC with the weights of a `dac.DAC`."""
    from hvdac import DAC

    keys = [field.name for field in dataclasses.fields(DAC.Config)]
    ours = DAC(DAC.Config(**{key: getattr(model, key) for key in keys}))
    ours.load_state_dict(model.state_dict())
    return ours.eval()


def make_store(out, *sources, sample_rate=16000, **settings):
    """In this process, which is quicker than the command."""
    out = Path(out)
    values = {"groups": groups_of([Path(one) for one in sources]), "sample_rate": sample_rate}
    return extract_here(out, parse(Recipe, values | settings, "test"), Path())


def make_task(store, *changes, config=MICRO):
    loaded, store = load_config(str(config), changes), Store(store)
    loaded.planner.check_stores(loaded.settings, [store], [store])
    return loaded.task_class(loaded.settings, make_context(OneProcess(), loaded, [store], store))


def cli(capsys, *arguments, status=0):
    """Runs a command in this process, and returns what it printed."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["hvdac", *map(str, arguments)])
        found = run_cli()
    printed = capsys.readouterr()
    assert found == status, printed.err
    return printed


def need(condition, what):
    assert is_slow, f"a test that needs {what} must be marked slow"
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


def need_root(*programs):
    need(os.geteuid() == 0, "root")
    for program in programs:
        need(shutil.which(program), program)


def mpirun(ranks):
    need(shutil.which("mpirun"), "MPI")
    return ["mpirun", *mpirun_flags(), "-np", ranks]


def sets(**values):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]


class Job:
    """A real process. It and all that it started are ended when the block is left.

    They are also ended after `DEADLINE`, or if pytest dies, since idle ranks would spin for ever.
    """

    def __init__(self, *command, env=None, cwd=None):
        self._log = Path(f"job-{time.monotonic_ns()}.log").resolve()
        with self._log.open("wb") as log:
            self.process = psutil.Popen(
                [str(word) for word in command],
                env=os.environ | {"PATH": search_path()} | (env or {}),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        guard = f'timeout {DEADLINE} cat; kill -TERM "-{self.process.pid}"'
        self._guard = subprocess.Popen(guard, shell=True, stdin=subprocess.PIPE, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.family(), self.process]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.wait()
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def family(self):
        try:
            return self.process.children(recursive=True)
        except psutil.Error:
            return []

    def rank(self, number):
        def is_it(process):
            found = process.environ()
            return found.get("OMPI_COMM_WORLD_RANK", found.get("PMI_RANK")) == str(number)

        return next(filter(is_it, self.family()))

    def wait(self):
        return self.process.wait(DEADLINE)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output


def run(*command, status=0, **options):
    with Job(*command, **options) as job:
        found = job.wait()
    assert found == status if status is not None else found != 0, job.output
    return job.output


def run_commands(launcher, *commands, **options):
    """Runs several of hvdac's commands in one launch, since starting ranks takes seconds."""
    code = """
import json, sys, hvdac
from hvdac.cli.main import hvdac as main
with hvdac.joined():
    for command in json.loads(sys.argv[1]):
        assert not main.main(command, standalone_mode=False)
"""
    listed = json.dumps([list(map(str, command)) for command in commands])
    return run(*launcher, sys.executable, "-c", code, listed, **options)


def wait_until(condition, pause=0.02):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def logged(run_folder):
    lines = (Path(run_folder) / "metrics.jsonl").read_text().splitlines()
    return [line for line in map(json.loads, lines) if "time/step" in line]  # the first has no loss


def losses(run_folder):
    return [(line["step"], line["loss"]) for line in logged(run_folder)]


def saved(run_folder):
    return checkpoints.Checkpoints(Path(run_folder)).list()


def final_state(run_folder, which="latest"):
    return checkpoints.read(checkpoints.Checkpoints(Path(run_folder)).find(which).path).state


def final_digest(run_folder):
    return checkpoints.digest(final_state(run_folder))


def flip_a_byte(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * at)] ^= 0x10
    path.write_bytes(data)


@contextlib.contextmanager
def tmpfs(folder, size):
    need_root("mount")
    folder.mkdir()
    run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder)
    try:
        yield folder
    finally:
        run("umount", "--lazy", folder)


def finished_excerpts(store, sampling, positions, stereo=False):
    """Returns excerpts [batch, channels, samples], levelled and shifted as a step has them."""
    import torch

    from hvdac.sampling.sampler import Excerpts
    from hvdac.tasks.codec.finishing import finished, target_of, turn_of

    draws, audio = Excerpts([store], sampling, 0, stereo).batch(positions)
    targets = torch.from_numpy(np.stack([target_of(draw.loudness) for draw in draws]))
    turns = torch.from_numpy(np.stack([turn_of(draw.angle) for draw in draws]))
    turns = turns if sampling.shift_phase else None
    return finished(torch.from_numpy(audio), store.sample_rate, targets, turns).numpy()
