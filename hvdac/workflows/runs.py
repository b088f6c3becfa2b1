"""Looks at a run from outside: its status, its log, its report, and other runs beside it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hvdac.cluster import slurm
from hvdac.engine.run import LOG, read_status
from hvdac.util.errors import UserError
from hvdac.util.files import atomic
from hvdac.util.outputs import Outputs, begins_with

_PAGE = rb"<!doctype html>.*?<title>([^<]*: hvdac report|hvdac: runs side by side)</title>"


def status(run: Path) -> dict[str, Any]:
    """Returns the run's state, progress, checkpoints and Slurm job."""
    found = read_status(run) | {"job": slurm.job_status(run)}
    has_begun = found["steps"] or found["checkpoints"] or found["state"] == "starting"
    if not (has_begun or found["job"]):
        raise UserError(f"{run} is not a run. Give the --out folder of `hvdac train`.")
    if found["job"] and not found["steps"] and found["state"] == "stopped":
        found["state"] = "submitted"
    return found


def log_file(run: Path, may_appear: bool) -> Path:
    """Returns the Slurm job's log, which has all of the run's lines, or else the run's own."""
    own, jobs = run / LOG, run / slurm.LOG
    both_exist = own.exists() and jobs.exists()
    was_resumed_by_hand = both_exist and own.stat().st_mtime > jobs.stat().st_mtime + 5
    log = jobs if (run / slurm.JOB).exists() and not was_resumed_by_hand else own
    if not log.exists() and not (may_appear and log == jobs):
        raise UserError(f"{run} has no log yet. See `hvdac status`.")
    return log


def report(run: Path, out: Path | None, overwrite: bool) -> Path:
    """Writes the run's report, and returns its path."""
    from hvdac.report.page import render  # matplotlib is slow to import, and `status` needs none

    out = out or run / "report.html"
    _write_page(out, lambda: render(run), overwrite)
    return out


def compare(runs: Sequence[Path], out: Path | None, overwrite: bool) -> dict[str, Any]:
    """Returns the runs' scores, curves and differing settings, and writes any page of them."""
    from hvdac.report import comparison

    read = comparison.read_runs(runs)
    if out:
        _write_page(out, lambda: comparison.render(read), overwrite)
    return comparison.summarise(read)


def _write_page(path: Path, render: Callable[[], str], overwrite: bool) -> None:
    Outputs(overwrite=overwrite).check(path, "a page", begins_with(_PAGE))
    page = render()
    with atomic(path) as temporary:
        temporary.write_text(page, "utf-8", "replace")
