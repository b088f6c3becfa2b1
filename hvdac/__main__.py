"""The `hvdac` command."""

import os
import sys

from hvdac.util import signals


def main() -> None:
    # MPI and CMake may come from wheels, in an environment that is not activated.
    path, own = os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
    if own not in path.split(os.pathsep):
        os.environ["PATH"] = path + os.pathsep + own
    if sys.argv[1:2] == ["train"]:
        signals.catch()
    from hvdac.cli.main import run

    sys.exit(run())


if __name__ == "__main__":
    main()
