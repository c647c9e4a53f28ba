"""Timing one module on one device, in the session protocol itself and so without TVM."""

import re
import struct
from typing import Any

from tunefleet_protocol import packets
from tunefleet_protocol.caller import RemoteError, expect
from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.packets import Code
from tunefleet_protocol.report import Blame, Kind, make_report
from tunefleet_protocol.tensors import CPU, DEVICE_TYPES, Device, Tensor
from tunefleet_protocol.values import Dialect, ModuleRef, Pointer, Value

from ._arguments import Operand, make_output
from ._lease import Lease
from ._trial import Trial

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
_FILLABLE = {(8, 1), (16, 1), (32, 1), (64, 1)}
"""The bits and lanes that TVM's random fill handles."""
_FILLER = b"\x3c"
"""Repeated, this byte is a small normal number in every floating-point format."""

_REQUIRED = (UPLOAD, LOAD_MODULE, GET_FUNCTION, TIME_EVALUATOR)
_LOOK_UPS = {
    dialect: [
        (f"look up {name}", packets.packet(dialect, Code.GET_GLOBAL_FUNC, name))
        for name in (*_REQUIRED, RANDOM_FILL)
    ]
    for dialect in Dialect
}


async def run_trial(lease: Lease, trial: Trial) -> tuple[tuple[float, ...], dict[int, Any]]:
    """The times and the outputs. Raises `SessionFailed`."""
    timing = _Timing(lease, trial)
    async with lease.reporting():
        await require_device(lease, trial.method.device)
        await timing.allocate()
        module = await timing.load_and_fill()
        times = await timing.time(*await timing.make_evaluator(module))
        return times, {index: await timing.fetch(index) for index in trial.method.outputs}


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


class _Timing:
    """The steps of a trial. Each is one round trip, save for arrays and old runtimes."""

    def __init__(self, lease: Lease, trial: Trial) -> None:
        self._lease = lease
        self._dialect = lease.caller.dialect
        self._file_name = trial.file_name
        self._code = trial.code
        self._method = trial.method
        self._arity = len(trial.arguments)
        # One list of arguments after another, for each `alloc_repeat`.
        arguments = [*trial.arguments] * trial.method.alloc_repeat
        self._operands = {i: each for i, each in enumerate(arguments) if isinstance(each, Operand)}
        self._values: list[Value] = [None if isinstance(a, Operand) else a for a in arguments]
        self._functions: dict[str, int] = {}

    async def allocate(self) -> None:
        """Also looks up the runtime's functions."""
        requests = [*_LOOK_UPS[self._dialect]]
        tensors = {}
        for index, operand in self._operands.items():
            dtype = operand.dtype_for(self._dialect)
            tensors[index] = Tensor(0, self._method.device, dtype, operand.shape)
            packet = packets.packet(self._dialect, Code.ALLOC_WITH_SCOPE, tensors[index], None)
            requests.append((f"allocate {operand}", packet))
        found = (expect(Pointer, each).address for each in await self._lease.ask(requests))
        self._functions = {name: next(found) for name in (*_REQUIRED, RANDOM_FILL)}
        for index, tensor in tensors.items():
            self._values[index] = tensor._replace(data=next(found))
        if missing := [name for name in _REQUIRED if not self._functions[name]]:
            hint = "Build the device's runtime with USE_RPC=ON. `tunefleet doctor` checks it."
            message = f"this runtime lacks {', '.join(missing)}"
            report = make_report(Kind.RUNTIME_ERROR, message, blame=Blame.DEVICE, hint=hint)
            raise self._lease.failure(report)
        if not self._functions[RANDOM_FILL]:
            older = await self._lease.caller.function(_RANDOM_FILL_BEFORE_0_9)
            self._functions[RANDOM_FILL] = older.address if older else 0

    async def load_and_fill(self) -> ModuleRef:
        name = self._file_name
        requests = [
            (f"upload {name}", self._call(UPLOAD, name, self._code)),
            (f"load {name}", self._call(LOAD_MODULE, name)),
        ]
        copies = []
        for index, operand in self._operands.items():
            tensor = expect(Tensor, self._values[index])
            fillable = self._functions[RANDOM_FILL] and tensor.dtype[1:] in _FILLABLE
            if operand.data is None and fillable:
                requests.append((f"fill {operand}", self._call(RANDOM_FILL, tensor)))
            elif tensor.nbytes:
                copies.append((operand, tensor))
        _, module, *_ = await self._lease.ask(requests)
        for operand, tensor in copies:
            self._lease.operation = f"copy {operand} to the device"
            await self._lease.caller.write(tensor, operand.data or _FILLER * tensor.nbytes)
        return ModuleRef(expect(Pointer, module).address)

    async def make_evaluator(self, module: ModuleRef) -> tuple[str, Pointer]:
        """The function's name, and its evaluator."""
        wanted = self._method.function
        names = (wanted,) if wanted else _ENTRY_NAMES[self._dialect]
        for name in names:
            # Old evaluators crash on a name that the module lacks, so ask first.
            search = self._call(GET_FUNCTION, module, name, False)
            if any(await self._lease.ask([(f"find {name} in {self._file_name}", search)])):
                return name, await self._evaluator_of(module, name)
        hint = "Name a function that it exports, and build it with the device's TVM release."
        message = f"{self._file_name} has no function {names[0]!r}"
        raise self._lease.failure(make_report(Kind.BAD_MODULE, message, hint=hint))

    async def _evaluator_of(self, module: ModuleRef, name: str) -> Pointer:
        method = self._method

        async def make(arity: int) -> Pointer:
            counts = map(int, (method.number, method.repeat, method.min_repeat_ms))
            settings = (*method.device, *counts, *_EVALUATOR_DEFAULTS[arity])
            before_each = _CACHE_FLUSH if method.cache_flush else ""
            packet = self._call(TIME_EVALUATOR, module, name, *settings, before_each)
            (evaluator,) = await self._lease.ask([(f"make a time evaluator for {name}", packet)])
            return expect(Pointer, evaluator)

        try:
            return await make(max(_EVALUATOR_DEFAULTS))
        except RemoteError as error:
            # Nothing but this error tells one legacy release from another.
            expected = re.search(r"expects (8|10|11) arguments", str(error))
            if not expected:
                raise
            return await make(int(expected[1]))

    async def time(self, name: str, evaluator: Pointer) -> tuple[float, ...]:
        times: list[float] = []
        repeat = self._method.repeat
        self._lease.in_kernel = True
        for turn in range(self._method.alloc_repeat):
            values = self._values[turn * self._arity : (turn + 1) * self._arity]
            packet = packets.call(self._dialect, evaluator.address, values)
            (packed,) = await self._lease.ask([(f"call {name} in {self._file_name}", packet)])
            if not isinstance(packed, bytes) or len(packed) != 8 * repeat:
                raise ProtocolError(f"the evaluator did not return {repeat} times")
            times += struct.unpack(f"<{repeat}d", packed)
        self._lease.in_kernel = False
        return tuple(times)

    async def fetch(self, position: int) -> Any:
        index = position % self._arity
        operand, tensor = self._operands[index], expect(Tensor, self._values[index])
        self._lease.operation = f"fetch {operand}"
        output, buffer = make_output(operand, tensor.nbytes)
        if buffer:
            await self._lease.caller.read_into(tensor, buffer)
        return output

    def _call(self, function: str, *arguments: Value) -> bytes:
        return packets.call(self._dialect, self._functions[function], arguments)
