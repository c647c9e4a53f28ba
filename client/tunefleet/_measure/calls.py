"""Says in a report which trial it is about, so that the trial can be replayed."""

import hashlib
from collections.abc import Iterable

from tunefleet_protocol.report import (
    MAX_CALL_NAME_CHARS,
    Blame,
    Call,
    Kind,
    Report,
    Timer,
    with_call,
)
from tunefleet_protocol.session.functions import (
    CACHE_FLUSH,
    LEGACY_ENTRY,
)
from tunefleet_protocol.session.values import Dialect

from .trial import Trial


def with_trial(
    report: Report, trial: Trial, timeout_s: float | None = None, dialect: Dialect = Dialect.FFI
) -> Report:
    """Leaves a report alone that already names a module, as a tunefleet server's does."""
    if report.module_sha256:
        return report
    method, timer = trial.method, None
    if method.timed:
        timer = Timer(
            number=int(method.number),
            repeat=int(method.repeat),
            min_repeat_ms=int(method.min_repeat_ms),
            f_preproc=CACHE_FLUSH if method.cache_flush else "",
        )
    arguments = [str(each) for each in trial.arguments]
    if trial.nesting:
        arguments = [arguments[at] if isinstance(at, int) else "<object>" for at in trial.nesting]
    is_legacy_kernel = dialect is Dialect.LEGACY and not trial.module.is_model
    call = Call(
        file=_as_sent(trial.module.file_name),
        function=_as_sent(method.function or (LEGACY_ENTRY if is_legacy_kernel else "main")),
        device=str(method.device),
        arguments=arguments,
        timer=timer,
        check_bounds=method.check_bounds,
        timeout_s=timeout_s,
    )
    return with_call(report, call, hashlib.sha256(trial.module.code).hexdigest())


def with_advice(report: Report, trial: Trial) -> Report:
    """The usual hint for a timeout suits a tuner's candidate. A whole model is often just slow."""
    if (report.kind, report.blame) != (Kind.TIMEOUT, Blame.WORKLOAD) or not trial.module.is_model:
        return report
    calls = 2 + trial.method.number * trial.method.repeat
    hint = f"Raise the timeout: it has to cover the upload and {calls} calls of the whole model."
    return report.model_copy(update={"hint": hint})


def module_named_in(report: Report, trials: Iterable[Trial]) -> bytes | None:
    codes = (trial.module.code for trial in trials if report.module_sha256)
    return next((c for c in codes if hashlib.sha256(c).hexdigest() == report.module_sha256), None)


def _as_sent(name: str) -> str:
    return name.encode(errors="replace").decode()[-MAX_CALL_NAME_CHARS:]
