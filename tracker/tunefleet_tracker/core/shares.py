"""How many devices each user holds, and how much of each key's time they have had lately."""

import math
from collections import Counter
from dataclasses import dataclass

from .model import Device, Session, Waiter
from .rules import Rules

MAX_SHARES = 10_000
RETURN_S = 0.2
"""A user who asks again this soon after a session is in a loop of trials."""
_CHARGE_AT_GRANT_S = 0.001
"""So that users who are level take turns when several devices are free at once."""


@dataclass(slots=True, eq=False)
class Share:
    """One account's use of one key."""

    weight: float
    used_s: float = 0
    as_of: float = 0
    level: float = -math.inf
    """Orders shares as `used_s / weight` does. All fade at one rate, so only a charge moves it."""
    last_session_s: float = _CHARGE_AT_GRANT_S
    left_at: float = -math.inf
    returns_promptly: bool = False
    lines: int = 0
    devices: int = 0


@dataclass(slots=True, eq=False)
class Holding:
    session: Session
    account: str
    share: Share
    charged_until: float


class Shares:
    """Follows sessions only while fair share or a limit on devices needs that."""

    def __init__(self, fair: bool) -> None:
        self.fair = fair
        self.active = fair
        self.rules = Rules()
        self.has_rules = False
        self.held: Counter[str] = Counter()
        self.holdings: dict[Device, Holding] = {}
        self._shares: dict[tuple[str, str], Share] = {}

    def set_rules(self, rules: Rules, now: float) -> None:
        """Devices and waiters must be shown to it again afterwards."""
        for device in list(self.holdings):
            self.release(device, now)
        for share in self._shares.values():
            share.used_s, share.as_of = self.used_s(share, now), now
        self.rules, self.has_rules = rules, True
        self.active = self.fair or rules.limits_devices
        for (_, account), share in self._shares.items():
            share.weight = rules.of(account).weight
            self.charge(share, 0, now)

    def apply_rules(self, waiter: Waiter) -> None:
        waiter.account = self.rules.account_of(waiter.who)
        rules = self.rules.of(waiter.account)
        waiter.max_devices = rules.max_devices
        waiter.priority = waiter.asked_priority
        if rules.max_priority is not None and rules.max_priority < waiter.priority:
            waiter.priority = rules.max_priority

    def at_limit(self, waiter: Waiter) -> bool:
        return waiter.max_devices is not None and self.held[waiter.account] >= waiter.max_devices

    def share(self, key: str, account: str) -> Share:
        if (share := self._shares.get((key, account))) is None:
            share = self._shares[key, account] = Share(self.rules.of(account).weight)
        return share

    def note_request(self, key: str, account: str, now: float) -> None:
        share = self.share(key, account)
        # A request often arrives before the server has told of the last session's end.
        share.returns_promptly = share.devices > 0 or now - share.left_at <= RETURN_S

    def follow(self, device: Device, now: float) -> str | None:
        """After a change to the device. Returns an account that is no longer at its limit."""
        holding, session = self.holdings.get(device), device.session
        if holding and holding.session is session:
            return None
        relieved = self.release(device, now)
        if session:
            user = session.user or session.client or ""
            account = self.rules.account_of(user)
            share = self.share(device.key, account)
            self.holdings[device] = Holding(session, account, share, now + _CHARGE_AT_GRANT_S)
            self.held[account] += 1
            share.devices += 1
            self.charge(share, _CHARGE_AT_GRANT_S, now)
        return relieved

    def release(self, device: Device, now: float) -> str | None:
        """Returns an account that is no longer at its limit."""
        if (holding := self.holdings.pop(device, None)) is None:
            return None
        self._charge_so_far(holding, now)
        share, account = holding.share, holding.account
        share.devices -= 1
        share.left_at = now
        share.last_session_s = max(now - holding.session.started, _CHARGE_AT_GRANT_S)
        device.last_holding = holding
        was_at_limit = self.held[account] == self.rules.of(account).max_devices
        self.held[account] -= 1
        if not self.held[account]:
            del self.held[account]
        return account if was_at_limit else None

    def tick(self, now: float) -> None:
        if self.fair:
            for holding in self.holdings.values():
                self._charge_so_far(holding, now)
        if len(self._shares) > MAX_SHARES:
            idle = [(s.level, at) for at, s in self._shares.items() if not s.lines + s.devices]
            for _, at in sorted(idle)[: len(self._shares) - MAX_SHARES // 2]:
                del self._shares[at]

    def used_s(self, share: Share, now: float) -> float:
        return share.used_s * math.exp2(min(share.as_of - now, 0) / self.rules.half_life_s)

    def charge(self, share: Share, seconds: float, now: float) -> None:
        share.used_s, share.as_of = self.used_s(share, now) + seconds, now
        if share.used_s:
            weighted = math.log2(share.used_s) - math.log2(share.weight)
            share.level = weighted + now / self.rules.half_life_s

    def _charge_so_far(self, holding: Holding, now: float) -> None:
        if now > holding.charged_until:
            self.charge(holding.share, now - holding.charged_until, now)
            holding.charged_until = now
