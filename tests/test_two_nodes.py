"""mpirun across two nodes that share no disk for the run."""

import numpy as np
import pytest
from nodes import two_nodes
from support import MICRO, TOY, Job, cli, logged, losses, need_root, run

from hvdac import Store


@pytest.fixture
def nodes(tmp_path):
    need_root("ip", "unshare", "mpirun")
    with two_nodes(tmp_path) as made:
        yield made


def test_horovod_sees_two_nodes(nodes, tmp_path):
    script = tmp_path / "look.py"
    script.write_text("import horovod.torch as h\nh.init()\nprint(f'cross size {h.cross_size()}')")
    assert run(*nodes.launch(), "python", script).count("cross size 2") == 2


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
    train = [TOY, "--train", store, "--steps", 40, "--save-every", 2]
    cli(capsys, "train", *train, "--out", "unbroken")
    launch = [*nodes.launch(), "--restarts 1 hvdac train", *train, "--out", "run"]
    with Job(*launch, env={"PAUSE": "0.1"}) as job:
        job.wait_for("step 6/")
        nodes.lose_the_second()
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
