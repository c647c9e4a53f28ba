"""When a device needs a check, and the operator's command for bringing it back."""

import logging
from collections.abc import Collection, Iterable, Sequence

from tunefleet_protocol.report import Blame, Kind, Report
from tunefleet_protocol.session.tensors import CPU, Device

from ..launchers.commands import run_command
from ..launchers.slot import Slot

log = logging.getLogger(__name__)

FAILURES_BEFORE_CHECK = 5
RECOVERY_TIMEOUT_S = 300.0


class HealthCheckPolicy:
    """Tuning crashes kernels all day, so no failure condemns a device; it only earns a check."""

    def __init__(self) -> None:
        self.due = False
        self.devices = {CPU}
        self._failures_in_a_row = 0

    def note_report(self, report: Report) -> None:
        """For each report, whether or not it becomes its session's verdict."""
        if report.kind == Kind.DEVICE_FAULT or report.blame == Blame.DEVICE:
            self.due = True

    def note_vanished(self, devices: Collection[Device]) -> None:
        self.devices.update(devices)
        self.due |= bool(devices)

    def note_session(self, report: Report | None, used: Iterable[Device], survived: bool) -> None:
        """`report` is its verdict, which `note_report` has seen."""
        self.devices.update(used)
        if report is None:
            self._failures_in_a_row = 0
        elif report.blame not in (Blame.CLIENT, Blame.OPERATOR):
            self._failures_in_a_row += 1
        if survived or self._failures_in_a_row >= FAILURES_BEFORE_CHECK:
            self.due = True


async def recover(command: Sequence[str], device_name: str, slot: Slot | None = None) -> None:
    """Run the recovery command. Its failure is logged; the next check is the judge."""
    variables = {"TUNEFLEET_DEVICE": device_name}
    if slot and slot.gpu:
        variables["TUNEFLEET_GPU"] = slot.gpu.id
    try:
        code = await run_command(command, RECOVERY_TIMEOUT_S, None, **variables)
        log.info("%s: the recovery command exited with code %d", device_name, code)
    except TimeoutError:
        log.error("%s: the recovery command took over %g s", device_name, RECOVERY_TIMEOUT_S)
    except OSError as error:
        log.error("%s: cannot run the recovery command: %s", device_name, error)
