"""A batch whose first timings run while it is still being filled."""

import asyncio
import queue
from collections.abc import Callable, Hashable, Sequence

from tunefleet_protocol.report import Report

from .. import _background
from .._measure.judging.candidates import Outcome
from .._measure.trial import Trial
from .._measure.tuning import TuningSessions


class OpenBatch:
    """Owns the task that times each added trial once. It ends after `close`, or when cancelled."""

    def __init__(
        self,
        sessions: TuningSessions,
        adaptive: bool,
        show: Callable[[str], None],
        to_compile: int = 0,
        disturbed: bool = False,
    ) -> None:
        self.disturbed = disturbed
        self.compiled = 0
        self.ahead: dict[Hashable, Trial | Report] = {}
        """What a builder has handed over, until the tuner asks for it."""
        self.arguments: dict[tuple[str, ...], Sequence[object]] = {}
        """By specs, so that candidates share the inputs that the user makes."""
        self._to_compile, self._show = to_compile, show
        self._timed = 0
        self._trials: list[Trial] = []
        self._queue: queue.SimpleQueue[Trial | None] = queue.SimpleQueue()
        trials = iter(self._queue.get, None)
        self.first_timings = _background.submit(sessions.time_first(trials, adaptive, self._note))

    def add(self, trial: Trial) -> None:
        self._trials.append(trial)
        self._queue.put(trial)

    def close(self) -> None:
        self._queue.put(None)

    async def outcomes_of(self, trials: Sequence[Trial]) -> dict[int, Outcome]:
        """By position in `trials`, in the order that they ended."""
        positions = {id(trial): position for position, trial in enumerate(trials)}
        outcomes = await asyncio.wrap_future(self.first_timings)
        by_trial = ((id(self._trials[added]), each) for added, each in outcomes.items())
        return {positions[trial]: each for trial, each in by_trial if trial in positions}

    def __str__(self) -> str:
        measured = f"measured {self._timed} of {self._to_compile or len(self._trials)}"
        return f"compiled {self.compiled}, {measured}" if self._to_compile else measured

    def _note(self, outcome: Outcome) -> None:
        self._timed += 1
        self._show(str(self))
