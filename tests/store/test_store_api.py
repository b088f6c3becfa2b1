"""Making and reading stores from Python."""

import multiprocessing
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import mpirun, run, voice, write

from hvdac import Store, UserError
from hvdac.workflows.extract import extract

SCRIPT = """
from hvdac.workflows.extract import extract
print("started\\n", end="", flush=True)
store = extract(["in"], "store", sample_rate=16000, workers=2)
print(f"got {len(store)} of {len(store.audio(2))}\\n", end="", flush=True)
"""


@pytest.fixture
def three_shards():
    for seed in range(3):
        write(f"in/{seed}.wav", np.tile(voice(1, 48000, seed=seed), 12), 48000)


def test_extract_leaves_the_hosts_own_processes_alone(three_shards):
    own = multiprocessing.get_context("fork").Process(target=signal.pause)
    own.start()
    try:
        before = psutil.Process().children()
        store = extract("in", "store", sample_rate=16000, workers=2)
        assert store.lengths.tolist() == [192000] * 3 and len(store.header["files"]) == 4
        assert own.is_alive() and psutil.Process().children() == before
    finally:
        own.kill()
        own.join()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_every_rank_gets_the_store(three_shards, ranks):
    Path("script.py").write_text(SCRIPT)
    said = run(*(mpirun(ranks) if ranks > 1 else []), sys.executable, "script.py")
    assert said.count("started") == said.count("got 3 of 192000") == ranks


@pytest.mark.parametrize(
    ("sources", "arguments", "message"),
    [
        (None, {"sample_rate": 16000}, "either SOURCES or --recipe"),
        (["in"], {}, "Give --sample-rate"),
        (["in"], {"sample_rate": 16}, "sample_rate is 16"),
        (["in"], {"sample_rate": 16000, "channels": "both"}, "channels is 'both'"),
        (["in"], {"sample_rate": 16000, "workers": 0}, "workers is 0"),
        (["in"], {"sample_rate": 16000}, "does not exist"),
    ],
)
def test_extract_checks_what_the_command_checks(sources, arguments, message):
    with pytest.raises(UserError, match=message):
        extract(sources, "store", **arguments)
    assert not Path("store").exists()


@given(st.integers(-60, 60), st.none() | st.integers(-60, 60))
def test_a_window_of_frames_is_a_slice(words, start, stop):
    with Store(words) as store:
        np.testing.assert_array_equal(store.mel(3, start, stop), store.mel(3)[start:stop])


class Recordings(torch.utils.data.Dataset):
    def __init__(self, store):
        self.store = store

    def __len__(self):
        return len(self.store)

    def __getitem__(self, number):
        return self.store.audio(number), self.store.mel(number), self.store.recording(number).text


@pytest.mark.parametrize(("start_method", "workers"), [("fork", 2), ("spawn", 1)])
@pytest.mark.slow
def test_a_store_works_in_a_data_loader(words, start_method, workers):
    dataset = Recordings(Store(words))
    wanted = [dataset[number] for number in range(len(dataset))]  # so that its files are open
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=workers, multiprocessing_context=start_method, timeout=120
    )
    for found, (audio, mel, text) in zip(loader, wanted, strict=True):
        np.testing.assert_array_equal(found[0], audio)
        np.testing.assert_array_equal(found[1], mel)
        assert found[2] == text


def test_a_pickled_store_is_small(words):
    assert len(pickle.dumps(Store(words))) < 1000
