"""Whatever a release offered is still offered. interface.py says what is compared."""

import contextlib
import json

import pytest
from released import interface

import hvdac
from hvdac.cli import main

RELEASES = sorted(interface.HERE.glob("*.json"))
# Without --format, `export` chooses by the model. For every model of 0.1.0 that is still "dac", as
# test_weights.py shows.
WIDENED = [("export", "--format", "default")]
# The default time is still 24 hours, which SBATCH_TIMELIMIT beats as it always did.
WIDENED += [("submit", "--time", "default")]


def broken(released, today, path=()):
    """The paths at which `released` is not a subset of `today`."""
    if not (isinstance(released, dict) and isinstance(today, dict)):
        takes_more = str(path[-1]).startswith("argument") and today == -1
        # `auto` draws by recording too, but for lopsided groups: see test_rules.py.
        if (path[-2:], released, today) == (("data", "by"), "recording", "auto"):
            return []
        needs_fewer = path[-1] == "required" and (
            set(today.split()) <= set(released.split())
            if isinstance(today, str)
            else today is False
        )
        return (
            [] if released == today or takes_more or needs_fewer or path[-3:] in WIDENED else [path]
        )
    found = []
    for key, value in released.items():
        if key in today:
            found += broken(value, today[key], (*path, key))
        elif key != "choices" and (*path, key)[-3:] not in WIDENED:  # any text has the old choices
            found.append((*path, key))
    return found


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.slow
def test_every_release_is_a_subset_of_today():
    today = interface.describe()
    assert RELEASES
    for release in RELEASES:
        assert broken(json.loads(release.read_text()), today) == [], release.stem


def test_a_removed_name_or_a_new_required_argument_is_noticed(store, monkeypatch):
    released = json.loads((interface.HERE / "0.1.0.json").read_text())
    monkeypatch.setattr(hvdac, "__all__", [name for name in hvdac.__all__ if name != "Mean"])
    monkeypatch.setattr(hvdac.Store, "mel", lambda self, number, bands: None)
    with contextlib.chdir(store.parent):
        (store.parent / "store").symlink_to(store)
        today = json.loads(json.dumps(interface.python_api()))
    assert broken(released["python"], today) == [("Mean",), ("Store", "mel", "required")]

    stop, report = (main.hvdac.commands[name] for name in ("stop", "report"))
    monkeypatch.delitem(main.hvdac.commands, stop.name)
    monkeypatch.setattr(report, "params", [one for one in report.params if one.name != "out"])
    found = broken(released["commands"], interface.commands(main.hvdac))
    assert found == [("report", "--out"), ("stop",)]
