"""Commands that use a trained codec."""

from pathlib import Path

import click

from hvdac.cli.options import PATH
from hvdac.console import say
from hvdac.errors import UserError

_checkpoint = click.option(
    "--checkpoint",
    default="latest",
    show_default=True,
    help="Of a run: latest, best, a step, or a milestone's name.",
)


@click.command()
@click.argument("run", type=PATH)
@click.option("--out", required=True, type=PATH, help="The weights file to write.")
@click.option("--format", "kind", type=click.Choice(["dac"]), default="dac", show_default=True)
@_checkpoint
def export(run: Path, out: Path, kind: str, checkpoint: str) -> None:
    """Write a run's generator as weights that Descript's package loads."""
    from hvdac.tasks.codec import weights

    if out.is_dir():
        raise UserError(f"{out} is a folder. Give a file's name, such as {out / 'weights.pth'}.")
    weights.save_dac(weights.load(run, checkpoint), out)
    say(f"Wrote {out}.")
