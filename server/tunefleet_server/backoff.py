"""Pauses that grow while something keeps failing."""

import random


class Backoff:
    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._next_s = first_s

    def next_s(self) -> float:
        """Jittered, so that a fleet does not retry in step."""
        pause_s = self._next_s
        self._next_s = min(2 * pause_s, self._longest_s)
        return pause_s * random.uniform(0.7, 1.0)

    def reset(self) -> None:
        self._next_s = self._first_s
