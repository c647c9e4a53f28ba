"""Checks contenders' outputs and bounds. A candidate fails only when nothing else explains it."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tunefleet_protocol.report import Kind, Report

from ..arguments import Operand
from ..arrays import widened
from ..attempts import blamed_on_device
from ..calls import with_trial
from ..comparison import Difference, between_kernels, wrong_result
from ..inputs import Fill, usual_fill
from .candidates import Candidate, Standing, Step, Steps
from .memory import RunMemory, TaskMemory
from .vote import VOTES_TO_AGREE, Group, Ruling, Vote

MAX_VOTERS = 15
_TRIES_FOR_ANOTHER_DEVICE = 2
_MOVED_BY_A_LAYOUT = 0.2
"""Another layout of a weight changes at least this share of the output."""
# Where in the ranking voters are taken from: far apart, and not the slowest first.
_VOTER_PLACES = (0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875)


class Verifier:
    """Settles the `standing` of the candidates that it is given, with the rest as voters."""

    def __init__(
        self, run: RunMemory, task: TaskMemory, batch: Sequence[Candidate], found: list[Report]
    ) -> None:
        """Adds to `found` each report that only the client knows of."""
        self._run, self._task, self._found = run, task, found
        ranked = sorted(batch, key=lambda each: each.timing.mean)
        spread = [ranked[int(place * len(ranked))] for place in _VOTER_PLACES]
        self._voters = list(dict.fromkeys([*spread, *reversed(ranked)]))
        self._arguments = batch[0].trial.arguments
        self._vote = self._new_vote()
        self.faulty_devices: set[str | None] = set()
        self._could_not_run: dict[Candidate, Report] = {}

    def verify(self, contenders: Sequence[Candidate]) -> Steps[None]:
        pending = [each for each in contenders if each.standing is Standing.UNCHECKED]
        while pending := [each for each in pending if each.standing is Standing.UNCHECKED]:
            vote = self._vote
            if due := self._not_yet_run([*pending, self._mid_ranked()]):
                yield from self._run_checks(due)
                continue
            rulings = {each: vote.early_ruling(each, self._mid_ranked()) for each in vote.group_of}
            if not all(rulings.get(each) for each in pending) and (more := self._more_voters()):
                yield from self._run_checks(more)
                continue
            for candidate in pending:
                if candidate not in vote.group_of:
                    self._judge_failure(candidate)
            for candidate, ruling in rulings.items():
                if candidate.standing is not Standing.UNCHECKED:
                    continue
                if not (yield from self._apply(candidate, ruling or vote.final_ruling(candidate))):
                    break  # The evidence has changed.

    def _new_vote(self, also_constant: int | None = None) -> Vote:
        fills = {
            at: Fill.POSITIVE if self._task.needs_positive_inputs else usual_fill(at, each)
            for at, each in enumerate(self._arguments)
            if isinstance(each, Operand) and each.is_plain
        }
        constant = fills.keys() & {*self._task.layout_free, also_constant}
        return Vote(self._task, self._arguments, fills | dict.fromkeys(constant, Fill.CONSTANT))

    def _mid_ranked(self) -> Candidate:
        usable = (each for each in self._voters if each.standing is not Standing.FAILED)
        return next(usable)

    def _not_yet_run(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [
            each
            for each in dict.fromkeys(candidates)
            if each.standing is not Standing.FAILED
            and each not in self._vote.group_of
            and each not in self._could_not_run
        ]

    def _more_voters(self) -> list[Candidate]:
        vote = self._vote
        inputs_are_unfit = not vote.group_of and len(self._could_not_run) >= VOTES_TO_AGREE
        if vote.voters >= MAX_VOTERS or inputs_are_unfit:
            return []
        return self._not_yet_run(self._voters)[: 1 if vote.voters == VOTES_TO_AGREE - 1 else 2]

    def _run_checks(self, candidates: Sequence[Candidate]) -> Steps[None]:
        outcomes = yield [Step((self._vote.trial_for(each),)) for each in candidates]
        for position, candidate in enumerate(candidates):
            outcome = outcomes[position]
            if not isinstance(outcome, Report):
                self._vote.count(candidate, outcome[0])
            elif outcome.kind == Kind.MEMORY_CORRUPTION:
                candidate.fail(outcome)
            else:
                self._could_not_run[candidate] = outcome

    def _judge_failure(self, candidate: Candidate) -> None:
        """If no candidate survives our inputs, they are at fault."""
        report = self._could_not_run[candidate]
        if self._vote.voters and not _may_be_the_checks_doing(report):
            candidate.fail(report)
        else:
            candidate.standing = Standing.UNVERIFIED

    def _apply(self, candidate: Candidate, ruling: Ruling) -> Steps[bool]:
        """False if the candidates have to be judged afresh."""
        right = ruling.right
        if right and not self._task.needs_positive_inputs and not _is_finite(right):
            self._task.needs_positive_inputs = True
            self._vote = self._new_vote()
            return False
        if right and ruling.standing is Standing.FAILED:
            return (yield from self._confirm_mismatch(candidate, right))
        candidate.standing = ruling.standing
        if right and not right.matches_earlier and self._is_news(right):
            self._run.keep(self._task, self._vote.identity, right.outputs)
        return True

    def _is_news(self, group: Group) -> bool:
        return not any(outputs is group.outputs for _, outputs in self._task.verified)

    def _confirm_mismatch(self, candidate: Candidate, right: Group) -> Steps[bool]:
        vote = self._vote
        own = vote.group_of[candidate]
        run = own.members[candidate]
        found = between_kernels(own.outputs, right.outputs, vote.inputs, most_rounding=math.inf)
        if found is None or (yield from self._layout_explains(candidate, own, right, found)):
            candidate.standing = Standing.UNVERIFIED
            return True
        operand = candidate.trial.arguments[found.argument]
        source = f"what {right.votes} other candidates computed" if right.votes > 1 else ""
        report = wrong_result(
            found, operand, vote.inputs[found.argument], source or "what another candidate computed"
        ).model_copy(update={"device": run.device, "session": run.session})
        report = with_trial(report, vote.trial_for(candidate))
        for _ in range(_TRIES_FOR_ANOTHER_DEVICE):
            step = Step((vote.trial_for(candidate),), (run.device,))
            outcome = (yield [step])[0]
            if isinstance(outcome, Report) or outcome[0].device == run.device:
                continue
            if not vote.difference(vote.count(candidate, outcome[0]).outputs, right.outputs):
                self._blame_first_device(candidate, report, own, right)
                return False
            break
        candidate.fail(report)
        self._found.append(report)
        return True

    def _blame_first_device(
        self, candidate: Candidate, report: Report, own: Group, right: Group
    ) -> None:
        """It is right on a second device. But if the groups only mirror the devices, who knows?"""
        second = self._vote.group_of[candidate].members[candidate].device
        elsewhere = any(run.device != second for run in right.members.values())
        if own.outputs and not (elsewhere or right.matches_earlier):
            candidate.standing = Standing.UNVERIFIED
            return
        self._found.append(blamed_on_device(report, second))
        self.faulty_devices.add(report.device)
        candidate.standing = Standing.VERIFIED if right.votes > 2 else Standing.UNVERIFIED
        for voter, group in list(self._vote.group_of.items()):
            if group.members[voter].device == report.device:
                self._vote.forget(voter)

    def _layout_explains(
        self, candidate: Candidate, own: Group, right: Group, found: Difference
    ) -> Steps[bool]:
        """Two layouts of a weight may share a shape. Then they agree when it is constant."""
        vote = self._vote
        read = [at for at in vote.fills if at not in right.outputs]
        widespread = np.mean(found.got != found.wanted) >= _MOVED_BY_A_LAYOUT
        if len(read) < 2 or own.outputs.keys() != right.outputs.keys() or not widespread:
            return False
        outvoted = len(own.members) == 1 and len(right.members) >= VOTES_TO_AGREE
        for at in read:
            shape = vote.inputs[at].shape
            # Had a weight that can be tiled been rewritten, so many would differ in shape.
            if len(shape) < 2 or vote.fills[at] is Fill.CONSTANT or (outvoted and _tiles(shape)):
                continue
            test, pair = self._new_vote(also_constant=at), [candidate, *right.members][:2]
            outcomes = yield [Step((test.trial_for(each),)) for each in pair]
            groups = [
                test.count(pair[position], outcome[0])
                for position, outcome in outcomes.items()
                if not isinstance(outcome, Report)
            ]
            if len(groups) == 2 and groups[0] is groups[1]:
                return True
        return False


def _may_be_the_checks_doing(report: Report) -> bool:
    """Unlike a timing, a check gives each tensor margins, and copies it both ways."""
    if report.kind == Kind.TIMEOUT and report.operation:
        return not report.operation.startswith("call ")
    return report.kind in (Kind.OUT_OF_MEMORY, Kind.CANCELLED)


def _is_finite(group: Group) -> bool:
    return all(np.isfinite(widened(each)).all() for each in group.outputs.values())


def _tiles(shape: tuple[int, ...]) -> bool:
    return any(size % factor == 0 for size in shape for factor in range(2, math.isqrt(size) + 1))
