"""Whatever writes replaces only its own kind of output, and only once the new one is whole."""

import errno
import fcntl
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import (
    HVDAC,
    LIGHT,
    MICRO,
    TOY,
    Job,
    cli,
    make_store,
    run,
    saved,
    voice,
    write,
)

import hvdac
from hvdac.cli import main
from hvdac.util import files, locks

# Each writer's command, the name of its output, and the file in it that a user might own.
SCORE = "evaluate run store --metric mel_distance --limit 1"
WRITERS = {
    "extract": ("features extract audio --sample-rate 16000 --overwrite --out", "", "store.json"),
    "append": ("features extract audio --sample-rate 16000 --append --out", "", "shard-00000.h5"),
    "tokenize": ("features tokenize run store --overwrite --out", "", "index.h5"),
    "stage": ("features stage store", "", "store.json"),
    "train": (f"train {TOY} --train store --steps 1 --out", "", "progress.json"),
    "export": ("export run --out", ".pth", ""),
    "export ours": ("export run --format hvdac --out", ".safetensors", ""),
    "export folder": ("export run --format transformers --out", "", "config.json"),
    "evaluate": (f"{SCORE} --csv", ".csv", ""),
    "plot": (f"{SCORE} --plot", ".png", ""),
    "report": ("report run --out", ".html", ""),
    "compare": ("compare run --out", ".html", ""),
    "reconstruct": ("reconstruct run audio --out", "", "0.wav"),
    "decode": ("decode run codes --out", "", "0.wav"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    write(folder / "audio/0.wav", voice(0.6))
    store = make_store(folder / "store", folder / "audio")
    light = LIGHT[0].partition("=")[2]
    config = folder / "light.yaml"
    config.write_text(f"base: {MICRO}\ndiscriminator: {light}\n")
    hvdac.train(config, train=store, valid=store, out=folder / "run", steps=1)
    hvdac.tokenize(folder / "run", store, out=folder / "codes")
    return folder


@pytest.fixture
def work(made):
    shutil.copytree(made, ".", dirs_exist_ok=True)


def contents(*names):
    paths = [path for name in map(Path, names) for path in (name, *name.rglob("*"))]
    return {path: path.read_bytes() for path in paths if path.is_file() and path.name != ".lock"}


def test_every_command_that_names_an_output_is_listed():
    commands = main.hvdac.commands | main.hvdac.commands["features"].commands
    outputs = {"out", "csv", "plot", "destination"}
    writers = {name for name, one in commands.items() if outputs & {p.name for p in one.params}}
    listed = {word for command, _, _ in WRITERS.values() for word in command.split()[:2]}
    assert writers and writers <= listed


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_replaces_only_its_own_output(writer, work, capsys, monkeypatch):
    command, suffix, inner = WRITERS[writer]
    command = command.split()
    theirs = Path(f"theirs{suffix}", inner)
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text('{"mine": true}')
    kept = contents("store", "codes", "run", theirs)
    parts = ["store/shard-00000.h5", "store/index.h5", saved("run")[-1].path, "run/metrics.jsonl"]
    Path(f"link{suffix}").symlink_to(parts[0])
    for target in (f"theirs{suffix}", f"link{suffix}", f"run/checkpoints/new{suffix}", *parts):
        cli(capsys, *command, target, status=2)
        assert contents("store", "codes", "run", theirs) == kept, target

    own = f"own{suffix}"
    if writer == "append":
        shutil.copytree("store", own)
    for _ in range(2):
        cli(capsys, *command, own)
    if writer in ("train", "stage"):  # which carry on, and replace nothing
        return

    # Each write in turn now fails just before its file is put in place, until the command succeeds.
    write("audio/0.wav", voice(0.7))
    if writer == "tokenize":
        command.insert(2, "--keep-level")
    old, writes, sync = identities(own), [], files._sync

    def failing(path):
        if path.is_file() and (name := re.sub(r"\.\d+\.partial", "", path.name)) not in writes:
            writes.append(name)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    monkeypatch.setattr(files, "_sync", failing)
    monkeypatch.setattr(sys, "argv", ["hvdac", *command, own])
    while main.run():
        assert old.items() <= identities(own).items() or is_a_new_store(own, old), writes
        assert "Cannot write" in capsys.readouterr().err
    assert writes and identities(own) != old


def identities(name):
    return {path: (path.stat().st_ino, data) for path, data in contents(name).items()}


def is_a_new_store(name, old):
    header = Path(name, "store.json")
    return header.read_bytes() != old[header][1] and len(hvdac.Store(name)) == 1


@pytest.mark.parametrize("has_header", [True, False])
def test_a_store_is_not_replaced_by_nothing_or_by_another_kind(has_header, work, capsys):
    extract = ["features", "extract", "--sample-rate", 16000, "--out", "store"]
    Path("junk").mkdir()
    Path("junk/a.wav").write_text("not audio")
    write("other/long.wav", voice(1.0))
    make_store("second", "other")
    if not has_header:
        Path("store/store.json").unlink()
    old = contents("store", "codes", "second")
    cli(capsys, *extract, "junk", "--overwrite", status=2)
    cli(capsys, *extract, "other", *["--append"] * (not has_header), status=2)
    cli(capsys, "features", "stage", "second", "store", status=2)
    cli(capsys, *extract[:-1], "codes", "other", "--overwrite", status=2)
    tokenize = "features", "tokenize", "run", make_store("third", "audio"), "--overwrite"
    cli(capsys, *tokenize, "--out", "second", status=2)
    assert contents("store", "codes", "second") == old
    cli(capsys, *extract, "other", "--overwrite")
    assert len(hvdac.Store("store").audio(0)) == 16000
    assert len(list(Path("store").glob("*.h5"))) == 2


def test_staging_drops_no_mel_frames(work, capsys):
    make_store("with-mel", "audio", mel=8)
    assert "another store" in cli(capsys, "features", "stage", "store", "with-mel", status=2).err
    cli(capsys, "features", "stage", "with-mel", "store")
    cli(capsys, "features", "verify", "store")
    assert hvdac.Store("store").mel(0).shape[1] == 8


def test_a_run_never_exports_over_weights_that_it_did_not_make(work, capsys):
    cli(capsys, "export", "run", "--out", "tuned/weights.pth")
    train = ["train", "light.yaml", "--train", "store", "--test", "store", "--out", "tuned"]
    assert "--init" in cli(capsys, *train, "--init", "tuned/weights.pth", status=2).err
    assert "holds no run, but has a weights.pth" in cli(capsys, *train, status=2).err


def test_a_project_with_a_batch_script_of_its_own_is_no_run(store, capsys):
    Path("job.sbatch").write_text("#!/bin/sh")
    cli(capsys, "train", TOY, "--train", store, "--out", "checkpoints/toy", "--steps", 1)
    assert saved("checkpoints/toy")[-1].step == 1


def test_a_store_of_a_later_format_is_never_replaced(work, capsys):
    header = shutil.copytree("store", Path("later")) / "store.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 99}))
    kept = contents("later")
    for writer in ("extract", "tokenize", "stage"):
        assert "later hvdac" in cli(capsys, *WRITERS[writer][0].split(), "later", status=2).err
    assert contents("later") == kept


def test_a_job_whose_folder_is_replaced_stops_and_leaves_the_new_run_alone(store, capsys):
    train = ["train", TOY, "--train", store, "--save-every", 1, "--out"]
    cli(capsys, *train, "other", "--steps", 3)
    with Job(*HVDAC, *train, "run", "--steps", 9999, env={"PAUSE": "0.1"}) as job:
        job.wait_for("step 5/")
        job.process.suspend()
        Path("run").rename("gone")
        Path("other").rename("run")
        kept = contents("run")
        job.process.resume()
        assert job.wait(60) == 2 and "removed, moved or replaced" in job.output
    assert contents("run") == kept


@pytest.mark.parametrize("take", [fcntl.flock, fcntl.lockf], ids=["as 0.1.0 does", "as on GPFS"])
def test_either_kind_of_lock_keeps_a_job_out_and_is_kept_out(take, tmp_path):
    with (tmp_path / locks.LOCK).open("a") as other:
        with locks.locked(tmp_path), pytest.raises(BlockingIOError):
            take(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not locks.is_locked(tmp_path)
        take(other, fcntl.LOCK_EX)
        with pytest.raises(hvdac.UserError, match="Another job"), locks.locked(tmp_path, 0.01):
            pass
        take(other, fcntl.LOCK_EX)  # closing any descriptor has dropped a lock of lockf's kind
        assert locks.is_locked(tmp_path)


def test_a_path_that_is_not_utf_8_is_printed(work):
    name = os.fsdecode(b"caf\xe9")
    for command, folder in ((["features", "info"], "store"), (["status"], "run")):
        Path(folder).rename(name + folder)
        assert f"caf\ufffd{folder}" in run(*HVDAC, *command, name + folder)
