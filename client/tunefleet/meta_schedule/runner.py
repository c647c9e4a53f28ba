"""A MetaSchedule runner that measures on a fleet."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule import runner as ms
from tvm.s_tir.meta_schedule.arg_info import ArgInfo
from tvm.s_tir.meta_schedule.builder import BuilderInput

from tunefleet_protocol.report import Report, exception_text
from tunefleet_protocol.session.tensors import Device
from tunefleet_system.tracker.route import route_to

from .. import _background
from .._compile.tvmscript import speed_up_parsing
from .._failure import FleetUnavailable
from .._fleet import AsyncFleet, Fleet, broker_of
from .._measure.arguments import Operand, parse_argument, parse_device
from .._measure.judging.batch import Judgement
from .._measure.judging.effort import QUICK, Effort
from .._measure.options import DEFAULT_RETRIES, DEFAULT_WAIT_S
from .._measure.trial import Method, Trial, prepare
from .._measure.tuning import TuningSessions
from .._tracker.inquiries import status_or_reason
from .._tracker.requests import LeaseRequest
from .open_batch import OpenBatch
from .progress import Progress
from .same_host import shares_this_host
from .stopwatch import Activity, Stopwatch
from .tally import Tally

# An exception that passes through the tuner's C++ is made anew from its name and its text.
tvm_ffi.register_error("FleetUnavailable", FleetUnavailable)

_T = TypeVar("_T")
HandOver = Callable[[str | None, BuilderInput], None]
Inputs = Callable[[list[Any]], Sequence[object | None] | None]


@derived_object
class FleetRunner(ms.PyRunner):  # type: ignore[misc]
    """Takes the place of `RPCRunner`, and measures on every device of the key at once.

    Without `evaluator_config`, each candidate is timed only as long as it may still win.
    Times are corrected for devices that differ or drift. With `verify`, no candidate becomes its
    task's best unless its output and its bounds have been checked. `inputs(args_info)` gives an
    array, or None for the default fill, for each argument. `fleet` takes the place of the
    tracker's address in `rpc_config`.

    A trial that cannot run waits, and after `wait` seconds `FleetUnavailable` is raised. A kernel
    fails once `retries` + 1 devices have gone down under it. `cooldown_sec`, which `RPCRunner`
    ignores too, and `max_workers` are accepted so that existing calls need no other change.

    Raises `ConnectionError` if the tracker has never answered.
    """

    def __init__(
        self,
        rpc_config: ms.RPCConfig | None = None,
        evaluator_config: ms.EvaluatorConfig | None = None,
        cooldown_sec: float = 0.0,
        alloc_repeat: int = 1,
        *,
        max_workers: int | None = None,
        wait: float | None = DEFAULT_WAIT_S,
        retries: int = DEFAULT_RETRIES,
        verify: bool = True,
        inputs: Inputs | None = None,
        fleet: Fleet | AsyncFleet | None = None,
    ) -> None:
        super().__init__()
        speed_up_parsing()
        rpc = rpc_config or ms.RPCConfig()
        key = rpc.tracker_key or os.environ.get("TVM_TRACKER_KEY")
        if not key:
            raise ValueError("give the devices' key as RPCConfig.tracker_key or TVM_TRACKER_KEY")
        if retries < 0:
            raise ValueError(f"retries must not be negative, but is {retries}")
        request = LeaseRequest(key.strip(), rpc.session_priority, rpc.session_timeout_sec, wait)
        self._method = replace(_method_of(evaluator_config), alloc_repeat=alloc_repeat)
        if fleet is None:
            fleet = Fleet(route_to(rpc.tracker_host, rpc.tracker_port))
        broker = broker_of(fleet)
        self._tracker, self._key, self._inputs = broker.tracker, request.key, inputs
        self._effort = Effort(verify=verify, adaptive=evaluator_config is None)
        self._tally, self._stopwatch = Tally(), (stopwatch := Stopwatch())
        # While trials run, the next ones wait behind them, and their place is no news.
        self._progress = Progress(
            lambda: None if stopwatch.is_measuring else broker.waits.describe()
        )
        self._sessions = TuningSessions(
            broker, request, retries, self._tally.count_retry, self._stopwatch.sessions_changed
        )
        self._running: set[Future[Any]] = set()
        self._ahead: OpenBatch | None = None
        if not broker.tracker.reached:  # Otherwise silence is a restart, which trials wait for.
            _background.run(broker.tracker.status())

    @contextlib.contextmanager
    def compiling(self, count: int, spare_cores: int | None) -> Iterator[HandOver]:
        """For `FleetBuilder`: starts timing each candidate that it hands over, ahead of `run`.

        `spare_cores` are those that the compilers leave free, or None if they run elsewhere.
        Where they share a host with devices, first timings only pick the finalists, which are timed
        while nothing compiles. With no core to spare, overlap would gain nothing, so there is none.
        """
        self._drop_unclaimed()
        shared = spare_cores is not None and self._devices_share_this_host()
        overlaps = not shared or bool(spare_cores)
        if shared:
            with self._stopwatch.during(Activity.AWAITING_RESULTS):
                concurrent.futures.wait(list(self._running))
        batch = self._ahead = OpenBatch(
            self._sessions, self._effort.adaptive, self._progress.show, count, shared and overlaps
        )
        self._track(batch.first_timings)

        def hand_over(path: str | None, built: BuilderInput) -> None:
            batch.compiled += 1
            if path is not None and overlaps:
                infos = list(ArgInfo.from_entry_func(built.mod, remove_preproc=True))
                device = Device(built.target.get_target_device_type())
                batch.ahead[path, device, _specs(infos)] = self._add(batch, path, device, infos)
            self._progress.show(str(batch))

        try:
            with self._stopwatch.during(Activity.COMPILING):
                yield hand_over
        except BaseException:
            self._drop_unclaimed()
            raise

    def run(self, runner_inputs: list[ms.RunnerInput]) -> list[ms.RunnerFuture]:
        """Start measuring. MetaSchedule calls this. The results come when the batch is judged."""
        batch = self._ahead or OpenBatch(self._sessions, self._effort.adaptive, self._progress.show)
        self._ahead = None
        self._track(batch.first_timings)
        try:
            prepared = [self._claim(batch, each) for each in runner_inputs]
        except BaseException:
            batch.first_timings.cancel()
            raise
        finally:
            batch.close()
        self._progress.show(str(batch))
        judged = self._track(_background.submit(self._judge(batch, prepared)))
        results = (partial(self._result, judged, index) for index in range(len(prepared)))
        return [ms.RunnerFuture(judged.done, result) for result in results]

    def failures(self) -> dict[tuple[str, str | None], int]:
        """How many trials have failed so far, by kind of report and device."""
        return self._tally.failures()

    def summary(self) -> str:
        """The run so far: what failed where, was verified and corrected, and took the time."""
        return f"{self._tally.summary(self._effort.verify)}\n{self._stopwatch}"

    def _claim(self, batch: OpenBatch, given: ms.RunnerInput) -> Trial | Report:
        path, infos = str(given.artifact_path), list(given.args_info)
        device = parse_device(str(given.device_type))
        ahead = batch.ahead.pop((path, device, _specs(infos)), None)
        return ahead or self._add(batch, path, device, infos)

    def _add(self, batch: OpenBatch, path: str, device: Device, infos: list[Any]) -> Trial | Report:
        if (specs := _specs(infos)) not in batch.arguments:
            given = self._inputs(infos) if self._inputs else None
            batch.arguments[specs] = specs if given is None else _with_inputs(specs, list(given))
        trial = prepare(path, batch.arguments[specs], replace(self._method, device=device))
        if isinstance(trial, Trial):
            batch.add(trial)
        return trial

    async def _judge(self, batch: OpenBatch, prepared: list[Trial | Report]) -> list[Judgement]:
        trials = [each for each in prepared if isinstance(each, Trial)]
        effort = self._effort._replace(disturbed=batch.disturbed)
        judged = iter(await self._sessions.judge(trials, await batch.outcomes_of(trials), effort))
        judgements = [each if isinstance(each, Report) else next(judged) for each in prepared]
        for judgement in judgements:
            self._tally.count(judgement)
        return judgements

    def _devices_share_this_host(self) -> bool:
        fleet = _background.run(status_or_reason(self._tracker))
        return not isinstance(fleet, str) and shares_this_host(
            fleet, self._key, self._tracker.address
        )

    def _track(self, work: Future[_T]) -> Future[_T]:
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        return work

    def _drop_unclaimed(self) -> None:
        """Candidates that were built, but never given to `run`."""
        if batch := self._ahead:
            self._ahead = None
            batch.first_timings.cancel()
            batch.close()

    def _result(self, judged: Future[list[Judgement]], index: int) -> ms.RunnerResult:
        try:
            with self._stopwatch.during(Activity.AWAITING_RESULTS):
                judgement = judged.result()[index]
        except BaseException:  # Ctrl-C, or an outage: the tuner will ask for no other batch.
            for running in list(self._running):
                running.cancel()
            raise
        finally:
            self._progress.clear()
        if isinstance(judgement, Report):
            return ms.RunnerResult(None, exception_text(judgement))
        return ms.RunnerResult(list(judgement.times), None)


def _specs(infos: Sequence[Any]) -> tuple[str, ...]:
    return tuple(f"{info.dtype}{[int(size) for size in info.shape]}" for info in infos)


def _method_of(evaluator: ms.EvaluatorConfig | None) -> Method:
    if evaluator is None:
        return QUICK
    return Method(
        number=evaluator.number,
        repeat=evaluator.repeat,
        min_repeat_ms=evaluator.min_repeat_ms,
        cache_flush=evaluator.enable_cpu_cache_flush,
    )


def _with_inputs(specs: Sequence[str], supplied: list[object | None]) -> list[object]:
    """A mistake here is the caller's, so it is raised and not stored as every candidate's."""
    if len(supplied) != len(specs):
        raise ValueError(f"inputs gave {len(supplied)} values for {len(specs)} arguments")
    for position, (spec, value) in enumerate(zip(specs, supplied, strict=True)):
        wanted, found = parse_argument(spec), None if value is None else parse_argument(value)
        if found is not None and not (isinstance(found, Operand) and str(found) == str(wanted)):
            raise ValueError(f"inputs gave {found} for argument {position}, which is {wanted}")
    return [spec if value is None else value for spec, value in zip(specs, supplied, strict=True)]
