"""Commands that look at a run, or stop it."""

import json
import os
from pathlib import Path
from typing import Any

import click

from hvdac.cli.options import PATH, as_json, overwrite
from hvdac.util.console import clock, say, table


@click.command()
@click.argument("run", type=PATH)
@as_json
def status(run: Path, as_json: bool) -> None:
    """Show a run's state, progress, best score and checkpoints."""
    from hvdac.workflows import runs

    found = runs.status(run)
    click.echo(json.dumps(found) if as_json else _describe(run, found))


def _describe(run: Path, found: dict[str, Any]) -> str:
    from hvdac.engine.definition import describe_ancestor

    line = f"{run}: {found['state']}, step {found['step']:,}"
    if found["steps"]:
        line += f" of {found['steps']:,} ({found['step'] / found['steps']:.0%})"
    if found["eta_seconds"]:
        line += f", ETA {clock(found['eta_seconds'])}"
    lines = [line, *map(describe_ancestor, reversed(found["lineage"]))]
    if job := found["job"]:
        lines.append(f"Slurm job {job['id'] or '?'}: {job['state']}")
    if (last := found["metrics"]) and last.get("loss") is not None:
        lines.append(f"Loss: {last['loss']:.4g} at step {last['step']:,}")
    if best := found["best"]:
        lines.append(f"Best validation score: {best['score']:.4f} at step {best['step']:,}")
    if found["checkpoints"]:
        lines += ["Checkpoints:", *(f"  {one['path']}" for one in found["checkpoints"])]
    return "\n".join(lines)


@click.command()
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, help="The page to write.  [default: RUN/report.html]")
@overwrite
def report(run: Path, out: Path | None, overwrite: bool) -> None:
    """Write a run's curves and sounds as one self-contained HTML page."""
    from hvdac.workflows import runs

    say(f"Wrote {runs.report(run, out, overwrite)}.")


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=PATH)
@click.option("--out", type=PATH, help="Also write one HTML page, with curves and sounds.")
@overwrite
@as_json
def compare(folders: tuple[Path, ...], out: Path | None, overwrite: bool, as_json: bool) -> None:
    """Set runs side by side: their best and last scores, and the settings in which they differ."""
    from hvdac.report import comparison
    from hvdac.workflows import runs

    summary = runs.compare(folders, out, overwrite)
    tables = comparison.score_rows(summary), comparison.setting_rows(summary)
    click.echo(json.dumps(summary) if as_json else "\n\n".join(table(t) for t in tables if t))
    if caveat := comparison.caveat(summary):
        say(caveat)
    if out:
        say(f"Wrote {out}.")


@click.command()
@click.argument("run", type=PATH)
def stop(run: Path) -> None:
    """Ask a run to save and stop after its current step."""
    from hvdac.engine.run import ask_to_stop

    ask_to_stop(run)
    say(f"Asked {run} to stop. The command that started it resumes it.")


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "-n",
    "lines",
    type=click.IntRange(0),
    default=20,
    show_default=True,
    help="How many lines to print.",
)
@click.option("-f", "follow", is_flag=True, help="Go on printing as the log grows.")
def logs(run: Path, lines: int, follow: bool) -> None:
    """Print the end of a run's log, or of its Slurm job's output."""
    from hvdac.workflows import runs

    command = ["tail", "-n", str(lines)]
    if follow:
        command.append("-F")
    os.execvp("tail", [*command, "--", str(runs.log_file(run, may_appear=follow))])
