"""The `hvdac` command."""

import gc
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
    # Torch has so many objects that full collections would add seconds to each start and exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    from hvdac.cli.main import run

    status = run()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    main()
