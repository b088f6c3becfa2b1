"""Whatever writes replaces only its own kind of output, and only once the new one is whole."""

import errno
import fcntl
import itertools
import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from families import SMALL, saved_by_owner
from hypothesis import example, given
from hypothesis import strategies as st
from support import (
    HVDAC,
    LIGHT,
    MICRO,
    TOY,
    cli,
    make_store,
    run,
    saved,
    voice,
    write,
)

import hvdac
from hvdac.cli import main
from hvdac.formats.load import load_weights
from hvdac.store.names import file_names
from hvdac.util import files, locks

# Each writer's command, the name of its output, and the file in it that a user might own.
SCORE = "evaluate run store --metric mel_distance --limit 1"
WRITERS = {
    "extract": ("features extract audio --sample-rate 16000 --overwrite --out", "", "store.json"),
    "append": ("features extract audio --sample-rate 16000 --append --out", "", "shard-00000.h5"),
    "tokenize": ("features tokenize run store --overwrite --out", "", "index.h5"),
    "perturb": ("features perturb store --copies 2 --overwrite --out", "", "index.h5"),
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
    "encode": ("encode run audio --out", "", "0.hvc"),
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
@pytest.mark.slow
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
    if writer == "perturb":
        make_store("other", "audio")
        command[2] = "other"
    old, writes, sync = identities(own), [], files._sync
    count = 2 if writer == "perturb" else 1  # recordings

    def failing(path):
        if path.is_file() and (name := path.name) not in writes:
            writes.append(name)
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    monkeypatch.setattr(files, "_sync", failing)
    monkeypatch.setattr(sys, "argv", ["hvdac", *command, own])
    while main.run():
        assert old.items() <= identities(own).items() or is_new(own, old, count), writes
        assert "Cannot write" in capsys.readouterr().err
    assert writes and identities(own) != old


def identities(name):
    return {path: (path.stat().st_ino, data) for path, data in contents(name).items()}


def is_new(name, old, count):
    header = Path(name, "store.json")
    return header.read_bytes() != old[header][1] and len(hvdac.Store(name)) == count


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


@pytest.mark.parametrize("writer", [name for name, one in WRITERS.items() if one[1]] + ["decode"])
def test_overwrite_replaces_a_users_file_and_still_no_part_of_a_store(writer, work, capsys):
    command, suffix, inner = WRITERS[writer]
    theirs = Path(f"theirs{suffix}", inner)
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text("mine")
    assert "--overwrite" in cli(capsys, *command.split(), f"theirs{suffix}", status=2).err
    cli(capsys, *command.split(), f"theirs{suffix}", "--overwrite")
    assert theirs.read_bytes() != b"mine"
    Path(f"link{suffix}").symlink_to("store/index.h5")
    cli(capsys, *command.split(), f"link{suffix}", "--overwrite", status=2)


@pytest.mark.parametrize(
    ("format_name", "name"),
    [("dac", "w.pth"), ("hvdac", "w.safetensors"), ("transformers", "folder")],
)
def test_an_export_never_replaces_its_source_or_its_runs_start(format_name, name, work, capsys):
    export = "--format", format_name, "--out"
    cli(capsys, "export", "run", *export, name)
    hvdac.train("light.yaml", train="store", out="tuned", init=name, phases={"discriminator": 0})
    hvdac.train("light.yaml", train="store", out="branch", branch="tuned", steps=5)
    assert "is an input" in cli(capsys, "export", name, *export, f"./{name}", status=2).err
    name = Path(name).rename(f"moved-{name}")  # it is known by its weights
    kept = contents(name)
    for model in ("tuned", "branch", saved("tuned")[-1].path):
        assert "--init" in cli(capsys, "export", model, *export, name, status=2).err
    assert contents(name) == kept
    cli(capsys, "export", "tuned", *export, name, "--overwrite")
    cli(capsys, "export", "branch", *export, name)
    assert contents(name) != kept


@pytest.mark.parametrize("name", ["run/weights.pth", "x" * 245 + ".pth"], ids=["in", "long"])
def test_an_export_is_repeated_within_its_run_or_under_a_long_name(name, work, capsys):
    for _ in range(2):
        cli(capsys, "export", "run", "--out", name)
    assert load_weights(name).digest() == load_weights("run").digest()
    assert "too long" in cli(capsys, "export", "run", "--out", "x" * 300 + ".pth", status=2).err


@pytest.mark.slow
def test_an_export_never_replaces_what_another_program_saved(weights, capsys):
    _, theirs = saved_by_owner("snac", SMALL["snac"])
    Path("project").mkdir()
    Path("project/config.json").write_text('{"vq_strides": "my own notes"}')
    cli(capsys, "export", theirs, "--out", "retrained")
    Path("retrained/pytorch_model.bin").write_text("saved since, by my own training script")
    shutil.copy(weights, "released.pth")
    tuned = torch.load(hvdac.export(weights, "tuned.pth"))  # and saved again, with our metadata
    next(iter(tuned["state_dict"].values())).add_(1)
    torch.save(tuned, "tuned.pth")
    targets = {"project": theirs, "retrained": theirs, shutil.copytree(theirs, "copy"): theirs}
    for target, model in (targets | {"released.pth": weights, "tuned.pth": weights}).items():
        kept = contents(target)
        assert "--overwrite" in cli(capsys, "export", model, "--out", target, status=2).err
        assert contents(target) == kept
        cli(capsys, "export", model, "--out", target, "--overwrite")
        cli(capsys, "export", model, "--out", target)
        assert load_weights(target).digest() == load_weights(model).digest()


def test_a_test_never_exports_or_scores_over_a_users_file(work, weights, capsys):
    cli(capsys, "export", "run", "--out", "tuned/weights.pth")
    train = ["train", "light.yaml", "--train", "store", "--test", "store", "--out"]
    assert "--init" in cli(capsys, *train, "tuned", "--init", "tuned/weights.pth", status=2).err
    for name in ("weights.pth", "test.json", "evaluation.json"):
        shutil.copy(weights, f"run/{name}")
        command = [*SCORE.split(), "--save"] if name.startswith("eval") else [*train, "run"]
        assert f"run/{name} exists" in cli(capsys, *command, status=2).err
        Path("run", name).unlink()
    assert not saved("tuned") and saved("run")[-1].step == 1


IDS = st.lists(st.lists(st.sampled_from([*"aA/.-1\0é", "e\u0301", ".wav", "x" * 300]), max_size=9))


@given(IDS.map(lambda ids: ["".join(parts) for parts in ids]))
@example(["a.flac", "a.mp3", "a-1", "a", "a.wav/b", "a.wav/b/c", "x" * 5000, "x/" * 2500, "", ".."])
def test_any_ids_become_files_of_their_own_within_the_folder(tmp_path_factory, ids):
    folder, (names, _) = tmp_path_factory.mktemp("ids"), file_names(ids, [""] * len(ids))
    for number, name in enumerate(names):
        with files.atomic(folder / name) as temporary:
            temporary.write_text(str(number))
    assert [(folder / name).read_text() for name in names] == [*map(str, range(len(ids)))]
    assert len({name.lower() for name in names}) == sum(map(Path.is_file, folder.rglob("*")))


def test_an_id_keeps_its_own_name_and_a_rename_is_reported(work, capsys):
    ids = ["spk.john", "spk.mary", "spk-1", "a.flac", "a.mp3", "a-4", "b.dat", "../c", "d.wav@1.5"]
    names, renamed = file_names(ids, ["in/b.dat"] * len(ids))
    wanted = "spk.john spk.mary spk-1 a a-13 a-4 b c d.wav@1.5".split()
    assert names == [f"{name}.wav" for name in wanted] and renamed == [4, 7]
    write("audio/0.flac", voice(0.3))
    hvdac.tokenize("run", make_store("both", "audio"), "twice")
    said = cli(capsys, "decode", "run", "twice", "--out", "out").err
    assert "Recording 1, '0.wav', is renamed to out/0-1.wav" in said
    assert (
        "share the name" in cli(capsys, "reconstruct", "run", "audio", "--out", "o", status=2).err
    )


KILLED = """
import os, sys
from hvdac.util import files
import hvdac.workflows.export, hvdac.workflows.decode, dac
from hvdac.cli.main import hvdac
for command in sys.argv[1:]:
    if not os.fork():
        files._sync = lambda _: os.kill(os.getpid(), 9)
        hvdac.main(command.split())
    assert os.wait()[1] == 9, command
"""


@pytest.mark.slow
def test_a_rerun_leaves_no_litter_of_a_killed_command(work, capsys):
    names = "extract", "tokenize", "stage", "export", "export ours", "evaluate", "decode"
    commands = [f"{WRITERS[name][0]} {n}{WRITERS[name][1]}" for n, name in enumerate(names)]
    run(sys.executable, "-c", KILLED, *commands)
    assert len(list(Path().rglob("*.partial"))) == len(commands)
    for command in commands:
        cli(capsys, *command.split())
    assert not list(Path().rglob("*.partial"))


def test_writers_of_one_file_take_turns():
    def write_often(letter):
        for _ in range(30):
            with files.atomic(Path("shared")) as temporary:
                temporary.write_text(letter * 9999)
            assert len(set(text := Path("shared").read_text())) == 1 and len(text) == 9999

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_often, "abcd"))
    assert os.listdir() == ["shared"]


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


def test_a_job_whose_folder_is_replaced_stops_and_leaves_the_new_run_alone(
    store, capsys, monkeypatch
):
    """The folder is replaced just after each of the job's checks in turn, the worst moments."""
    train = [
        "train",
        TOY,
        "--train",
        store,
        "--valid",
        store,
        "--steps",
        2,
        "--set=keep=1",
        "--out",
    ]
    cli(capsys, *train, "other")
    monkeypatch.setattr(sys, "argv", ["hvdac", *map(str, train), "run"])
    check, kept, lock = files._through_lock, contents("other"), threading.Lock()

    def check_and_replace(path):
        with lock:
            found = check(path)
            if found != path and next(checks) == moment:
                Path("run").rename(f"gone-{moment}")
                shutil.copytree("other", "run")
        return found

    monkeypatch.setattr(files, "_through_lock", check_and_replace)
    stopped = 0
    for moment in itertools.count():
        checks = itertools.count()
        status = main.run()
        if not Path(f"gone-{moment}").exists():
            break
        stopped += status == 2 and "removed, moved or replaced" in capsys.readouterr().err
        found = {"other" / path.relative_to("run"): data for path, data in contents("run").items()}
        assert found == kept, moment
        shutil.rmtree("run")
    assert moment > 20 and stopped >= moment - 2  # only its very last writes go unnoticed


def test_the_lock_is_of_the_kind_that_gpfs_shares_among_nodes(tmp_path):
    with (tmp_path / locks.LOCK).open("a") as other:
        with locks.locked(tmp_path), pytest.raises(BlockingIOError):
            fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not locks.is_locked(tmp_path)
        fcntl.lockf(other, fcntl.LOCK_EX)
        with pytest.raises(hvdac.UserError, match="Another job"), locks.locked(tmp_path, 0.01):
            pass
        fcntl.lockf(other, fcntl.LOCK_EX)  # closing any descriptor has dropped it
        assert locks.is_locked(tmp_path)


def test_a_path_that_is_not_utf_8_is_printed(work):
    name = os.fsdecode(b"caf\xe9")
    for command, folder in ((["features", "info"], "store"), (["status"], "run")):
        Path(folder).rename(name + folder)
        assert f"caf\ufffd{folder}" in run(*HVDAC, *command, name + folder)
