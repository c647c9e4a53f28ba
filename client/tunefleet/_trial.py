"""Timing one module on one device, in the session protocol itself and so without TVM."""

import os
import re
import statistics
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefleet_protocol.caller import RemoteError, expect
from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.report import Blame, Kind, Report, make_report
from tunefleet_protocol.tensors import CPU, DEVICE_TYPES, Device, Tensor
from tunefleet_protocol.values import Dialect, ModuleRef, Pointer, Value

from ._arguments import Argument, Operand, make_output, parse_argument
from ._failure import SessionFailed
from ._lease import Lease

UPLOAD = "tvm.rpc.server.upload"
LOAD_MODULE = "tvm.rpc.server.load_module"
GET_FUNCTION = "tvm.rpc.server.ModuleGetFunction"
TIME_EVALUATOR = "runtime.RPCTimeEvaluator"
RANDOM_FILL = "tvm.contrib.random.random_fill_for_measure"
_RANDOM_FILL_BEFORE_0_9 = "tvm.contrib.random.random_fill"
_CACHE_FLUSH = "cache_flush_cpu_non_first_arg"

# The entry function became `main` in TVM 0.22, one release after the dialect changed.
_ENTRY_NAMES = {Dialect.LEGACY: ("__tvm_main__",), Dialect.FFI: ("main", "__tvm_main__")}

# The evaluator's arguments between `min_repeat_ms` and `f_preproc`, by its argument count. They
# are limit_zero_time_iterations, cooldown_interval_ms, repeats_to_cooldown and cache_flush_bytes.
_EVALUATOR_DEFAULTS = {
    12: (100, 0, 1, 0),  # TVM 0.14 and later
    11: (100, 0, 1),  # 0.10 to 0.13
    10: (0, 1),  # 0.9
    8: (),  # 0.8
}
_FILLER = b"\x3c"
"""Repeated, this byte is a small normal number in every floating-point format."""
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A module's times on one device."""

    __module__ = "tunefleet"

    times: tuple[float, ...]
    """Seconds per call, one figure for each repeat."""
    device: str
    session: str | None
    queued_s: float
    """From asking for a device to having a session, over all attempts."""
    run_s: float
    """How long the session held the device."""
    outputs: dict[int, Any] = field(default_factory=dict, repr=False, compare=False)
    """The arguments that were asked for, by position."""
    retried: tuple[Report, ...] = ()
    """Why earlier attempts failed."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.times)


@dataclass(frozen=True, kw_only=True)
class Method:
    """How to measure."""

    function: str | None = None
    device: Device = CPU
    number: int = 3
    repeat: int = 1
    min_repeat_ms: int = 0
    cache_flush: bool = False
    outputs: Sequence[int] = ()
    alloc_repeat: int = 1

    def __post_init__(self) -> None:
        for name, least in (
            ("number", 1),
            ("repeat", 1),
            ("min_repeat_ms", 0),
            ("alloc_repeat", 1),
        ):
            value = getattr(self, name)
            if not (hasattr(value, "__index__") and least <= value <= _MAX_INT32):
                raise ValueError(f"{name} must be a whole number of at least {least}, not {value}")


@dataclass(frozen=True)
class Trial:
    file_name: str
    code: bytes
    arguments: Sequence[Argument]
    method: Method


def prepare(
    module: str | os.PathLike[str], args: Sequence[object], method: Method
) -> Trial | Report:
    """Everything that can be read and checked before a device is taken."""
    try:
        arguments = [parse_argument(value) for value in ([args] if isinstance(args, str) else args)]
        for index in method.outputs:
            if not -len(arguments) <= index < len(arguments):
                raise ValueError(f"output {index} is not among the {len(arguments)} arguments")
            if not isinstance(arguments[index], Operand):
                raise ValueError(f"output {index} is a number, not a tensor")
    except SessionFailed as failure:
        return failure.report
    except ValueError as error:
        return make_report(Kind.BAD_ARGUMENT, str(error))
    path = Path(os.path.expanduser(module))
    try:
        return Trial(path.name, path.read_bytes(), arguments, method)
    except OSError as error:
        hint = "Give the path of a file that `export_library` wrote."
        message = f"cannot read {path}: {error.strerror}"
        return make_report(Kind.BAD_MODULE, message, blame=Blame.CLIENT, hint=hint)


async def run_trial(lease: Lease, trial: Trial) -> tuple[tuple[float, ...], dict[int, Any]]:
    """The times and the outputs. Raises `SessionFailed`."""
    method = trial.method
    times: list[float] = []
    outputs = {}
    async with lease.reporting():
        await require_device(lease, method.device)
        module = await _load(lease, trial)
        name = await _find_entry(lease, module, trial)
        evaluator = await _make_evaluator(lease, module, name, method)
        for _ in range(method.alloc_repeat):
            values = await _place(lease, trial)
            lease.operation, lease.in_kernel = f"call {name} in {trial.file_name}", True
            packed = expect(bytes, await lease.caller.call(evaluator, *values))
            lease.in_kernel = False
            if len(packed) != 8 * method.repeat:
                raise ProtocolError(f"{len(packed)} bytes are not {method.repeat} times")
            times += struct.unpack(f"<{method.repeat}d", packed)
        for index in method.outputs:
            operand, tensor = trial.arguments[index], expect(Tensor, values[index])
            assert isinstance(operand, Operand)
            lease.operation = f"fetch {operand}"
            outputs[index], buffer = make_output(operand, tensor.nbytes)
            if buffer:
                await lease.caller.read_into(tensor, buffer)
    return tuple(times), outputs


async def require_device(lease: Lease, device: Device) -> None:
    lease.operation = f"look for {device}"
    if device.type == CPU.type or await lease.caller.exists(device):
        return
    found = ["cpu"] + [
        api
        for api in ("cuda", "opencl", "vulkan", "metal", "rocm")
        if api != device.api or device.id
        if await lease.caller.exists(Device(DEVICE_TYPES[api]))
    ]
    message = f"this runtime has no {device}; it has {', '.join(found)}"
    raise lease.failure(make_report(Kind.DEVICE_MISSING, message))


async def _call(lease: Lease, name: str, *arguments: Value) -> Value:
    function = await lease.caller.function(name)
    if function is None:
        hint = "Build the device's runtime with USE_RPC=ON. `tunefleet doctor` checks it."
        message = f"this runtime has no {name}"
        report = make_report(Kind.RUNTIME_ERROR, message, blame=Blame.DEVICE, hint=hint)
        raise lease.failure(report)
    return await lease.caller.call(function, *arguments)


async def _load(lease: Lease, trial: Trial) -> ModuleRef:
    lease.operation = f"upload {trial.file_name}"
    await _call(lease, UPLOAD, trial.file_name, trial.code)
    lease.operation = f"load {trial.file_name}"
    return ModuleRef(expect(Pointer, await _call(lease, LOAD_MODULE, trial.file_name)).address)


async def _find_entry(lease: Lease, module: ModuleRef, trial: Trial) -> str:
    """Old evaluators crash on a name that the module lacks, so ask first."""
    wanted = trial.method.function
    names = (wanted,) if wanted else _ENTRY_NAMES[lease.caller.dialect]
    for name in names:
        if await _call(lease, GET_FUNCTION, module, name, False):
            return name
    hint = "Name a function that it exports, and build it with the device's TVM release."
    message = f"{trial.file_name} has no function {names[0]!r}"
    raise lease.failure(make_report(Kind.BAD_MODULE, message, hint=hint))


async def _make_evaluator(lease: Lease, module: ModuleRef, name: str, method: Method) -> Pointer:
    async def make(count: int) -> Pointer:
        counts = map(int, (method.number, method.repeat, method.min_repeat_ms))
        before_each = _CACHE_FLUSH if method.cache_flush else ""
        settings = (*method.device, *counts, *_EVALUATOR_DEFAULTS[count])
        evaluator = await _call(lease, TIME_EVALUATOR, module, name, *settings, before_each)
        return expect(Pointer, evaluator)

    try:
        return await make(max(_EVALUATOR_DEFAULTS))
    except RemoteError as error:
        # Nothing but this error tells one legacy release from another.
        expected = re.search(r"expects (8|10|11) arguments", str(error))
        if not expected:
            raise
        return await make(int(expected[1]))


async def _place(lease: Lease, trial: Trial) -> list[Value]:
    """Allocate and fill each tensor."""
    caller = lease.caller
    fill = await caller.function(RANDOM_FILL) or await caller.function(_RANDOM_FILL_BEFORE_0_9)
    values: list[Value] = []
    for argument in trial.arguments:
        if not isinstance(argument, Operand):
            values.append(argument)
            continue
        lease.operation = f"allocate {argument}"
        dtype = argument.dtype_for(caller.dialect)
        tensor = await caller.allocate(trial.method.device, dtype, argument.shape)
        values.append(tensor)
        lease.operation = f"fill {argument}"
        if argument.data is None and fill and dtype.bits >= 8 and dtype.lanes == 1:
            await caller.call(fill, tensor)
        elif tensor.nbytes:
            await caller.write(tensor, argument.data or _FILLER * tensor.nbytes)
    return values
