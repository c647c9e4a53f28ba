"""What a trial's outputs must be, as `expect` and `reference` say."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tunefleet_protocol.report import Kind, Report, make_report

from .arguments import Argument, Operand, tensor_position
from .arrays import Array, as_array, bytes_of, element_type
from .comparison import against_expected, between_kernels, wrong_result
from .inputs import filled, unlike, usual_fill
from .trial import Module

if TYPE_CHECKING:
    from .model import Result


@dataclass(frozen=True)
class Expectation:
    values: Mapping[int, Array]
    reference: Module | None
    rtol: float | None
    atol: float | None
    of_model: bool = False
    """Then positions count what it returns, not its arguments."""

    @property
    def _has_tolerances(self) -> bool:
        return (self.rtol, self.atol) != (None, None)

    def with_known_contents(self, arguments: Sequence[Argument]) -> list[Argument]:
        """A reference needs the same inputs, and an output must not start out right."""
        known = list(arguments)
        for at, each in enumerate(arguments):
            if not isinstance(each, Operand) or each.data is not None:
                continue
            if at in self.values and not self.of_model:
                known[at] = unlike(each, self.values[at])
            elif self.reference and each.is_plain:
                known[at] = filled(arguments, at, usual_fill(at, each))
        return known

    def judge(
        self, arguments: Sequence[Argument], got: Mapping[int, Any], reference: Mapping[int, Any]
    ) -> Report | None:
        """`got` and `reference` hold the tensors as they were fetched after each module's call."""
        operands = {at: each for at, each in enumerate(arguments) if isinstance(each, Operand)}
        before = {at: as_array(each, each.data) for at, each in operands.items() if each.data}
        ours, theirs = (
            {at: as_array(operands[at], bytes_of(np.asarray(each))) for at, each in side.items()}
            for side in (got, reference)
        )
        for at in [*self.values, *(at for at in theirs if at not in self.values)]:
            if at in self.values or self._has_tolerances:
                wanted = self.values[at] if at in self.values else theirs[at]
                found = against_expected(at, ours[at], wanted, self.rtol, self.atol)
            else:
                found = between_kernels({at: ours[at]}, {at: theirs[at]}, ours)
            if found:
                source = "the expected values" if at in self.values else "the reference's"
                return wrong_result(found, operands[at], before.get(at), source)
        return None

    def judge_returned(
        self, arguments: Sequence[Argument], got: "list[Result]", reference: "list[Result] | None"
    ) -> Report | None:
        count = len(got)
        if reference is not None and len(reference) != count:
            message = f"it returned {count} values, and the reference {len(reference)}"
            return make_report(Kind.WRONG_RESULT, message)
        ours, theirs = dict(enumerate(map(_comparable, got))), {}
        for at, (operand, value) in enumerate(reference or ()):
            if (like := got[at][0]) != operand or (like is None and got[at][1] != value):
                message = (
                    f"result {at} is {like or got[at][1]}, not the reference's {operand or value}"
                )
                return make_report(Kind.WRONG_RESULT, message, argument=at)
            if operand:
                theirs[at] = _comparable((operand, value))
        expected = {}
        for given, array in self.values.items():
            if problem := _misfit(given, array, got):
                return problem
            expected[given % count] = array
        inputs = [as_array(a, a.data) for a in arguments if isinstance(a, Operand) and a.data]
        tensors = {at: ours[at] for at in theirs} | dict(enumerate(inputs, count))
        for at, wanted in (theirs | expected).items():
            if at in expected or self._has_tolerances:
                found = against_expected(at, ours[at], wanted, self.rtol, self.atol)
            else:
                found = between_kernels({at: ours[at]}, {at: wanted}, tensors)
            if found:
                source = "the expected values" if at in expected else "the reference's"
                return wrong_result(found, got[at][0] or "a number", None, source, "result")
        return None


def _comparable(result: "Result") -> Array:
    operand, value = result
    return as_array(operand, bytes_of(np.asarray(value))) if operand else np.asarray(value)


def _misfit(given: int, expected: Array, got: "list[Result]") -> Report | None:
    """A model's results are known only once it has run."""
    hint = "Count the model's results from 0, in the order in which its function writes them."
    if not -len(got) <= given < len(got):
        message = f"expect {given} is not among the {len(got)} values that the model returned"
        return make_report(Kind.BAD_ARGUMENT, message, hint=hint)
    at = given % len(got)
    operand, value = got[at]
    if not (_has_numpy_type(operand) if operand else isinstance(value, int | float)):
        message = f"result {at}, {operand or 'which is no tensor'}, cannot be compared with NumPy"
        return make_report(Kind.BAD_ARGUMENT, message, hint=hint)
    if expected.shape != _comparable(got[at]).shape:
        message = f"result {at} is {operand or 'a number'}, but the expected values have the shape "
        return make_report(Kind.WRONG_RESULT, message + str(expected.shape), argument=at)
    return None


def _has_numpy_type(operand: Operand) -> bool:
    return operand.is_plain and element_type(operand).name in operand.dtype


def read_expected(expect: object, arguments: Sequence[Argument] | None) -> dict[int, Array]:
    """Copies of the arrays, by position. A model's have no `arguments`. Raises `ValueError`."""
    if not isinstance(expect, Mapping):
        raise ValueError("expect must map positions to arrays, such as {2: a @ b}")
    values = {}
    for given, value in expect.items():
        try:
            at = operator.index(given)
        except TypeError:
            raise ValueError(f"expect has {given!r} where a position such as 2 is due") from None
        array = np.array(value)
        if array.dtype.kind in "OSUcmM":
            raise ValueError(f"expect {given} is not an array of real numbers")
        values[at if arguments is None else _argument_for(at, array, arguments)] = array
    return values


def _argument_for(given: int, expected: Array, arguments: Sequence[Argument]) -> int:
    at = tensor_position("expect", given, arguments)
    operand = arguments[at]
    assert isinstance(operand, Operand)
    if not _has_numpy_type(operand):
        raise ValueError(f"{operand} cannot be compared, since NumPy has no such type")
    if expected.shape != as_array(operand, bytes(operand.nbytes)).shape:
        raise ValueError(f"expect {given} has the shape {expected.shape}, but it is {operand}")
    return at
