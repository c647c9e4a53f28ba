"""What a tuning run has learnt, from one batch to the next.

A runner is not told a batch's task, so tasks are known by their arguments. Two that share those
share a `TaskMemory`, which is why nothing in it can fail a kernel that its own batch supports.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunefleet_protocol.session.tensors import Device

from ..arguments import Operand
from ..trial import Trial

MAX_TASKS = 1024
MAX_KEPT_BYTES = 256 * 1024 * 1024
MAX_OUTPUTS_PER_TASK = 8


class Calibration(NamedTuple):
    """A kernel whose time on a device tells how slow that device is now."""

    trial: Trial
    seconds: float
    """On a typical device."""


@dataclass(eq=False)
class TaskMemory:
    arguments: Sequence[Any]
    """Those of its first candidate."""
    device: Device
    layout_free: set[int] = field(default_factory=set)
    """Positions at which candidates have differed in shape: weights that each lays out itself."""
    needs_positive_inputs: bool = False
    verified: deque[tuple[Hashable, dict[int, Any]]] = field(default_factory=deque)
    """Outputs that were found right, each with what identifies its inputs."""
    calibration: Calibration | None = None
    slowness: dict[str, float] = field(default_factory=dict)
    """By device, the latest reading: 1.5 if the calibration kernel took half as long again."""


class RunMemory:
    """Holds the latest `MAX_TASKS` tasks, and outputs up to `MAX_KEPT_BYTES`."""

    def __init__(self) -> None:
        self.slowness: dict[str, float] = {}
        """By device, the latest reading of any task."""
        self._tasks: deque[TaskMemory] = deque(maxlen=MAX_TASKS)

    def task_of(self, trials: Sequence[Trial]) -> TaskMemory:
        first, device = trials[0].arguments, trials[0].method.device
        varying = {position for trial in trials for position in _unlike(first, trial.arguments)}
        for task in (each for each in self._tasks if each.device == device):
            free = task.layout_free | varying
            if _types(task.arguments) == _types(first) and (_unlike(task.arguments, first) <= free):
                task.layout_free = free
                return task
        self._tasks.append(TaskMemory([_without_data(each) for each in first], device, varying))
        return self._tasks[-1]

    def keep(self, task: TaskMemory, inputs: Hashable, outputs: dict[int, Any]) -> None:
        kept = [each for known in self._tasks for _, each in known.verified]
        size = sum(array.nbytes for each in (*kept, outputs) for array in each.values())
        if size <= MAX_KEPT_BYTES and len(task.verified) < MAX_OUTPUTS_PER_TASK:
            task.verified.append((inputs, outputs))


def by_task(trials: Sequence[Trial]) -> list[list[int]]:
    """The positions of each task's trials. A tuner's batch is one task; a caller's need not be."""
    alike: dict[Hashable, list[int]] = {}
    for position, trial in enumerate(trials):
        alike.setdefault((_types(trial.arguments), trial.method), []).append(position)
    tasks: dict[Hashable, list[int]] = {}
    for common, positions in alike.items():
        is_one_task = _differ_only_in_layout([trials[at].arguments for at in positions])
        for at in positions:
            shapes = None if is_one_task else tuple(map(str, trials[at].arguments))
            tasks.setdefault((common, shapes), []).append(at)
    return list(tasks.values())


def _differ_only_in_layout(candidates: Sequence[Sequence[Any]]) -> bool:
    """A layout reshapes weights, and may pad one. The output (last) and some input stay."""
    first = candidates[0]
    tensors = [at for at, each in enumerate(first) if isinstance(each, Operand)]
    varying = {at for each in candidates for at in _unlike(first, each)}
    resized = {at for at in varying for each in candidates if each[at].nbytes != first[at].nbytes}
    return not varying or (
        len(resized) <= 1 and tensors[-1] not in varying and len(varying) < len(tensors) - 1
    )


def _types(arguments: Sequence[Any]) -> Hashable:
    """Not sizes: a weight's layout may pad it."""
    return tuple(each.dtype if isinstance(each, Operand) else each for each in arguments)


def _unlike(ours: Sequence[Any], theirs: Sequence[Any]) -> set[int]:
    pairs = enumerate(zip(ours, theirs, strict=True))
    return {at for at, (a, b) in pairs if isinstance(a, Operand) and a.shape != b.shape}


def _without_data(argument: Any) -> Any:
    return argument._replace(data=None) if isinstance(argument, Operand) else argument
