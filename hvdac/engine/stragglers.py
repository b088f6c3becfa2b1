"""Finds a rank that holds the others up for a long time."""

import statistics
from collections.abc import Sequence

_SLOWER = 1.25  # times the work of the median rank
_NOTICEABLE_SECONDS = 0.01  # in one step
_LINES_IN_A_ROW = 3
_STEPS_IN_A_ROW = 10


class Stragglers:
    """Is told at each log line how long each rank has worked in a step, without its waits."""

    def __init__(self) -> None:
        self._spells: dict[int, list[int]] = {}  # for each slow rank, the steps of each slow line

    def check(self, ranks: Sequence[tuple[float, str]], steps: int) -> str | None:
        """Takes each rank's seconds and host. Returns a warning, once for each slow spell."""
        usual = statistics.median_low(seconds for seconds, _ in ranks)
        limit = max(_SLOWER * usual, usual + _NOTICEABLE_SECONDS)
        self._spells = {
            rank: [*self._spells.get(rank, []), steps]
            for rank, (seconds, _) in enumerate(ranks)
            if seconds > limit
        }
        new = [
            rank
            for rank, spell in self._spells.items()
            if _is_persistent(spell) and not _is_persistent(spell[:-1])
        ]
        if not new:
            return None
        slowest = max(new, key=lambda rank: ranks[rank][0])
        seconds, host = ranks[slowest]
        return (
            f"Warning: rank {slowest} on {host} has been slow for {sum(self._spells[slowest]):,} "
            f"steps. It works {seconds:.3g} s in a step, and the median rank {usual:.3g} s. Check "
            "that node's device, disk and other jobs, and that the ranks divide the batch evenly."
        )


def _is_persistent(spell: Sequence[int]) -> bool:
    return len(spell) >= _LINES_IN_A_ROW and sum(spell) >= _STEPS_IN_A_ROW
