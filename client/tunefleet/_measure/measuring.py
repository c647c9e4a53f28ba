"""One trial of `measure` or `measure_many`, through all its attempts."""

import time
from dataclasses import replace

from tunefleet_protocol.report import Kind, Report
from tunefleet_protocol.status import IN_SERVICE

from .._failure import SessionFailed
from .._tracker.inquiries import status_or_reason
from .._tracker.requests import devices_of
from .attempts import Attempts
from .batch import Batch
from .trial import Measurement, Trial


class Measurer:
    """Serves one batch. Once a trial has found no device, the rest need not each wait in vain."""

    def __init__(self, retries: int) -> None:
        if retries < 0:
            raise ValueError(f"retries must not be negative, but is {retries}")
        self._retries = retries
        self._no_device: Report | None = None

    async def measure(self, batch: Batch, trial: Trial | Report) -> Measurement | Report:
        if isinstance(trial, Report):
            return trial
        attempts, began = Attempts(self._retries), time.monotonic()
        while self._no_device is None:
            try:
                (run,) = await batch.visit([trial], attempts.avoid)
            except SessionFailed as failure:
                report = failure.report
                if report.kind == Kind.NO_DEVICE:
                    self._no_device = report
                    break
                began += report.elapsed_s or 0
                if result := attempts.failed(report):
                    return result
                if report is attempts.mismatch and not await _has_another(batch, report.device):
                    return report
                continue
            outcome = attempts.succeeded(run.device)
            if isinstance(outcome, Report):
                return outcome
            if outcome is not None:
                await batch.tell_timing(trial, run)
                for report in outcome:
                    if report.kind == Kind.WRONG_RESULT:
                        await batch.broker.tell_finding(report)
                if not outcome:
                    return run
                return replace(run, retried=outcome, queued_s=time.monotonic() - began - run.run_s)
        return attempts.mismatch or (attempts.failures or [self._no_device])[-1]


async def _has_another(batch: Batch, device: str | None) -> bool:
    fleet = await status_or_reason(batch.broker.tracker)
    others = [] if isinstance(fleet, str) else devices_of(fleet, batch.request.key)
    return any(each.name != device and each.state in (*IN_SERVICE, "unknown") for each in others)
