"""One key's devices, indexed by the selectors in use, so that a match needs no search."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from tunefleet_protocol.status import IN_SERVICE, DeviceState
from tunefleet_protocol.tracker.labels import Selector, selector_of

from .lines import Queue
from .model import FREE, Counts, Device, Waiter
from .rules import login_of

MAX_SELECTORS = 256
RELAYED: Selector = frozenset({("", "relayed")})
"""Selects the devices whose sessions pass through the tracker. No label has an empty name."""


class Selection:
    """The devices that one selector matches, and who waits for any of them."""

    __slots__ = ("devices", "free", "free_but_flagged", "idle_since", "open", "queue", "selector")

    def __init__(self, selector: Selector) -> None:
        self.selector = selector
        self.devices: dict[Device, None] = {}
        self.open: set[str] = set()
        """The names of those that are in service and not booked."""
        # Longest idle first. A plain dict gets slow when it is emptied from the front.
        self.free: OrderedDict[Device, None] = OrderedDict()
        self.free_but_flagged: OrderedDict[Device, None] = OrderedDict()
        self.queue = Queue()
        self.idle_since = 0.0
        """When it was last asked for."""

    def free_devices(self) -> Iterator[Device]:
        """Without those that are kept for a user."""
        return chain(self.free, self.free_but_flagged)


class Pool:
    """Knows which devices suit a waiter, and which queues a device can serve."""

    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}
        self.any = Selection(frozenset())
        self.selections = {self.any.selector: self.any}
        self.pinned: dict[str, Queue] = {}
        """Who waits for each named device."""
        self.booked: dict[Device, None] = {}
        """Those in service."""
        self.free: OrderedDict[Device, None] = OrderedDict()
        self.free_for: dict[str, OrderedDict[Device, None]] = {}
        """The free devices that are kept for each user."""
        self.pending = 0
        self.has_relayed = False

    @property
    def counts(self) -> Counts:
        return Counts(len(self.devices), len(self.free), self.pending)

    def architectures(self) -> set[str]:
        return {d.facts.arch for d in self.devices.values() if d.facts and d.facts.arch}

    def waiters(self) -> Iterator[Waiter]:
        queues = chain((each.queue for each in self.selections.values()), self.pinned.values())
        return chain.from_iterable(queue.waiters() for queue in queues)

    # Devices

    def add(self, device: Device) -> None:
        """It is in no index until `index`."""
        self.devices[device.name] = device
        device.selector = selector_of(device.labels)
        if device.port is None:
            self.has_relayed = True
            device.selector |= RELAYED
        device.selections = [s for s in self.selections.values() if s.selector <= device.selector]
        for selection in device.selections:
            selection.devices[device] = None

    def remove(self, device: Device) -> None:
        del self.devices[device.name]
        self.index(device, DeviceState.OFFLINE)
        for selection in device.selections:
            del selection.devices[device]

    def index(self, device: Device, state: DeviceState) -> bool:
        """Put the device where this state says. Returns whether some user has lost it."""
        if device.free_in:
            for listing in device.free_in:
                del listing[device]
            device.free_in = []
        if state is FREE:
            self._list_as_free(device)
        serving = state in IN_SERVICE and device.drain is None
        service = (device.booking,) if serving else None
        if service == device.service:
            return False
        was_serving, device.service = device.service is not None, service
        self.booked.pop(device, None)
        if serving and device.booking:
            self.booked[device] = None
        for selection in device.selections:
            if serving and not device.booking:
                selection.open.add(device.name)
            else:
                selection.open.discard(device.name)
        return was_serving

    def _list_as_free(self, device: Device) -> None:
        if device.kept_for:
            listings = [self.free_for.setdefault(user, OrderedDict()) for user in device.kept_for]
        elif device.flagged:
            listings = [selection.free_but_flagged for selection in device.selections]
        else:
            listings = [selection.free for selection in device.selections]
        listings.append(self.free)
        for listing in listings:
            listing[device] = None
        device.free_in = listings

    # Selectors

    def select(self, selector: Selector, now: float) -> Selection | None:
        """None if too many other selectors have waiters."""
        if (selection := self.selections.get(selector)) is None:
            if len(self.selections) > MAX_SELECTORS:
                self.tidy(unused_since=now)
                if len(self.selections) > MAX_SELECTORS:
                    return None
            selection = self.selections[selector] = self._new_selection(selector)
        selection.idle_since = now
        return selection

    def _new_selection(self, selector: Selector) -> Selection:
        selection = Selection(selector)
        for device in self.devices.values():
            if selector <= device.selector:
                selection.devices[device] = None
                device.selections.append(selection)
                if device.name in self.any.open:
                    selection.open.add(device.name)
        for device in self.any.free_devices():
            if device in selection.devices:
                listing = selection.free if device in self.any.free else selection.free_but_flagged
                listing[device] = None
                device.free_in.append(listing)
        return selection

    def tidy(self, unused_since: float) -> None:
        """Each selection costs its devices a little at every change."""
        self.free_for = {user: devices for user, devices in self.free_for.items() if devices}
        for selector, selection in list(self.selections.items()):
            if selector and not selection.queue.by_age and selection.idle_since <= unused_since:
                del self.selections[selector]
                for device in selection.devices:
                    device.selections.remove(selection)

    # Matching

    def suits(self, device: Device, waiter: Waiter) -> bool:
        if not is_asked_for(device, waiter) or not may_use(device.kept_for, waiter):
            return False
        if waiter.pin or device.name not in waiter.avoid:
            return True
        return waiter.selection.open <= waiter.avoid and not any(
            other.name not in waiter.avoid for other in self.booked_for(waiter)
        )

    def booked_for(self, waiter: Waiter) -> Iterator[Device]:
        return (d for d in self.booked if may_use(d.kept_for, waiter) and is_asked_for(d, waiter))

    def device_for(self, waiter: Waiter) -> Device | None:
        """One that is kept for its user goes first, which leaves the rest to others."""
        if waiter.pin:
            device = self.devices.get(waiter.pin)
            return device if device and device in self.free and self.suits(device, waiter) else None
        if waiter.selection.free and not (self.free_for or waiter.avoid):
            return next(iter(waiter.selection.free))
        devices = waiter.selection.free_devices()
        if self.free_for:
            own = (self.free_for.get(user, ()) for user in (waiter.who, login_of(waiter.who)))
            devices = chain(*own, devices)
        for device in devices:
            if self.suits(device, waiter):
                return device
        return None

    def queues_for(self, device: Device) -> list[Queue]:
        queues = [selection.queue for selection in device.selections if selection.queue.by_age]
        if device.name in self.pinned:
            queues.append(self.pinned[device.name])
        return queues


def is_asked_for(device: Device, waiter: Waiter) -> bool:
    return waiter.pin in (None, device.name) and waiter.selection.selector <= device.selector


def may_use(kept_for: frozenset[str], waiter: Waiter) -> bool:
    return not kept_for or waiter.who in kept_for or login_of(waiter.who) in kept_for
