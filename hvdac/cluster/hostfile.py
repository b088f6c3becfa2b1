"""Fits a launcher's command line to the hosts that still answer."""

import itertools
import re
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hvdac.util.console import say
from hvdac.util.errors import TransientError
from hvdac.util.files import read_text

_FILE_FLAGS = "--hostfile", "-hostfile", "--machinefile", "-machinefile", "-f"
_COUNT_FLAGS = "-np", "--np", "-n", "--n", "--num-proc"
_PROGRAM = re.compile(r"hvdac|python[\d.]*")
_ANSWER_SECONDS = 30


class Host(NamedTuple):
    name: str
    slots: int
    line: str  # as the user wrote it


def read_hosts(path: Path) -> list[Host]:
    """Reads Open MPI's `NAME slots=N`, MPICH's `NAME:N`, or a line for each slot."""
    hosts = []
    for line in read_text(path).splitlines():
        if line := line.partition("#")[0].strip():
            slots = re.search(r"(?:\sslots\s*=\s*|^[^\s:]+:)(\d+)", line)
            hosts.append(Host(re.split(r"[\s:]", line)[0], int(slots[1]) if slots else 1, line))
    return hosts


class Hostfile:
    """The hostfile of a command line, which is read again before each restart."""

    def __init__(self, command: Sequence[str], file_at: int, program_at: int) -> None:
        self._command, self._file_at, self._program_at = list(command), file_at, program_at
        self._count_at = _value_of(_COUNT_FLAGS, command[:program_at])
        self._path = Path(command[file_at])
        self._at_first = read_hosts(self._path)
        self.has_lost_rank_zero = False

    @classmethod
    def of(cls, command: Sequence[str]) -> "Hostfile | None":
        """Returns None unless the command has a hostfile, and runs hvdac or Python."""
        places = (
            i for i, word in enumerate(command) if _is_program(word) and command[i - 1] != "-x"
        )
        program_at = next(places, 0)
        launcher = []
        for word in command[:program_at]:
            flag, _, value = word.partition("=")
            launcher += [flag, value] if value and flag in (*_FILE_FLAGS, *_COUNT_FLAGS) else [word]
        if file_at := _value_of(_FILE_FLAGS, launcher):
            return cls([*launcher, *command[program_at:]], file_at, len(launcher))
        if not program_at and any(word.partition("=")[0] in _FILE_FLAGS for word in command):
            say(
                "Warning: a restart cannot leave out a lost host, since it is not clear where the "
                "launcher's flags end. Launch `hvdac` or `python` itself, and not a wrapper."
            )
        return None

    def command(self, folder: Path, env: Mapping[str, str]) -> list[str]:
        """Returns the command for the hosts that answer now. It keeps their list in `folder`."""
        hosts = read_hosts(self._path)
        lines = {host.name: host.line for host in hosts}
        with ThreadPoolExecutor(32) as pool:
            files = (folder / f"host-{number}" for number in range(len(lines)))
            answers = list(pool.map(self._answers, lines.values(), files, itertools.repeat(env)))
        silent = [name for name, answer in zip(lines, answers, strict=True) if not answer]
        alive = [host for host in hosts if host.name not in silent]
        if not alive:
            raise TransientError(f"No host in {self._path} answers. Check them, and launch again.")
        self.has_lost_rank_zero = alive[0].name != self._at_first[0].name
        command = self._with_hosts([host.line for host in alive], folder / "hosts")
        if self._count_at and command[self._count_at].isdecimal():
            # A spare host takes a lost one's ranks. With none, each slot keeps the ranks it had.
            asked = int(command[self._count_at])
            per_slot = max(asked / sum(host.slots for host in self._at_first), 1)
            ranks = min(asked, round(per_slot * sum(host.slots for host in alive)))
            command[self._count_at] = str(ranks)
        if silent:
            say(f"Leaving out the hosts that do not answer: {', '.join(silent)}.")
        return command

    def _answers(self, line: str, file: Path, env: Mapping[str, str]) -> bool:
        """Asks the launcher itself, which knows how this site reaches a host."""
        probe = self._with_hosts([line], file)[: self._program_at]
        if self._count_at:
            probe[self._count_at] = "1"
        limited = ["timeout", "--kill-after=5", str(_ANSWER_SECONDS), *probe, "true"]
        done = subprocess.run(limited, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        return done.returncode == 0

    def _with_hosts(self, lines: Sequence[str], file: Path) -> list[str]:
        file.write_text("".join(f"{line}\n" for line in lines))
        command = list(self._command)
        command[self._file_at] = str(file)
        return command


def _is_program(word: str) -> bool:
    """A flag's value may end alike, as in `--wdir /home/hvdac` or `-x PYTHONPATH=/src/hvdac`."""
    is_value = "=" in word or ("/" in word and Path(word).is_dir())
    return bool(_PROGRAM.fullmatch(Path(word).name)) and not is_value


def _value_of(flags: Sequence[str], words: Sequence[str]) -> int | None:
    """Returns the place of the word that follows one of these flags."""
    return next((i + 1 for i, word in enumerate(words[:-1]) if word in flags), None)
