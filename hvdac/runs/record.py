"""Records each launch in the run's folder: its settings, and its command line."""

import os
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdac.config.loading import Config
from hvdac.util.credentials import masked
from hvdac.util.files import atomic, fingerprint, writing
from hvdac.util.outputs import Outputs
from hvdac.util.settings import to_yaml

_HEADING = "# The settings of this run's latest launch, as hvdac wrote them."


class Record:
    """A tracker that writes `config.yaml` and `commands.txt`."""

    def __init__(self, config: Config) -> None:
        self._settings, self._outputs = masked(to_yaml(config.values())), Outputs(config.files)

    def begin(self, folder: Path, step: int, definition: Mapping[str, Any]) -> None:
        for path in (folder / "config.yaml", folder / "config.hvdac.yaml"):
            if not self._outputs.reason_to_keep(path, "a config", _is_as_written):
                text = f"{_HEADING} {_checksum(self._settings)}\n{self._settings}"
                with atomic(path) as temporary:
                    temporary.write_text(text, "utf-8")
                break
        command = f"cd {shlex.quote(os.getcwd())} && {shlex.join(map(masked, sys.orig_argv))}"
        with writing(folder / "commands.txt") as path, path.open("ab") as file:
            file.write(os.fsencode(f"# {time.strftime('%Y-%m-%d %H:%M:%S')}\n{command}\n"))

    def log(self, step: int, numbers: object, samples: object) -> None:
        pass

    def close(self, state: str) -> None:
        pass


def _checksum(settings: str) -> str:
    return f"Checksum: {fingerprint(settings)[:8]}"


def _is_as_written(path: Path) -> bool:
    """Tells hvdac's file from a user's edited copy. A heading may lack its checksum."""
    heading, _, settings = path.read_text("utf-8", "replace").partition("\n")
    return heading in (f"{_HEADING} {_checksum(settings)}", _HEADING)
