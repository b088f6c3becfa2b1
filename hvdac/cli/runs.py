"""Commands that look at a run, or stop it."""

import json
import os
from pathlib import Path
from typing import Any

import click

from hvdac.cli.options import PATH, as_json
from hvdac.util.console import clock, say
from hvdac.util.errors import UserError


@click.command()
@click.argument("run", type=PATH)
@as_json
def status(run: Path, as_json: bool) -> None:
    """Show a run's state, progress, best score and checkpoints."""
    from hvdac.cluster.slurm import job_status
    from hvdac.engine.run import read_status

    found = read_status(run) | {"job": job_status(run)}
    if not (found["steps"] or found["checkpoints"] or found["job"]):
        if found["state"] != "starting":
            raise UserError(f"{run} is not a run. Give the --out folder of `hvdac train`.")
    elif found["job"] and not found["steps"] and found["state"] == "stopped":
        found["state"] = "submitted"
    click.echo(json.dumps(found) if as_json else _describe(run, found))


def _describe(run: Path, found: dict[str, Any]) -> str:
    line = f"{run}: {found['state']}, step {found['step']:,}"
    if found["steps"]:
        line += f" of {found['steps']:,} ({found['step'] / found['steps']:.0%})"
    if found["eta_seconds"]:
        line += f", ETA {clock(found['eta_seconds'])}"
    lines = [line]
    if job := found["job"]:
        lines.append(f"Slurm job {job['id']}: {job['state']}")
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
def report(run: Path, out: Path | None) -> None:
    """Write one HTML page of a run's curves and sounds, which needs no other file."""
    from hvdac.report.page import render
    from hvdac.util.files import atomic

    page, out = render(run), out or run / "report.html"
    with atomic(out) as aside:
        aside.write_text(page, "utf-8", "replace")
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
@click.option("-n", "lines", type=click.IntRange(0), default=20, show_default=True, help="Lines.")
@click.option("-f", "follow", is_flag=True, help="Go on printing as the log grows.")
def logs(run: Path, lines: int, follow: bool) -> None:
    """Print the end of a run's log; for a Slurm job, of all that the job printed."""
    from hvdac.cluster import slurm
    from hvdac.engine.run import LOG

    own, jobs = run / LOG, run / slurm.LOG
    # The job's log has all of the run's lines, unless the run has since been resumed by hand.
    behind = own.exists() and jobs.exists() and own.stat().st_mtime > jobs.stat().st_mtime + 5
    log = jobs if (run / slurm.JOB).exists() and not behind else own
    if not log.exists() and not (follow and log == jobs):
        raise UserError(f"{run} has no log yet. See `hvdac status`.")
    os.execvp("tail", ["tail", "-n", str(lines), *["-F"] * follow, "--", str(log)])
