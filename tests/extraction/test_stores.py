"""Making, resuming, checking and copying stores."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from support import (
    HVDAC,
    ROOT,
    TOY,
    Job,
    cli,
    flip_a_byte,
    is_gone,
    make_store,
    mpirun,
    run,
    tmpfs,
    voice,
    wait_until,
    write,
)

from hvdac import Store, UserError
from hvdac.corpus import reading
from hvdac.corpus.recipe import Recipe, groups_of
from hvdac.store import reader
from hvdac.util.settings import parse, read_yaml


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Twelve shards' worth."""
    folder = tmp_path_factory.mktemp("large")
    for i in range(12):
        write(folder / f"{i:02}.wav", np.tile(voice(1, 48000, seed=i), 12), 48000)
    return folder


def extract(*sources, out="store"):
    return ["features", "extract", *sources, "--sample-rate", 16000, "--out", out]


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("*.h5")}


@pytest.mark.slow
def test_the_store_is_the_same_whoever_builds_it(large, capsys):
    cli(capsys, *extract(large, out="one"), "--mel", 20, "--workers", 1)
    cli(capsys, *extract(large, out="cores"), "--mel", 20, "--workers", 3)
    said = run(*mpirun(3), *HVDAC, *extract(large, out="ranks"), "--mel", 20)
    assert said.count("12 recordings") == 1
    one = Store("one").header
    assert len(one["files"]) == 13 and one == Store("cores").header == Store("ranks").header


@pytest.mark.slow
def test_a_killed_extraction_carries_on(large, capsys):
    with Job(*HVDAC, *extract(large), "--workers", 2, "--mel", 128) as job:
        wait_until(Path("store/.hvdac-unfinished/00001.json").exists)
        job.process.suspend()
        workers = job.family()
        job.process.kill()
        wait_until(lambda: all(map(is_gone, workers)))
    assert "unfinished" in cli(capsys, "features", "info", "store", status=2).err
    before = stamps("store")
    assert "Carrying on" in cli(capsys, *extract(large), "--mel", 128).err
    assert stamps("store")["shard-00001.h5"] == before["shard-00001.h5"]
    assert Store("store").header == Store(make_store("whole", large, mel=128)).header
    assert {path.name for path in Path("store").iterdir()} == {
        *stamps("store"),
        "store.json",
        ".lock",
    }


def test_a_finished_store_is_never_overwritten_unasked(corpus, capsys):
    source = shutil.copytree(corpus / "low", "low")
    cli(capsys, *extract(source))
    before = stamps("store")
    Path("low/.DS_Store").touch()
    assert "up to date" in cli(capsys, *extract(source)).err
    assert "mel was None and is now 8" in cli(capsys, *extract(source), "--mel", 8, status=2).err
    write("low/0.wav", voice(2))
    assert "--overwrite" in cli(capsys, *extract(source), status=2).err
    assert stamps("store") == before
    cli(capsys, *extract(source), "--overwrite")
    assert Store("store").lengths[0] == 32000
    said = cli(capsys, *extract(source, out="low"), "--overwrite", status=2).err
    assert "other than a store" in said


@pytest.mark.slow
def test_a_full_disk_loses_no_finished_shard(large, tmp_path, capsys):
    with tmpfs(tmp_path / "small", "6m") as disk:
        (disk / "filler").write_bytes(bytes(4_000_000))
        said = run(*HVDAC, *extract(large, out=disk / "s"), "--workers", 1, status=2)
        assert "the disk is full" in said and len(said.splitlines()) == 1
        (disk / "filler").unlink()
        assert "Carrying on" in cli(capsys, *extract(large, out=disk / "s")).err
        cli(capsys, "features", "verify", disk / "s")


def test_a_recipe_with_weights_and_a_stable_split(capsys):
    for i in range(60):
        write(f"data/{'ab'[i % 2]}/{i}.wav", voice(0.05, seed=i))
    write("data/one.wav", voice(0.05, seed=60))
    Path("recipe.yaml").write_text(
        "sample_rate: 16000\nvalid_fraction: 0.3\n"
        "groups:\n  no: {sources: [a, one.wav], weight: 3}\n  2024: {sources: [b]}\n"
    )

    def split(root, out):
        cli(capsys, "features", "extract", "--recipe", "recipe.yaml", "--root", root, "--out", out)
        return [set(Store(path).column("id")) for path in (out, f"{out}-valid")]

    train, valid = split("data", "first")
    assert Store("first").groups == {"no": 3, "2024": 1}
    assert len(train | valid) == 61 and not train & valid and 10 < len(valid) < 28
    shutil.move("data", "moved")
    write("moved/a/new.wav", voice(0.05, seed=61))
    assert [side - {"new.wav"} for side in split("moved", "second")] == [train, valid]


def test_limit_takes_some_of_each_group(corpus):
    store = Store(make_store("store", corpus / "low", corpus / "high", limit=3))
    assert store.group_numbers.tolist() == [0, 0, 1]


def test_sources_of_one_name_stay_apart():
    assert list(groups_of([Path("a/train"), Path("b/train"), Path("c.jsonl.gz")])) == [
        "a-train",
        "b-train",
        "c",
    ]


@pytest.mark.parametrize("path", sorted((ROOT / "features").glob("*.yaml")), ids=lambda p: p.name)
def test_the_shipped_recipes_extract(path, capsys):
    recipe = parse(Recipe, read_yaml(path), path)
    for group in recipe.groups.values():
        for source in group.sources:
            write(f"data/{source}/a.wav", voice(0.1))
    flags = ["--root", "data", "--out", "store", "--valid-fraction", 0]
    cli(capsys, "features", "extract", "--recipe", path, *flags)
    assert list(Store("store").groups) == list(recipe.groups)


def test_too_many_recordings_are_refused_before_any_is_decoded(corpus, capsys, monkeypatch):
    monkeypatch.setattr(reading, "MAX_ROWS", 4)
    assert "several stores" in cli(capsys, *extract(corpus / "low"), status=2).err
    assert not Path("store").exists()


def test_open_files_are_bounded(large, monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPEN_SHARDS", 3)
    store = Store(make_store("store", large))
    before = psutil.Process().num_fds()
    assert all(len(store.audio(i % 12, 5, 9)) == 4 for i in range(30))
    assert psutil.Process().num_fds() <= before + 3


def test_plain_h5py_reads_a_store_as_documented(store):
    with h5py.File(store / "index.h5", "r", locking=False) as index:
        shard, start, length = (index[name][3] for name in ("shard", "start", "length"))
    with h5py.File(store / f"shard-{shard:05}.h5", "r", locking=False) as file:
        at = np.arange(start, start + length)
        audio = file["samples"][start : start + length] * file["scale"][:][at // 256]
    np.testing.assert_array_equal(audio, Store(store).audio(3))


@pytest.mark.parametrize("name", ["shard-00000.h5", "index.h5"])
@pytest.mark.parametrize("harm", [flip_a_byte, Path.unlink, lambda path: path.write_bytes(b"x")])
def test_damage_is_named_at_once_and_staging_mends_it(store, capsys, name, harm):
    assert "copied 2 files" in cli(capsys, "features", "stage", store, "copy").err
    cli(capsys, "features", "verify", "copy")
    harm(Path("copy", name))
    train = ["train", TOY, "--train", "copy", "--out", "run"]
    for command in (["features", "verify", "copy"], train, ["features", "stage", "copy", "next"]):
        assert f"is damaged: {name}" in cli(capsys, *command, status=2).err
    assert not Path("run").exists() and not Path("next/store.json").exists()
    assert "copied 1 files" in cli(capsys, "features", "stage", store, "copy").err
    cli(capsys, "features", "verify", "copy")


def test_a_read_never_returns_damaged_samples(store):
    flip_a_byte(shutil.copytree(store, Path("copy")) / "shard-00000.h5")
    with pytest.raises(UserError, match=r"shard-00000\.h5 cannot be read"):
        list(map(Store("copy").audio, range(7)))


def test_staging_leaves_another_store_alone(store, corpus, capsys):
    make_store("other", corpus / "low")
    assert "another store" in cli(capsys, "features", "stage", store, "other", status=2).err


def test_info(store, capsys):
    found = json.loads(cli(capsys, "features", "info", store, "--json").out)
    assert (found["items"], found["sample_rate"], found["skipped"]) == (7, 16000, [])
    assert found["seconds"] == pytest.approx(7)
    assert found["groups"]["high"]["seconds"] == pytest.approx(3)
    assert -25 < found["groups"]["low"]["loudness"]["median"] < -15
    copy = shutil.copytree(store, Path("later"))
    (copy / "store.json").write_text('{"format": 3}')
    assert "Upgrade hvdac" in cli(capsys, "features", "info", copy, status=2).err


def test_overwrite_tries_skipped_files_again(corpus, capsys):
    source = shutil.copytree(corpus / "low", Path("low"))
    good, facts = (source / "0.wav").read_bytes(), (source / "0.wav").stat()
    for content, wanted in ((b"x" * len(good), 4), (good, 5)):
        (source / "0.wav").write_bytes(content)
        os.utime(source / "0.wav", ns=(facts.st_atime_ns, facts.st_mtime_ns))
        cli(capsys, *extract(source), "--overwrite")
        with Store("store") as store:
            assert len(store) == wanted
