"""Staging to and from a real S3 server, rclone's, on the loopback interface."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import Job, cli, flip_a_byte, need, run, voice, write

import hvdac
from hvdac import Store
from hvdac.cluster.supervisor import search_path
from hvdac.util.remote import Remote
from hvdac.workflows.extract import extract

URL = "s3://bucket/corpora/speech"


@pytest.fixture
def objects(monkeypatch):
    """The folder in which the server keeps the objects under URL."""
    rclone = shutil.which("rclone", path=search_path())
    need(rclone and " s3 " in run(rclone, "serve", "--help"), "rclone 1.65 or later")
    Path("served/bucket").mkdir(parents=True)
    # Its cache of folders stays on: with a lifetime of 0, each folder's timer spins on a core.
    options = "--addr=127.0.0.1:0", "--auth-key=key,secret", "--config="
    with Job(rclone, "serve", "s3", "served", *options) as server:
        server.wait_for("http://127.0.0.1:")
        for name, value in {
            "AWS_ENDPOINT_URL": re.findall(r"http://127.0.0.1:\d+", server.output)[0],
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",  # so that ours finds damage
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        yield Path("served/bucket/corpora/speech")


@pytest.mark.slow
def test_a_track_goes_there_and_back_and_grows(objects, capsys):
    for number in range(2):
        write(f"in/{number}.wav", voice(1, seed=number))
        store = extract("in", "store", sample_rate=16000, append=True)
        hvdac.add_track("store", "firsts", lambda n, own=store: own.audio(n)[::80], hop=80)
        assert "copied 3 files" in cli(capsys, "features", "stage", "store", URL).err
        assert "copied 3 files" in cli(capsys, "features", "stage", URL, "copy").err
        assert (Store("copy").track("firsts", number) == store.audio(number)[::80]).all()


@pytest.mark.slow
def test_there_and_back_and_after_an_append(objects, capsys):
    for number, copies in enumerate(["copied 2 files; 0", "copied 2 files; 2"]):
        write(f"in/{number}.wav", voice(1, seed=number))
        store = extract("in", "store", sample_rate=16000, append=True)
        assert copies in cli(capsys, "features", "stage", "store", URL).err
        assert copies in cli(capsys, "features", "stage", URL, "back").err
        assert Store("back").header == store.header
    cli(capsys, "features", "verify", "back")

    flip_a_byte(objects / "shard-00001.h5")
    said = cli(capsys, "features", "stage", URL, "damaged", status=2).err
    assert f"{URL} is damaged: shard-00001.h5" in said and not Path("damaged/store.json").exists()
    Remote(URL).remove("shard-00001.h5")
    assert "copied 1 files" in cli(capsys, "features", "stage", "store", URL).err
    cli(capsys, "features", "stage", URL, "damaged")


@pytest.mark.slow
def test_an_interrupted_upload_is_no_store_and_carries_on(objects, store, capsys):
    flip_a_byte(shutil.copytree(store, Path("bad")) / "index.h5")
    assert "index.h5" in cli(capsys, "features", "stage", "bad", URL, status=2).err
    assert "no finished store" in cli(capsys, "features", "stage", URL, "back", status=2).err
    assert "copied 1 files; 1 were" in cli(capsys, "features", "stage", store, URL).err


@pytest.mark.slow
def test_what_is_refused(objects, store, words, capsys, monkeypatch):
    cli(capsys, "features", "stage", store, URL)
    assert "another store" in cli(capsys, "features", "stage", words, URL, status=2).err
    said = cli(capsys, "features", "stage", store, "s3://bucket/corpora", status=2).err
    assert "something other than a store" in said
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "credentials" in cli(capsys, "features", "stage", URL, "back", status=2).err


def test_a_file_url_and_a_storage_with_real_folders(store, capsys):
    for url in (Path("new folder/copy").absolute().as_uri(), f"local://{Path.cwd()}/deep/er"):
        assert "copied 2 files" in cli(capsys, "features", "stage", store, url).err
        assert "copied 0 files" in cli(capsys, "features", "stage", store, url).err
        cli(capsys, "features", "stage", url, "back")
    for folder in ("new folder/copy", "deep/er", "back"):
        cli(capsys, "features", "verify", folder)
        assert not Path(folder, ".hvdac-unfinished").exists()


@pytest.mark.slow
def test_a_corpus_in_a_bucket_gives_the_store_that_its_folder_does(objects, capsys):
    for number in range(3):
        write(objects / f"loose/wavs/{number}.wav", voice(0.5, seed=number))
    (objects / "loose/metadata.csv").write_text("0|zero\n1|one\n2|two\n")
    for kind in ("gztar", "zip"):
        shutil.make_archive(objects / "packed" / kind, kind, objects / "loose")
    wanted = extract(objects / "loose", "folder", sample_rate=16000).header["digest"]
    for source in ("loose", "loose/metadata.csv", "packed/gztar.tar.gz", "packed/zip.zip"):
        command = "features", "extract", f"{URL}/{source}", "--sample-rate=16000", "--strict"
        cli(capsys, *command, "--out", out := f"stores/{Path(source).name}")
        store = Store(out)
        assert store.header["digest"] == wanted and store.recording(0).path.startswith(URL)
        assert "up to date" in cli(capsys, *command, "--out", out).err
    assert (
        "does not exist"
        in cli(capsys, *command[:2], f"{URL}/gone", *command[3:], "--out=x", status=2).err
    )
