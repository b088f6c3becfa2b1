import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import make_store, write_corpus

# Tests run side by side, where OpenMP's spinning threads would slow each other tenfold.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def store(corpus, tmp_path_factory):
    """Two groups at 16 kHz. Tests that change a store copy it first."""
    return make_store(tmp_path_factory.mktemp("stores") / "main", corpus / "low", corpus / "high")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared with real audio beside the checkout")
    return folder


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
