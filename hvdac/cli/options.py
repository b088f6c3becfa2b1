"""Kinds of argument that several commands take."""

import re
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path, readable=False)  # checked later: other nodes may not see it
COUNT = click.IntRange(min=1)
as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
)
checkpoint = click.option(
    "--checkpoint",
    default="latest",
    show_default=True,
    help="Which checkpoint of a run to use: latest, best, a step, or a milestone's name.",
)
device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    show_default=True,
    help="With auto, each rank takes a GPU if there are GPUs.",
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace a file even if it is an input, or not hvdac's own."
)
trust = click.option(
    "--trust",
    metavar="CONFIG_OR_MODULE",
    help="For a codec of your own class: the run's config, or the module's file or name. Its code "
    "is imported.",
)


def model_options(command: Any) -> Any:
    """Adds the flags of a command that runs a trained codec."""
    return checkpoint(device(trust(command)))


class Duration(click.ParamType):
    """Reads seconds from a number with a unit, or from Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        seconds = 0.0
        if found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", str(value)):
            seconds = float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]
        elif found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(value)):
            parts = zip(found.groups("0"), (86400, 3600, 60, 1), strict=True)
            seconds = sum(int(part) * unit for part, unit in parts)
        if not seconds:
            self.fail(f"{value!r} is no duration. Write 90s, 30m, 12h, 2d or 12:00:00.", param, ctx)
        return seconds
