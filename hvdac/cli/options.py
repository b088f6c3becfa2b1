"""Kinds of argument that several commands take."""

import re
from pathlib import Path
from typing import Any, Literal

import click

PATH = click.Path(path_type=Path, readable=False)  # checked later: other nodes may not see it
COUNT = click.IntRange(min=1)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
checkpoint = click.option(
    "--checkpoint",
    default="latest",
    show_default=True,
    help="Of a run: latest, best, a step, or a milestone's name.",
)
Device = Literal["auto", "cpu", "cuda"]
device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)


class Duration(click.ParamType):
    """Seconds, from a number with a unit, or from Slurm's [DAYS-]HOURS:MINUTES:SECONDS."""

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
