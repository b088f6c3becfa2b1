"""Files of every released format must open, whole, and resume. make.py wrote them."""

import json
import os
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import LIGHT, MICRO, ROOT, cli, logged, losses, spell

import hvdac
from hvdac import Store
from hvdac.config.loading import load_config
from hvdac.corpus.entries import Entry
from hvdac.engine import checkpoints
from hvdac.formats.load import load_weights
from hvdac.store import folder
from hvdac.store.upgrade import has_same_sources
from hvdac.util.settings import dotted

VERSIONS = sorted((ROOT / "tests/stored").glob("v*"))


def unpack(path):
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall()


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def version(request):
    unpack(request.param / "files.tar.xz")
    return request.param, json.loads((request.param / "expected.json").read_text())


def test_the_current_formats_have_a_fixture():
    assert f"v{max(folder.FORMAT, checkpoints.FORMAT)}" in [path.name for path in VERSIONS]


def test_stores_open_whole(version, capsys):
    _, expected = version
    for name in ("store", "codes"):
        cli(capsys, "features", "verify", name)
        assert json.loads(cli(capsys, "features", "info", name, "--json").out)["items"] == 4
        recording = Store(name).recording(1)
        assert (recording.id, recording.text, recording.group) == ("1.wav", "cad b", "words")
    np.testing.assert_allclose(Store("store").audio(1), spell("cad b", 1), atol=2**-15)
    assert Store("store").mel(1)[5].tolist() == expected["mel"]
    assert Store("codes").codes(1)[100].tolist() == expected["codes"]
    cli(capsys, "features", "perturb", "store", "--copies", 2, "--out", "more")
    assert Store("more").recording(3)._replace(loudness=0) == recording._replace(loudness=0)
    assert np.array_equal(Store("more").audio(3), Store("store").audio(1))


@pytest.mark.parametrize("version", VERSIONS[1:], ids=lambda path: path.name, indirect=True)
def test_channels_columns_and_earlier_contents_from_format_2_on(version):
    store, left = Store("store"), spell("da", 2)
    np.testing.assert_allclose(store.audio(2, mono=False), [left, left[::-1]], atol=2**-15)
    for name in ("store", "codes"):
        assert list(Store(name).column("speaker")) == ["000", "001", "002", "003"]
    assert len(Store("store", digest=store.header["earlier"][0]["digest"])) == 3


def test_an_old_store_is_up_to_date_if_its_files_are_the_same_and_no_newer(version):
    store, written = Store("store"), time.time_ns()
    os.utime(store.path / store.header["index"], ns=(written, written))
    source = os.path.join(os.path.dirname(store.recording(0).path), "words.jsonl")
    entries = [Entry(path, path, path, "words", source, 1, 0) for path in store.column("path")]
    assert has_same_sources([store], entries, written)
    more = [*entries, entries[0]._replace(path="new.wav")]
    for changed in (entries, written + 1), (entries[1:], written), (more, written):
        if store.header["format"] == 1:
            with pytest.raises(hvdac.UserError, match="cannot tell whether its sources"):
                has_same_sources([store], *changed)
        else:
            assert not has_same_sources([store], *changed)


@pytest.mark.parametrize("task", ["codec", "ctc"])
@pytest.mark.slow
def test_a_run_resumes_as_it_would_have(version, task, capsys):
    folder, expected = version
    cli(capsys, "report", task)
    metric = ["--metric", "mel_distance"] * (task == "codec")
    assert json.loads(cli(capsys, "evaluate", task, "store", "--json", *metric).out)["recordings"]
    stores = "--train", "store", "--valid", "store"
    said = cli(capsys, "train", folder / f"{task}.yaml", *stores, "--out", task).err
    assert "Resuming from step 2" in said
    assert [line["loss"] for line in logged(task)] == pytest.approx(expected[task], rel=1e-3)


@pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda path: path.name)
@pytest.mark.slow
def test_the_other_families_models_tokens_and_runs_from_format_2_on(folder):
    unpack(folder / "families.tar.xz")
    for name, expected in json.loads(Path("families.json").read_text()).items():
        audio = hvdac.load(f"{name}/model.safetensors").decode(Store(f"{name}/codes").codes(0))
        np.testing.assert_allclose(audio.ravel()[500:508], expected["audio"], 1e-3, 1e-6)
        weights = load_weights(f"{name}/model.safetensors")  # which stores and runs know by these
        assert [weights.digest(), weights.encoder_digest()] == expected["digests"]
        hvdac.train(f"{name}/config.yaml", train="store", out=f"{name}/run")
        np.testing.assert_allclose(losses(f"{name}/run"), expected["losses"], rtol=1e-3)


@pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda path: path.name)
@pytest.mark.slow
def test_tracks_bitstreams_and_the_runs_that_learn_from_tracks(folder, capsys):
    unpack(folder / "tracks.tar.xz")
    stored = json.loads(Path("tracks.json").read_text())
    cli(capsys, "features", "verify", "store")
    assert Store("store").track("teacher", 1).tolist() == stored["peaks"]
    for name, expected in stored["runs"].items():
        codec = hvdac.load(f"{name}.safetensors")
        audio = codec.decode(codec.from_bytes(Path("speech.hvc").read_bytes()))
        np.testing.assert_allclose(audio[500:508], expected["audio"], 1e-3, 1e-5)
        hvdac.train(f"{name}.yaml", init=expected["init"], train="store", out=name)
        np.testing.assert_allclose(losses(name), expected["losses"], rtol=1e-3)


@pytest.mark.parametrize("task", ["codec", "ctc"])
def test_an_old_checkpoint_names_every_setting_of_today(version, task):
    today = dotted(load_config(version[0] / f"{task}.yaml").definition())
    assert today.keys() <= checkpoints.peek(Path(task)).definition.keys()


@pytest.mark.slow
def test_a_branch_knows_an_old_parent_by_its_digest_as_stored(version):
    config, file = version[0] / "codec.yaml", checkpoints.choose(Path("codec"), "latest")
    hvdac.train(config, train="store", out="branch", branch="codec", steps=3)
    [entry] = checkpoints.peek(Path("branch")).definition["--branch"]
    with safetensors.safe_open(file, "np") as stored:
        state = json.loads(stored.metadata()["hvdac"])["state"]
    assert entry["digest"] == checkpoints.digest(state | safetensors.numpy.load_file(file))


@pytest.mark.slow
def test_a_damaged_checkpoint_lets_no_added_setting_through(store):
    settings = {"train": store, "out": "run", "save_every": 1, "overrides": LIGHT}
    hvdac.train(MICRO, **settings, steps=2)
    os.truncate(checkpoints.choose(Path("run"), "latest"), 5000)
    with pytest.raises(hvdac.UserError, match=r"loss\.stft: null in the run"):
        hvdac.train(MICRO, **settings, loss={"stft": 5})
