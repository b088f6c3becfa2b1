"""Every file of a run and a store, damaged in each simple way, gives recovery or a message."""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MICRO, TOY, cli, final_digest, make_store, voice, write

import hvdac
from hvdac.cli.main import run as run_cli
from hvdac.extraction.build import StoreBuild

pytestmark = pytest.mark.slow

COPY = "the-damaged-copy"


def zeroed(data, choices):
    start = choices.randrange(len(data) + 1)
    stop = min(start + choices.choice([8, 512, 4096]), len(data))
    return data[:start] + bytes(stop - start) + data[stop:]


DAMAGE = {
    "empty": lambda data, choices: b"",
    "cut": lambda data, choices: data[: choices.randrange(len(data) + 1)],
    "zeroed": lambda data, choices: bytes(len(data)),
    "partly zeroed": zeroed,
    "CRLF": lambda data, choices: data.replace(b"\n", b"\r\n"),
    "missing": None,
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    for number in range(3):
        write(folder / f"audio/{number}.wav", voice(0.3, seed=number))
    store = make_store(folder / "store", folder / "audio", mel=8)
    for name, steps in (("run", 8), ("unbroken", 12)):
        hvdac.train(TOY, train=store, valid=store, out=folder / name, steps=steps)
    return folder


def damaged_copies(original, kind):
    """Yields each file's path in turn, in a fresh copy of the folder where it alone is damaged."""
    for source in sorted(path for path in original.rglob("*") if path.is_file()):
        shutil.rmtree(COPY, ignore_errors=True)
        path = shutil.copytree(original, Path(COPY)) / source.relative_to(original)
        if DAMAGE[kind]:
            path.write_bytes(DAMAGE[kind](path.read_bytes(), random.Random(kind + path.suffix)))
        else:
            path.unlink()
        yield path


@pytest.fixture
def attempt(capsys, monkeypatch):
    """Runs a command, whose only permitted failure is a message that names the file or folder."""

    def succeeds(path, *arguments):
        monkeypatch.setattr(sys, "argv", ["hvdac", *map(str, arguments)])
        status, said = run_cli(), capsys.readouterr().err
        assert status == 0 or (status == 2 and COPY in said), (path, arguments, said)
        return status == 0

    return succeeds


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_run_with_one_damaged_file_resumes_exactly(kind, whole, attempt):
    stores = "--train", whole / "store", "--valid", whole / "store"
    for path in damaged_copies(whole / "run", kind):
        attempt(path, "status", COPY)
        if path.suffix in (".jsonl", ".json", ".safetensors") or "tensorboard" in path.parts:
            attempt(path, "report", COPY)
        assert attempt(path, "train", TOY, *stores, "--out", COPY), path
        assert final_digest(COPY) == final_digest(whole / "unbroken"), path


@pytest.fixture(scope="module")
def coded(whole):
    """A codec's run with the files that scoring and Slurm add, and its token store."""
    run, store = whole / "codec", whole / "store"
    hvdac.train(MICRO, train=store, test=store, out=run, steps=1)
    hvdac.evaluate(run, store, metrics=["si_sdr"], save=True)
    (run / "job.json").write_text('{"id": "12"}\n')
    hvdac.tokenize(run, store, whole / "codes")
    return whole


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_scores_or_a_damaged_job_never_block_a_run(kind, coded, attempt):
    added = {"test.json", "evaluation.json", "job.json"}
    for path in damaged_copies(coded / "codec", kind):
        if path.name in added:
            added.remove(path.name)
            assert attempt(path, "status", COPY), path
            attempt(path, "report", COPY)
            assert attempt(
                path, "train", MICRO, "--train", coded / "store", "--out", COPY, "--steps=1"
            )
    assert not added


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_token_store_with_one_damaged_file_never_gives_other_codes(kind, coded, attempt):
    original = hvdac.Store(coded / "codes")
    for path in damaged_copies(coded / "codes", kind):
        attempt(path, "features", "info", COPY)
        is_whole = attempt(path, "features", "verify", COPY)
        try:
            with hvdac.Store(COPY) as store:
                for number in range(3):
                    np.testing.assert_array_equal(store.codes(number), original.codes(number))
        except hvdac.UserError:
            assert not is_whole, path


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_store_with_one_damaged_file_never_gives_other_audio(kind, whole, attempt):
    original = hvdac.Store(whole / "store")
    for path in damaged_copies(whole / "store", kind):
        attempt(path, "features", "info", COPY)
        is_whole = attempt(path, "features", "verify", COPY)
        try:
            with hvdac.Store(COPY) as store:
                for number in range(3):
                    np.testing.assert_array_equal(store.audio(number), original.audio(number))
                    np.testing.assert_array_equal(store.mel(number), original.mel(number))
        except hvdac.UserError:
            assert not is_whole, path
        assert attempt(path, "features", "stage", whole / "store", COPY), path
        assert attempt(path, "features", "verify", COPY), path


@pytest.mark.parametrize("kind", DAMAGE)
def test_an_unfinished_store_with_one_damaged_file_is_finished(kind, whole, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StoreBuild, "finish", lambda *_: None)
        make_store("first/unfinished", whole / "audio", mel=8)
    for path in damaged_copies(Path("first/unfinished"), kind):
        try:
            with hvdac.Store(make_store(COPY, whole / "audio", mel=8)) as store:
                assert store.header["digest"] == hvdac.Store(whole / "store").header["digest"], path
        except hvdac.UserError as error:
            assert COPY in str(error), path


@pytest.mark.parametrize("torn", [b'{"step": 3, "lo\n', b'{"step": 3, "lo', b"\0" * 40])
def test_a_damaged_log_is_never_erased(torn, whole, capsys):
    log = shutil.copytree(whole / "run", Path("run")) / "metrics.jsonl"
    lines = log.read_bytes().replace(b"\n", b"\r\n").splitlines(keepends=True)
    earlier = b"".join([*lines[:3], torn, *lines[4:]])
    log.write_bytes(earlier + torn)
    cli(capsys, "report", "run")
    cli(
        capsys, "train", TOY, "--train", whole / "store", "--valid", whole / "store", "--out", "run"
    )
    assert log.read_bytes().startswith(earlier + b'{"step": 9,')
    assert Path("run/metrics.jsonl.damaged").read_bytes() == torn
