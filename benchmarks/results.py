"""One line of a benchmark's result, and its text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

HEADER = "| Work | Stock | tunefleet | Gain | Goal | Met |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    """`stock` and `ours` are samples. The goal is `min_gain`, or else `goal` with `met`."""

    work: str
    unit: str
    ours: Sequence[float]
    stock: Sequence[float] = ()
    higher_is_better: bool = False
    min_gain: float | None = None
    goal: str = ""
    met: bool | None = None

    @property
    def gain(self) -> float | None:
        if not self.stock:
            return None
        ratio = statistics.median(self.ours) / statistics.median(self.stock)
        return ratio if self.higher_is_better else 1 / ratio

    def __str__(self) -> str:
        goal, met = self.goal, self.met
        if self.min_gain is not None:
            goal, met = f"{self.min_gain:g}x", (self.gain or 0) >= self.min_gain
        gain = f"{_figure(self.gain)}x" if self.gain else ""
        verdict = {True: "yes", False: "**no**", None: ""}[met]
        cells = (self.work, self._text(self.stock), self._text(self.ours), gain, goal, verdict)
        return "| " + " | ".join(cells) + " |"

    def _text(self, samples: Sequence[float]) -> str:
        """The median, and the quartiles when there are samples enough."""
        if not samples:
            return ""
        text = f"{_figure(statistics.median(samples))} {self.unit}".strip()
        if len(samples) < 3:
            return text
        low, _, high = statistics.quantiles(samples, method="inclusive")
        return f"{text} ({_figure(low)} to {_figure(high)})"


def p99(samples: Sequence[float]) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[-1]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
