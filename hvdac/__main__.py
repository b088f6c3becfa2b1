"""The `hvdac` command."""

import sys

from hvdac.util import signals


def main() -> None:
    if sys.argv[1:2] == ["train"]:
        signals.catch()
    from hvdac.cli.main import run

    sys.exit(run())


if __name__ == "__main__":
    main()
