"""How long each candidate is timed: as the user says, or only as long as it may still win."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..trial import Method, Trial

QUICK = Method(number=1, repeat=1, min_repeat_ms=1)
"""The first timing when the user gives no settings. A millisecond of calls hides the clock's own
cost from a kernel of microseconds; a slow kernel is called only twice."""
_MAY_WIN = 2.0
_SHORT_SHARE = 0.025
_LEAST_TIMED_S = 0.001
_ADAPTIVE_TIMED_S = 0.002
_SLOW_CALL_S = 0.05
_MAX_FINALISTS = 12
"""They are timed in turn on one device, while the others are idle."""
LEAST_S = 1e-12


class Effort(NamedTuple):
    verify: bool = True
    adaptive: bool = False
    disturbed: bool = False
    """Compilers shared a host with the devices during the first timings."""

    @property
    def close(self) -> float:
        """A candidate that may be within this ratio of the best is a finalist, if there is room."""
        return 1.6 if self.disturbed else 1.25

    def finalists(self, candidates: int) -> int:
        rough = self.adaptive or self.disturbed
        wanted = max(5, candidates // 8) if rough else max(3, candidates // 16)
        return min(wanted, _MAX_FINALISTS)

    def shortened(self, trial: Trial, call_s: float, repeat: int) -> Trial:
        """For a further timing, of which there are several."""
        method, call_s = trial.method, max(call_s, LEAST_S)
        if self.adaptive:
            timed_s = _ADAPTIVE_TIMED_S
        else:
            first_s = max(method.number * call_s, method.min_repeat_ms / 1000)
            timed_s = max(_SHORT_SHARE * first_s, _LEAST_TIMED_S)
        number = math.ceil(min(timed_s / call_s, 10**6))
        method = replace(
            method,
            number=method.number if method.cache_flush else number,  # It flushes once a repeat.
            repeat=repeat if call_s < _SLOW_CALL_S else 1,
            min_repeat_ms=0,
            alloc_repeat=1,
            again_below_s=0,
        )
        return replace(trial, method=method)


def repeated_if_near_best(trial: Trial, best_s: float) -> Trial:
    """A quick timing that is repeated, in the same session, if it comes near the best so far."""
    return replace(trial, method=replace(trial.method, again_below_s=_MAY_WIN * best_s))
