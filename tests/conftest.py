import gc
import os
from pathlib import Path

import pytest
import support
from hypothesis import HealthCheck, settings
from support import make_store, random_texts, stock_model, write_corpus, write_manifest

from hvdac.cluster.gpus import has_gpu

# Tests run side by side, where OpenMP's spinning threads would slow each other tenfold.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # so that the GPU's kernels run on CPU tensors

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    support.is_slow = bool(item.get_closest_marker("slow"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def store(corpus, tmp_path_factory):
    """Two groups at 16 kHz. Tests that change a store copy it first."""
    return make_store(tmp_path_factory.mktemp("stores") / "main", corpus / "low", corpus / "high")


@pytest.fixture(scope="session")
def stereo_store(tmp_path_factory):
    from families import make_stereo_store

    return make_stereo_store(tmp_path_factory.mktemp("stereo"))


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """With transcripts and log-mel frames."""
    folder = tmp_path_factory.mktemp("words")
    return make_store(folder / "store", write_manifest(folder, random_texts(60)), mel=20)


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.pth"
    stock_model().save(path, package=False)
    return path


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no ../shared with real audio beside the checkout")
    return folder


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):  # so that no test reaches a developer's own service or account
        if name.startswith(("AWS_", "MLFLOW_", "SBATCH_", "WANDB_")):
            monkeypatch.delenv(name)
