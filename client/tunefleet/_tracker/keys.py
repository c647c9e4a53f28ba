"""Which devices of a status a key asks for, as the tracker would decide it."""

import difflib
import re
import time
from collections import Counter
from collections.abc import Callable

from tunefleet_protocol.status import DeviceStatus, FleetStatus, MissingDevice
from tunefleet_protocol.tracker.labels import parse_labels, selector_of

from .api import STOCK

_NEAREST = 5
_PAIRS_LISTED = 20

_Known = DeviceStatus | MissingDevice


def devices_of(fleet: FleetStatus, key: str) -> list[DeviceStatus]:
    return list(filter(_suits(fleet, key), fleet.devices))


def missing_of(fleet: FleetStatus, key: str) -> list[MissingDevice]:
    return list(filter(_suits(fleet, key), fleet.missing))


def pinned(key: str, device: str) -> str:
    """The key that asks for `device`, which is one of those that `key` asks for."""
    if re.search(rf"@\s*{re.escape(device)}$", key):
        return key
    selector = re.search("@[^@=]+=", key)
    return f"{key[: selector.start()].strip() if selector else key}@{device}"


def describe_key(fleet: FleetStatus, key: str) -> str:
    """Why a request for `key` would have to wait."""
    now = fleet.now or time.time()
    states = Counter(_state(device, now) for device in devices_of(fleet, key))
    states += Counter(missing=len(missing_of(fleet, key)))
    if states:
        return f"{key!r} has " + ", ".join(f"{count} {state}" for state, count in states.items())
    if not (known := _known(fleet)):
        return "the tracker has no devices"
    plain, rest = _split(fleet, key)
    if not rest:
        nearest = _nearest(key, {each.key for each in known})
        return f"no device has the key {key!r}; the nearest keys are {nearest}"
    keyed = [each for each in known if each.key == plain]
    if "=" in rest:
        return _why_unmatched(plain, rest, keyed)
    nearest = _nearest(rest, {each.name for each in keyed})
    return f"no device of {plain!r} is named {rest!r}; the nearest names are {nearest}"


def _known(fleet: FleetStatus) -> list[_Known]:
    return [*fleet.devices, *fleet.missing]


def _split(fleet: FleetStatus, key: str) -> tuple[str, str]:
    """A registered key comes first, and only a tunefleet tracker reads what follows an `@`."""
    keys = {each.key for each in _known(fleet)}
    if key not in keys and fleet.tracker != STOCK:
        for position, sign in enumerate(key):
            plain, rest = key[:position].strip(), key[position + 1 :].strip()
            if sign == "@" and plain in keys and rest:
                return plain, rest
    return key, ""


def _suits(fleet: FleetStatus, key: str) -> Callable[[_Known], bool]:
    plain, rest = _split(fleet, key)
    if not rest:
        return lambda each: each.key == plain
    if "=" not in rest or any((each.key, each.name) == (plain, rest) for each in _known(fleet)):
        return lambda each: (each.key, each.name) == (plain, rest)
    try:
        selector = selector_of(parse_labels(rest))
    except ValueError:
        return lambda _: False
    return lambda each: each.key == plain and selector <= selector_of(each.labels)


def _state(device: DeviceStatus, now: float) -> str:
    in_force = device.booking and device.booking.starts_at <= now and device.booking
    return f"{device.state} and booked for {in_force.user}" if in_force else str(device.state)


def _why_unmatched(key: str, selector: str, devices: list[_Known]) -> str:
    try:
        wanted = parse_labels(selector)
    except ValueError as error:
        return f"cannot read {selector!r}: {error}"
    pairs = sorted({f"{n}={v}" for each in devices for n, v in each.labels.items() if n in wanted})
    if pairs:
        return f"no device of {key!r} has {selector}; they have {', '.join(pairs[:_PAIRS_LISTED])}"
    return f"no device of {key!r} has such a label as {selector}; see `tunefleet status --labels`"


def _nearest(word: str, words: set[str]) -> str:
    return ", ".join(difflib.get_close_matches(word, sorted(words), n=_NEAREST, cutoff=0))
