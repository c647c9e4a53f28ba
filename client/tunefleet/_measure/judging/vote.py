"""Candidates of one task compute the same thing, so their outputs vouch for each other."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..arguments import Argument, Operand
from ..arrays import Array, as_array, bytes_of
from ..comparison import Difference, between_kernels
from ..inputs import Fill, filled
from ..trial import Measurement, Trial
from .candidates import Candidate, Standing
from .memory import TaskMemory

VOTES_TO_AGREE = 3
_UNWRITTEN_BY_CHANCE = 0.02
_NEAR_MATCH = 0.001
"""Two tasks' outputs are never this alike, unless one only clips the other's extremes."""


@dataclass(eq=False)
class Group:
    """Candidates with the same outputs."""

    outputs: dict[int, Array]
    members: dict[Candidate, Measurement] = field(default_factory=dict)
    matches_earlier: bool = False

    @property
    def votes(self) -> int:
        return len(self.members) + self.matches_earlier


class Ruling(NamedTuple):
    standing: Standing
    right: Group | None = None


class Vote:
    """The results of one call of each candidate on one set of inputs, grouped by agreement."""

    def __init__(
        self, task: TaskMemory, arguments: Sequence[Argument], fills: Mapping[int, Fill]
    ) -> None:
        self.fills = fills
        self._operands = {at: filled(arguments, at, fill) for at, fill in fills.items()}
        self.inputs = {at: as_array(each, each.data or b"") for at, each in self._operands.items()}
        digest = hashlib.sha256()
        for at, each in self.inputs.items():
            digest.update(bytes_of(each.flat[:1] if fills[at] is Fill.CONSTANT else each))
        self.identity = digest.digest()
        self._earlier = [outputs for inputs, outputs in task.verified if inputs == self.identity]
        self.group_of: dict[Candidate, Group] = {}

    def trial_for(self, candidate: Candidate) -> Trial:
        """One call, on this vote's inputs in the candidate's own shapes."""
        trial = candidate.trial
        arguments = [
            self._operand(at, each) if isinstance(each, Operand) and at in self.fills else each
            for at, each in enumerate(trial.arguments)
        ]
        method = replace(
            trial.method, outputs=tuple(self.fills), timed=False, check_bounds=True, alloc_repeat=1
        )
        return replace(trial, arguments=arguments, method=method)

    def count(self, candidate: Candidate, run: Measurement) -> Group:
        """A candidate's second run replaces its first."""
        self.forget(candidate)
        outputs = {}
        for at, output in run.outputs.items():
            operand = candidate.trial.arguments[at]
            assert isinstance(operand, Operand)
            data = bytes_of(np.asarray(output))
            if data != self._operand(at, operand).data:
                outputs[at] = np.resize(as_array(operand, data), self.inputs[at].shape)
        group = next((each for each in self._groups() if self._agree(outputs, each.outputs)), None)
        if group is None:
            group = Group(outputs, {}, any(self._agree(outputs, each) for each in self._earlier))
        group.members[candidate] = replace(run, outputs={})
        self.group_of[candidate] = group
        return group

    def forget(self, candidate: Candidate) -> None:
        if group := self.group_of.pop(candidate, None):
            del group.members[candidate]

    @property
    def voters(self) -> int:
        """Kernels that write nothing vouch for nobody."""
        return sum(len(group.members) for group in self._groups() if group.outputs)

    def difference(self, got: Mapping[int, Array], right: Mapping[int, Array]) -> Difference | None:
        return between_kernels(got, right, self.inputs)

    def early_ruling(self, candidate: Candidate, mid_ranked: Candidate) -> Ruling | None:
        """A ruling that more voters would hardly change.

        Wrong kernels are often the fastest, and may share a fault. So the winning side must
        include `mid_ranked`, which was not chosen for its speed.
        """
        leader = self.group_of.get(mid_ranked)
        if not (leader and leader.outputs):
            return None
        rivals = [each for each in self._groups() if each.outputs and each is not leader]
        if leader.votes < VOTES_TO_AGREE + bool(rivals) or any(each.votes > 1 for each in rivals):
            return None
        if any(self._leaves_out(leader, each) for each in rivals):
            return None
        kept = (np.mean(each == self.inputs[at]) for at, each in leader.outputs.items())
        if not leader.matches_earlier and max(kept) > _UNWRITTEN_BY_CHANCE:
            return None
        right = self.group_of[candidate] is leader
        return Ruling(Standing.VERIFIED if right else Standing.FAILED, leader)

    def final_ruling(self, candidate: Candidate) -> Ruling:
        own, writers = self.group_of[candidate], [each for each in self._groups() if each.outputs]
        complete = [
            group
            for group in writers
            if not any(self._shows_incomplete(other, group) for other in writers)
        ]
        ranked = sorted(complete, key=lambda group: -group.votes)
        if not own.outputs:
            known = [*ranked, *(Group(outputs) for outputs in self._earlier)]
            return Ruling(Standing.FAILED, known[0]) if known else Ruling(Standing.UNVERIFIED)
        if len(ranked) > 1 and ranked[0].votes == ranked[1].votes:
            return Ruling(Standing.UNVERIFIED)
        if own is not ranked[0]:
            return Ruling(Standing.FAILED, ranked[0])
        if own.votes > 1:
            return Ruling(Standing.VERIFIED, own)
        if near := next((each for each in self._earlier if self._is_near(own.outputs, each)), None):
            return Ruling(Standing.FAILED, Group(near, matches_earlier=True))
        return Ruling(Standing.UNVERIFIED)

    def _operand(self, at: int, own: Operand) -> Operand:
        """Only a constant can differ in size, where its layout pads it."""
        data = self._operands[at].data
        if own.nbytes != self._operands[at].nbytes:
            data = bytes_of(
                np.full(own.nbytes // self.inputs[at].itemsize, self.inputs[at].flat[0])
            )
        return own._replace(data=data)

    def _groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of.values()))

    def _agree(self, ours: Mapping[int, Array], theirs: Mapping[int, Array]) -> bool:
        return bool(ours) == bool(theirs) and not self.difference(ours, theirs)

    def _shows_incomplete(self, fuller: Group, group: Group) -> bool:
        """One kernel alone may write where it should not; two do not do so alike."""
        tied = fuller.votes == group.votes and fuller.outputs.keys() == group.outputs.keys()
        return (fuller.votes > 1 or tied) and self._leaves_out(group, fuller)

    def _leaves_out(self, group: Group, fuller: Group) -> bool:
        """Whether it differs only where it wrote nothing."""
        found = self.difference(group.outputs, fuller.outputs)
        return found is not None and found.skips_work(self.inputs[found.argument])

    def _is_near(self, ours: Mapping[int, Array], earlier: Mapping[int, Array]) -> bool:
        found = self.difference(ours, earlier)
        if (
            not found
            or found.wrong.size < 64
            or found.elements > 1 + _NEAR_MATCH * found.wrong.size
        ):
            return False
        agreed = found.wanted[~found.wrong]
        sides = (found.got[found.wrong], found.wanted[found.wrong])
        return not all(((each <= agreed.min()) | (each >= agreed.max())).all() for each in sides)
