"""Follows calls of a Relax VM, which gets a function's arguments in one and runs it in another."""

from typing import NamedTuple

from tunefleet_protocol.session.packets import Head
from tunefleet_protocol.session.values import Value

from .bounded import kept_name, remember

NEW_MACHINE = "vm_load_executable"
MAX_HELD_INPUTS = 16

_HOUSEKEEPING = (
    NEW_MACHINE,
    "vm_initialization",
    "invoke_closure",
    "set_instrument",
    "get_output",
    "get_output_arity",
    "get_function_arity",
    "get_function_param_name",
    "set_input_with_param_module",
)


class ModelCall(NamedTuple):
    """A model's function, and the request that holds its arguments from position `first` on."""

    function: str
    request: Head | None
    first: int = 0


class ModelCalls:
    """The latest arguments that a session has left with its VMs."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, str], ModelCall] = {}

    def call_in(
        self, machine: int, member: str, request: Head, values: list[Value]
    ) -> ModelCall | None:
        """What `request`, a call of a VM's `member`, runs or prepares. None for housekeeping."""
        match member, values:
            case "set_input", [str(function), *_]:
                return self._hold(machine, function, ModelCall(kept_name(function), request, 1))
            case "save_function", [str(function), str(saved_as), *_]:
                return self._hold(machine, saved_as, ModelCall(kept_name(function), request, 3))
            case "invoke_stateful", [str(function)]:
                name = kept_name(function)
                return self._held.get((machine, name), ModelCall(name, None))
            case "set_input" | "save_function" | "invoke_stateful", _:
                return None
        if member in _HOUSEKEEPING:
            return None
        saved = None if values else self._held.get((machine, member))
        return saved or ModelCall(member, request)

    def _hold(self, machine: int, name: str, call: ModelCall) -> ModelCall:
        remember(self._held, (machine, kept_name(name)), call, MAX_HELD_INPUTS)
        return call
