"""The package outside the checkout, and Horovod's build."""

import importlib.metadata
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, cli, logged, run

from hvdac import UserError
from hvdac.cluster import build, doctor

pytestmark = pytest.mark.slow


def test_a_wheel_trains_with_no_mpi(corpus, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "hvdac", source / "hvdac")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    site = tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    run(*pip, "--target", site, source)
    for absent in ("mpi4py", "horovod"):
        (site / f"{absent}.py").write_text("raise ImportError('not on this machine')")
    env = {"PYTHONPATH": str(site)}
    assert str(site) in run(sys.executable, "-c", "import hvdac; print(hvdac.__file__)", env=env)
    extract = ["features", "extract", corpus, "--out", "store", "--sample-rate", 16000]
    run(site / "bin/hvdac", *extract, env=env)
    train = ["train", "tiny", "--train", "store", "--out", "run", "--steps", 1]
    run(site / "bin/hvdac", *train, "--set", "compile=false", env=env)
    assert logged("run")[0]["loss"] > 0
    run(site / "bin/hvdac", "report", "run", env=env)  # which needs the packaged page
    assert "</html>" in Path("run/report.html").read_text()


def test_an_installed_horovod_is_not_built_again(capsys):
    assert "is installed" in cli(capsys, "install-horovod").err


def test_the_cache_tells_torch_mpi_and_nccl_apart(monkeypatch):
    keys = {build.Variant(False).key(), build.Variant(True).key(), build.Variant(True, "90").key()}
    monkeypatch.setattr(build, "mpi_version", lambda: "another MPI")
    keys.add(build.Variant(False).key())
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "another torch")
    keys.add(build.Variant(False).key())
    assert len(keys) == 5


def test_a_source_with_another_hash_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Path("horovod.tar.gz").write_bytes(b"something else")
    with pytest.raises(UserError, match="SHA-256"):
        build.build_wheel(build.Variant(False), lambda *_: None, Path("horovod.tar.gz"))


def test_without_mpi_the_cure_is_named(tmp_path, monkeypatch):
    (tmp_path / "timeout").symlink_to(shutil.which("timeout"))
    for slow in ("torch", "dac"):
        (tmp_path / f"{slow}.py").write_text("raise ImportError('libtorch_cuda.so is missing')")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"without mpicxx.*apt-get install"):
        build.build_wheel(build.Variant(False), lambda *_: None)
    findings = {finding.part: finding for finding in doctor.examine()}
    assert "libopenmpi-dev" in findings["MPI"].cure
    assert "libtorch_cuda" in findings["dac"].found and "torchaudio" in findings["dac"].cure
