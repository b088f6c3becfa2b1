"""Finding the hostfile and the program in a launcher's command line."""

import os
from pathlib import Path

import pytest
from support import mpirun

from hvdac.cluster.hostfile import Hostfile


@pytest.mark.parametrize("flag", ["--wdir ./hvdac", "-x PYTHONPATH=/src/hvdac", "-x python"])
@pytest.mark.slow
def test_the_value_of_a_flag_is_not_taken_for_the_program(flag, tmp_path):
    Path("hvdac").mkdir()
    Path("hosts.txt").write_text("localhost slots=1\n")
    program = [*flag.split(), "hvdac", "train"]
    hostfile = Hostfile.of([*map(str, mpirun(1)), "--hostfile", "hosts.txt", *program])
    assert hostfile.command(tmp_path, os.environ)[-4:] == program


def test_a_wrapper_gets_a_warning(capsys):
    assert Hostfile.of(["mpirun", "--hostfile", "hosts", "./train.sh"]) is None
    assert "cannot leave out a lost host" in capsys.readouterr().err
