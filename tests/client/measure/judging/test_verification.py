"""Wrong kernels are rejected, and right ones never."""

import itertools

import numpy as np
import pytest

from tests.client.measure.judging.fleet import Kernel, SimulatedFleet, matmul, skip
from tunefleet import Report
from tunefleet._measure.arguments import parse_argument, parse_device
from tunefleet._measure.comparison import against_expected
from tunefleet._measure.judging.memory import RunMemory
from tunefleet._measure.trial import Method, Module, Trial
from tunefleet_protocol.report import Kind, make_report


def one_element_off(a, b, c):
    matmul(a, b, c)
    c[5, 7] += 0.01


def copies_a_neighbour(a, b, c):
    matmul(a, b, c)
    c[5, 7] = c[5, 8]


def half_written(a, b, c):
    c[:16] = a[:16] @ b


def one_nan(a, b, c):
    matmul(a, b, c)
    c[0, 0] = np.nan


def omits_the_init(a, b, c):
    c += a @ b


def transposes_the_weight(a, b, c):
    matmul(a, b.T, c)


def spoils_an_input(a, b, c):
    matmul(a, b, c)
    a[0, 0] = 9


def crashes_on_our_inputs(a, b, c):
    raise IndexError


WRONG = [skip, one_element_off, copies_a_neighbour, half_written, one_nan, omits_the_init]
WRONG += [transposes_the_weight, spoils_an_input, crashes_on_our_inputs]


def verdicts(judged):
    return [each.kind if isinstance(each, Report) else each.standing.name for each in judged]


def judge(*runs, fleet=None, specs=Kernel.specs):
    """The first is the fastest."""
    kernels = [Kernel(0.001 * (1 + at), run, specs) for at, run in enumerate(runs)]
    return (fleet or SimulatedFleet({"only": 1.0})).judge(kernels)


@pytest.mark.parametrize("place", [0, 3, 7])
@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_kernel_that_is_fastest_fails(wrong, place):
    kernels = [Kernel(0.002 + 0.001 * at) for at in range(7)]
    kernels.insert(place, Kernel(0.001, wrong))
    judged = SimulatedFleet({"a": 1.0, "b": 1.0}).judge(kernels)
    assert [at for at, each in enumerate(judged) if isinstance(each, Report)] == [place]
    assert min(e for e in judged if not isinstance(e, Report)).standing.name == "VERIFIED"


def test_the_report_says_what_differs_and_goes_to_the_tracker():
    fleet = SimulatedFleet({"only": 1.0})
    report, *_ = judge(one_element_off, matmul, matmul, fleet=fleet)
    assert (report.kind, report.blame, report.argument) == ("wrong_result", "workload", 2)
    assert "1 of 1024 elements" in report.message and "[5, 7]" in report.message
    assert "worst error is 0.01" in report.message
    assert fleet.found == [report]


def test_every_candidate_that_holds_the_record_for_a_moment_is_checked():
    kernels = [Kernel(0.009, one_element_off), *(Kernel(0.001 * at) for at in range(1, 9))]
    assert verdicts(SimulatedFleet({"only": 1.0}).judge(kernels))[0] == "wrong_result"


def test_candidates_that_cannot_win_are_not_all_run():
    fleet = SimulatedFleet({"only": 1.0})
    assert verdicts(judge(*[matmul] * 32, fleet=fleet)).count("VERIFIED") == len(fleet.checked) == 3


@pytest.mark.parametrize("wrong", [skip, half_written])
@pytest.mark.parametrize("count", [5, 12])
def test_kernels_that_skip_work_lose_even_as_a_majority(wrong, count):
    found = verdicts(judge(*[wrong] * count, matmul, matmul))
    assert found == ["wrong_result"] * count + ["VERIFIED"] * 2


def test_the_fastest_do_not_vouch_for_their_shared_fault():
    found = verdicts(judge(*[one_element_off] * 4, *[matmul] * 5))
    assert found[:5] == ["wrong_result"] * 4 + ["VERIFIED"]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([matmul], ["UNVERIFIED"]),
        ([skip, skip], ["UNVERIFIED"] * 2),
        ([one_element_off, matmul], ["UNVERIFIED"] * 2),
        ([skip, skip, matmul], ["wrong_result", "wrong_result", "UNVERIFIED"]),
        ([half_written, matmul], ["wrong_result", "UNVERIFIED"]),
        ([crashes_on_our_inputs] * 2, ["UNVERIFIED", "UNCHECKED"]),
    ],
)
def test_with_little_evidence(runs, expected):
    assert verdicts(judge(*runs)) == expected


def test_an_earlier_batch_is_evidence_but_may_be_of_another_task():
    def relu(a, b, c):
        c[...] = np.maximum(a @ b, 0)

    def clipped(a, b, c):
        c[...] = np.minimum(a @ b, np.sort(a @ b, axis=None)[-2])

    fleet = SimulatedFleet({"only": 1.0})
    judge(matmul, matmul, fleet=fleet)
    lone = {matmul: "VERIFIED", relu: "UNVERIFIED", clipped: "UNVERIFIED"}
    for run, expected in (lone | dict.fromkeys([skip, one_element_off], "wrong_result")).items():
        assert verdicts(judge(run, fleet=fleet)) == [expected]
    assert verdicts(judge(relu, relu, relu, fleet=fleet)) == ["VERIFIED"] * 3
    assert verdicts(judge(matmul, relu, relu, relu, fleet=fleet))[0] == "wrong_result"


def test_weights_in_layouts_of_their_own():
    def tiled(width, spoil=0):
        def run(a, b, c):
            c[...] = a @ b.transpose(1, 0, 2).reshape(32, 32)
            c[3, 3] += spoil

        specs = ("float32[32,32]", f"float32[{32 // width},32,{width}]", "float32[32,32]")
        return Kernel(0.01 / width, run, specs)

    judged = SimulatedFleet({"only": 1.0}).judge([tiled(2), tiled(4), tiled(8), tiled(16, 1)])
    assert verdicts(judged) == ["VERIFIED"] * 3 + ["wrong_result"]


def test_a_layout_may_pad_a_weight():
    def adds(shape, spoil=0):
        def run(x, bias, y):
            y[...] = x + bias.reshape(-1)[:100] + spoil

        return Kernel(0.01 - spoil / 200, run, ("float32[100]", f"float32{shape}", "float32[100]"))

    kernels = [adds([2, 64], 1), adds([10, 10]), adds([7, 16]), adds([4, 25])]
    found = verdicts(SimulatedFleet({"only": 1.0}).judge(kernels))
    assert found == ["wrong_result"] + ["VERIFIED"] * 3


def test_a_batch_of_several_tasks_is_judged_task_by_task():
    kernels = [Kernel(0.001, matmul, (f"float32[{size},{size}]",) * 3) for size in (8, 16) * 2]
    assert verdicts(SimulatedFleet({"only": 1.0}).judge(kernels)) == ["VERIFIED"] * 4


@pytest.mark.parametrize("counts", [(1, 2), (2, 3), (2, 2)])
def test_two_layouts_of_one_shape_are_no_error(counts):
    runs = [transposes_the_weight] * counts[0] + [matmul] * counts[1]
    assert "wrong_result" not in verdicts(judge(*runs))


def sums_in_parts(parts):
    def run(x, y):
        pieces = np.add.accumulate((x * x).reshape(len(x), parts, -1), axis=-1)[..., -1]
        y[...] = np.add.accumulate(pieces, axis=-1)[:, -1] / x.dtype.type(x.shape[1])

    return run


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("rows", "terms"), list(itertools.product([1, 64], [256, 4096, 32768])))
def test_the_order_of_a_long_sum_is_no_error(dtype, rows, terms):
    specs = (f"{dtype}[{rows},{terms}]", f"{dtype}[{rows}]")
    for runs in ([16, 1, 1, 1, 1], [1, 16, 16, 16, 4]):
        assert "wrong_result" not in verdicts(judge(*map(sums_in_parts, runs), specs=specs))


def test_inputs_that_give_nan_are_replaced():
    def root(x, y):
        y[...] = np.sqrt(x)

    def wrong_where_negative(x, y):
        root(x, y)
        y[np.argmin(x)] += 1

    found = verdicts(judge(wrong_where_negative, root, root, specs=("float32[64]",) * 2))
    assert found[0] == "wrong_result"


def test_indices_are_valid_on_every_axis_and_never_zero():
    def gather(table, indices, out):
        out[...] = table[indices] / indices[:, None]

    for rows in (2, 3, 100):
        specs = (f"float32[{rows},16]", "int64[8]", "float32[8,16]")
        assert verdicts(judge(gather, gather, gather, specs=specs)) == ["VERIFIED"] * 3


@pytest.mark.parametrize("order", [["good", "bad"], ["bad", "good"]])
def test_a_device_that_skips_kernels_is_blamed_and_decides_nothing(order):
    fleet = SimulatedFleet(dict.fromkeys(order, 1.0), broken=["bad"])
    seconds = [0.004, 0.003, 0.001, 0.002, 0.005, 0.006]
    judged = fleet.judge(list(map(Kernel, seconds)))
    assert [each.times[0] for each in judged] == pytest.approx(seconds)
    assert {(each.device, each.blame) for each in fleet.found} == {("bad", "device")}


def test_nothing_is_checked_without_verify():
    fleet = SimulatedFleet({"only": 1.0})
    judged = fleet.judge([Kernel(0.001, skip), Kernel(0.002), Kernel(0.003)], verify=False)
    assert verdicts(judged) == ["UNCHECKED"] * 3 and not fleet.checked


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("float32").min, 1e30])
def test_a_masks_huge_values_hide_no_error_in_the_rest(fill):
    kept = np.tri(32, k=-16, dtype=bool)

    def masked(a, b, c, error=0.0):
        c[...] = np.where(kept, a @ b + error, fill)

    assert verdicts(judge(lambda *tensors: masked(*tensors, 0.01), *[masked] * 3))[:2] == [
        "wrong_result",
        "VERIFIED",
    ]
    wanted = np.where(kept, np.random.default_rng(0).normal(size=kept.shape), fill).astype("f")
    assert against_expected(0, wanted + kept * np.float32(0.01), wanted, None, None)
    assert not against_expected(0, wanted + kept * np.float32(1e-6), wanted, None, None)


def test_large_values_that_are_no_mask_widen_the_tolerance():
    wanted = np.random.default_rng(0).normal(0, 1e7, 64).astype("f")
    wanted[0] = 3
    assert not against_expected(0, wanted + 2, wanted, None, None)


@pytest.mark.parametrize(
    ("operation", "verdict"), [("copy to cpu", "UNVERIFIED"), ("call main in a.tar", "timeout")]
)
def test_a_check_that_runs_out_of_time_fails_a_kernel_only_in_its_call(operation, verdict):
    def best(a, b, c):
        matmul(a, b, c)

    class Slow(SimulatedFleet):
        def _perform(self, step):
            trial = step.trials[0]
            if not trial.method.timed and self._kernels[trial.module].run is best:
                return make_report(Kind.TIMEOUT, "too long", operation=operation)
            return super()._perform(step)

    assert verdicts(judge(best, *[matmul] * 4, fleet=Slow({"only": 1.0})))[0] == verdict


@pytest.mark.parametrize(
    ("run", "specs"),
    [
        (matmul, "[32,{0}] [{0},32] [32,32]"),
        (lambda a, b, bias, c: np.add(a @ b, bias, c), "[32,{0}] [{0},32] [32] [32,32]"),
        (matmul, "[32,32] [32,{0}] [32,{0}]"),
        (lambda a, c: a.sum(1, out=c), "[32,{0}] [32]"),
    ],
)
def test_other_work_in_one_batch_does_not_outvote_a_kernel(run, specs):
    shapes = [specs.format(size).split() for size in (16, 64, 64, 64, 64)]
    kernels = [
        Kernel(0.001 * (1 + at), run, tuple(f"float32{shape}" for shape in each))
        for at, each in enumerate(shapes)
    ]
    assert verdicts(SimulatedFleet({"only": 1.0}).judge(kernels))[:2] == ["UNVERIFIED", "VERIFIED"]


def test_the_same_arguments_on_another_processor_are_another_task():
    memory, arguments = RunMemory(), list(map(parse_argument, Kernel.specs))
    cpu, gpu, cpu_again = (
        memory.task_of([Trial(Module("a.tar", b""), arguments, Method(device=parse_device(name)))])
        for name in ("cpu", "opencl", "cpu")
    )
    assert cpu is cpu_again and cpu is not gpu
