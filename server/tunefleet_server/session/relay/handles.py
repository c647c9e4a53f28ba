"""Follows a session's packets, to know what its handles mean and what it is doing."""

import contextlib
from collections import deque
from typing import NamedTuple

from tunefleet_protocol.errors import ProtocolError
from tunefleet_protocol.session.functions import (
    DOWNLOAD,
    DOWNLOAD_LINKED,
    GET_FUNCTION,
    LEGACY_ENTRY,
    LOAD_MODULE,
    REMOVE,
    TIME_EVALUATOR,
    UPLOAD,
)
from tunefleet_protocol.session.packets import Code, Head
from tunefleet_protocol.session.replies import MAX_POINTER_REPLY_BYTES
from tunefleet_protocol.session.tensors import Device, Tensor
from tunefleet_protocol.session.values import Dialect, Pointer, Value
from tunefleet_protocol.text import byte_size, one_line

from .bounded import kept_name, remember
from .models import NEW_MACHINE, ModelCalls
from .uploads import Upload, Uploads

MAX_HANDLES = 4096
MAX_ALLOCATIONS = 65_536
MAX_UPLOADS = 4
MAX_DEVICES = 64
_MAX_NAME_CHARS = 200
_RECENT_CALLS = 4
_MAX_EVALUATOR_SETTINGS = 16

_LOOK_UPS = (GET_FUNCTION, TIME_EVALUATOR)
_FILE_VERBS = {
    UPLOAD: "upload",
    LOAD_MODULE: "load",
    DOWNLOAD: "download",
    DOWNLOAD_LINKED: "link",
    REMOVE: "remove",
}
_DEVICE_VERBS = {
    Code.SET_DEVICE: "select",
    Code.GET_ATTR: "query",
    Code.FREE_DATA: "free memory on",
    Code.STREAM_SYNC: "synchronise",
}


class Origin(NamedTuple):
    """How a handle was got from an upload, under the client's own names."""

    file: str
    upload: Upload | None
    is_module: bool = False
    function: str | None = None
    evaluator: tuple[Value, ...] = ()
    """For a time evaluator, the arguments that followed the function's name."""
    machine: int = 0
    """For a Relax VM and its functions, the VM's address."""


class Handle(NamedTuple):
    """A function, a module or an object, and the uploaded file that it came from."""

    name: str
    file: str | None = None
    origin: Origin | None = None

    def __str__(self) -> str:
        return f"{self.name} in {self.file}" if self.file else self.name


class Activity(NamedTuple):
    """A call of a function, or work on a module that calls none of its functions."""

    handle: Handle
    call: Head | None = None
    first_argument: int = 0
    """A VM is given a function's name before its arguments."""


class Allocation(NamedTuple):
    device: Device
    nbytes: int
    tensor: Tensor | None = None  # None for raw workspace.
    scope: str | None = None


_UNKNOWN = Handle("a function")


class HandleTable:
    """What a session has made: functions, modules, allocations and uploads, each up to a limit."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._handles: dict[int, Handle] = {}
        self._allocations: dict[tuple[Device, int], Allocation] = {}
        self._upload_starts: dict[str, bytes] = {}
        self._arriving: Upload | None = None
        self._models = ModelCalls()
        self.uploads = Uploads()
        self.recent_calls: deque[Activity] = deque(maxlen=_RECENT_CALLS)
        """Of functions that came from an upload."""
        self.latest_load: Activity | None = None
        self.allocated_bytes: dict[Device, int] = {}
        self.devices: set[Device] = set()
        """Those that the session has tried to allocate on."""

    def note_request(self, request: Head) -> None:
        """It is about to go to the worker."""
        self._arriving = None
        if request.code is not Code.CALL:
            return
        callee = self._callee(request)
        if callee.origin:
            if (called := self._called(callee, request)).call:
                self.recent_calls.append(called)
        elif callee.name == UPLOAD:
            match self.values(request):
                case [str(name), bytes(start)]:
                    remember(self._upload_starts, _short(name), start, MAX_UPLOADS)
                    self._arriving = self.uploads.begin(kept_name(name), start, request.missing)

    def note_body(self, data: bytes) -> None:
        """More of the request that was noted last."""
        if self._arriving:
            self._arriving.add(data)

    def record(self, request: Head, reply: Head) -> None:
        """Note what a request that succeeded has made or freed."""
        code = request.code
        if code is Code.CALL:
            self._record_call(request, reply)
        elif code is Code.GET_GLOBAL_FUNC:
            match self.values(request), self.values(reply):
                case [str(name)], [Pointer(address)] if address:
                    remember(self._handles, address, Handle(_short(name)), MAX_HANDLES)
        elif code is Code.ALLOC_WITH_SCOPE or code is Code.ALLOC_DATA:
            match self.requested_allocation(request), self.values(reply):
                case Allocation() as allocation, [Pointer(address)]:
                    self._record_allocation(allocation, address)
        elif code is Code.FREE_DATA:
            match self.values(request):
                case [Device() as device, Pointer(address)]:
                    if freed := self._allocations.pop((device, address), None):
                        self.allocated_bytes[device] -= freed.nbytes

    def requested_allocation(self, request: Head) -> Allocation | None:
        match self.values(request):
            case [Tensor() as tensor, str() | None as scope]:
                wanted = Allocation(tensor.device, tensor.nbytes, tensor, scope)
            case [Device() as device, int(nbytes), _, _]:
                wanted = Allocation(device, nbytes)
            case _:
                return None
        if len(self.devices) < MAX_DEVICES:
            self.devices.add(wanted.device)
        return wanted

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        return self._allocations.get((tensor.device, tensor.data))

    def function_and_file(self, request: Head) -> tuple[str, str]:
        """The function that `request` calls, and the file that it names. Either may be empty."""
        if request.code is not Code.CALL:
            return "", ""
        match self.values(request):
            case [str(file), *_]:
                return self._callee(request).name, _short(file)
        return self._callee(request).name, ""

    def upload_start(self, file: str) -> bytes | None:
        """The first bytes of one of the latest uploads."""
        return self._upload_starts.get(file)

    def activity_of(self, request: Head) -> Activity | None:
        """None for a request that neither calls a function nor works on a module."""
        if request.code is not Code.CALL:
            return None
        callee = self._callee(request)
        if callee.name == LOAD_MODULE or callee.name in _LOOK_UPS:
            made = self._result(callee, request)
            if made.origin is None:
                return None
            return Activity(made._replace(origin=Origin(made.origin.file, made.origin.upload)))
        return None if callee.name in _FILE_VERBS else self._called(callee, request)

    def _called(self, callee: Handle, request: Head) -> Activity:
        """A call through a VM counts as one of the model's function."""
        origin = callee.origin
        if not (origin and origin.function and (origin.machine or origin.function == NEW_MACHINE)):
            return Activity(callee, request)
        call = self._models.call_in(origin.machine, origin.function, request, self.values(request))
        origin = origin._replace(function=call and call.function)
        if call is None:
            return Activity(callee._replace(origin=origin))
        handle = Handle(_short(call.function), callee.file, origin)
        return Activity(handle, call.request, call.first)

    def tensors_of(self, request: Head | None) -> dict[int, Tensor]:
        """A call's, by position."""
        values = self.values(request) if request and request.code is Code.CALL else []
        return {at: value for at, value in enumerate(values) if isinstance(value, Tensor)}

    def describe(self, request: Head | None) -> str:
        """Such as `call main in matmul.tar`."""
        if request is None:
            return "idle"
        code = request.code
        if code is Code.CALL:
            return self._describe_call(request)
        if code in (Code.COPY_TO_REMOTE, Code.COPY_FROM_REMOTE):
            with contextlib.suppress(ProtocolError):
                way = "to" if code is Code.COPY_TO_REMOTE else "from"
                return f"copy {way} {request.copy().tensor.device}"
        if code in (Code.ALLOC_WITH_SCOPE, Code.ALLOC_DATA) and (
            wanted := self.requested_allocation(request)
        ):
            sized = wanted.tensor is None or min(wanted.tensor.shape, default=0) >= 0
            amount = byte_size(wanted.nbytes) if sized else wanted.tensor
            return f"allocate {amount} on {wanted.device}"
        match code, self.values(request):
            case Code.INIT_SERVER, _:
                return "start the session"
            case Code.GET_GLOBAL_FUNC, [str(name)]:
                return f"look up {_short(name)}"
            case Code.GET_GLOBAL_FUNC, _:
                return "look up a function"
            case Code.COPY_AMONG_REMOTE, [Tensor() as source, Tensor() as target, _]:
                return f"copy from {source.device} to {target.device}"
            case _, [Device() as device, *_] if code in _DEVICE_VERBS:
                return f"{_DEVICE_VERBS[code]} {device}"
        return code.name.lower().replace("_", " ")

    def _describe_call(self, request: Head) -> str:
        callee = self._callee(request)
        match self.values(request):
            case [str(file), *_] if callee.name in _FILE_VERBS:
                links = callee.name == LOAD_MODULE and file.endswith((".tar", ".o"))
                return f"{'link' if links else _FILE_VERBS[callee.name]} {_short(file)}"
            case [module, str(name), *_] if callee.name in _LOOK_UPS:
                return f"look up {self._member(module, name)}"
        return f"call {self._called(callee, request).handle}"

    def _record_call(self, request: Head, reply: Head) -> None:
        callee = self._callee(request)
        if callee.name != UPLOAD and len(reply.data) <= MAX_POINTER_REPLY_BYTES:
            match self.values(reply):
                case [_, Pointer(address)]:
                    made = self._result(callee, request)
                    if made.origin and callee.origin and callee.origin.function == NEW_MACHINE:
                        made = made._replace(origin=made.origin._replace(machine=address))
                    remember(self._handles, address, made, MAX_HANDLES)
                    if callee.name == LOAD_MODULE:
                        self.latest_load = Activity(made)

    def _result(self, callee: Handle, request: Head) -> Handle:
        match self.values(request):
            case [str(file)] if callee.name == LOAD_MODULE:
                origin = Origin(
                    kept_name(file), self.uploads.named(kept_name(file)), is_module=True
                )
                return Handle("the module", _short(file), origin)
            case [module, str(name), *settings] if callee.name in _LOOK_UPS:
                timed = callee.name == TIME_EVALUATOR and len(settings) <= _MAX_EVALUATOR_SETTINGS
                return self._member(module, name, tuple(map(_bounded, settings)) if timed else ())
        origin_of_result = callee.origin and Origin(callee.origin.file, callee.origin.upload)
        return Handle(_short(f"the result of {callee.name}"), callee.file, origin_of_result)

    def _member(self, module: Value, name: str, evaluator: tuple[Value, ...] = ()) -> Handle:
        owner = self._handles.get(module.address) if isinstance(module, Pointer) else None
        file, origin = (owner.file, owner.origin) if owner else (None, None)
        if origin:
            function = kept_name(name) if origin.is_module or origin.machine else None
            origin = Origin(origin.file, origin.upload, False, function, evaluator, origin.machine)
        return Handle("main" if name == LEGACY_ENTRY else _short(name), file, origin)

    def _record_allocation(self, allocation: Allocation, address: int) -> None:
        device, totals = allocation.device, self.allocated_bytes
        if len(self._allocations) < MAX_ALLOCATIONS and device in self.devices:
            self._allocations[device, address] = allocation
            totals[device] = totals.get(device, 0) + allocation.nbytes

    def _callee(self, request: Head) -> Handle:
        try:
            return self._handles.get(request.handle(), _UNKNOWN)
        except ProtocolError:
            return _UNKNOWN

    def values(self, head: Head) -> list[Value]:
        """Empty for a packet that we cannot follow; the worker is the judge of those."""
        try:
            return head.values(self._dialect)
        except ProtocolError:
            return []


def _short(name: str) -> str:
    return one_line(name, _MAX_NAME_CHARS)


def _bounded(setting: Value) -> Value:
    if isinstance(setting, str):
        return kept_name(setting)
    return setting if isinstance(setting, int) else None
