"""mpirun across two nodes that share no disk for the run."""

import json
from pathlib import Path

import numpy as np
import pytest
from nodes import two_nodes
from support import MICRO, TOY, Job, cli, logged, losses, need_root, run, wait_until

from hvdac import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes(tmp_path):
    need_root("ip", "unshare", "mpirun")
    with two_nodes(tmp_path) as made:
        yield made


LOOK = """
import json, os, psutil, horovod.torch as hvd
hvd.init()
own = psutil.Process()
lines = [word for process in (own, *own.parents()) for word in process.cmdline()]
json.dump([hvd.cross_size(), dict(os.environ), lines], open(f"seen-{hvd.rank()}.json", "w"))
"""


def test_horovod_sees_two_nodes_with_one_environment_and_no_secret_on_a_command_line(nodes):
    Path("look.py").write_text(LOOK)
    names = "AWS_ENDPOINT_URL HF_HUB_OFFLINE WANDB_MODE MLFLOW_TRACKING_URI https_proxy MY_OWN"
    env = {name: f"it's {name}" for name in names.split()} | {"AWS_SECRET_ACCESS_KEY": "s3cr3t"}
    run(
        *nodes.launch(), "-x TYPED=typed python look.py", env=env | {"TYPED": "no", "DISPLAY": ":0"}
    )
    for rank in range(2):
        size, seen, lines = json.loads(Path(f"seen-{rank}.json").read_text())
        assert size == 2 and env.items() <= seen.items() and seen["TYPED"] == "typed"
        assert "s3cr3t" not in " ".join(lines) and ("DISPLAY" in seen) == (rank == 0)


def test_staging_then_resuming_where_only_rank_zero_sees_the_run(nodes, store, capsys):
    near, far = nodes.disks
    copy, folder = nodes.local_disk / "store", nodes.local_disk / "run"
    said = run(*nodes.launch((2, 1)), "hvdac features stage", store, copy)
    assert said.count("copied") == 2  # once a node
    cli(capsys, "train", MICRO, "--train", store, "--out", "unbroken")
    cli(capsys, "train", MICRO, "--train", store, "--out", near / "run", "--steps", 2)
    said = run(*nodes.launch(), "hvdac train", MICRO, "--train", copy, "--out", folder)
    assert "Resuming from step 2 on 2 ranks" in said
    assert [path.name for path in far.iterdir()] == ["store"]
    assert [line["step"] for line in logged(near / "run")] == [1, 2, 3, 4]
    assert losses(near / "run")[-1][1] == pytest.approx(losses("unbroken")[-1][1], rel=1e-3)


def test_a_restart_leaves_out_a_node_that_is_lost(nodes, store, capsys):
    train = [TOY, "--train", store, "--save-every", 2]
    cli(capsys, "train", *train, "--out", "unbroken")
    launch = [*nodes.launch(), "--restarts 1 hvdac train", *train, "--out", "run"]
    with Job(*launch, env={"HOLD": "7"}) as job:
        wait_until(lambda: job.output.count("held") == 2 or job.process.poll() is not None)
        nodes.lose_the_second()
        Path("release").touch()
        assert job.wait() == 0, job.output
    assert f"do not answer: {nodes.names[1]}." in job.output
    assert "on 2 ranks" in job.output and "on 1 rank" in job.output.partition("Resuming")[2]
    np.testing.assert_allclose(losses("run"), losses("unbroken"), rtol=1e-9)


def test_extraction_across_nodes_needs_a_shared_folder(nodes, corpus, store, tmp_path):
    extract = ["hvdac features extract", corpus / "low", corpus / "high", "--sample-rate 16000"]
    said = run(*nodes.launch(), *extract, "--out", nodes.local_disk / "store", status=2)
    assert "Error on rank 1" in said and "all nodes share" in said
    run(*nodes.launch(), *extract, "--out", tmp_path / "store")
    assert Store("store").header["digest"] == Store(store).header["digest"]
