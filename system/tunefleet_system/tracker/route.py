"""How to reach a tracker: its addresses, whether by TLS, whom to trust, and who we are."""

import contextlib
import os
import re
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..address import DEFAULT_TRACKER_PORT, Address, address_from_tvm, parse_address, parse_port
from ..tls.contexts import verifying_context
from ..tls.dialling import Trust

MAX_ADDRESSES = 16
_SCHEME = re.compile(r"([a-z]+)://", re.IGNORECASE)
_IS_TLS = {"tls": True, "https": True, "http": False, "tcp": False, "rpc": False}


@dataclass(frozen=True)
class TrackerRoute:
    """Several addresses are those of trackers that stand in for each other."""

    addresses: tuple[Address, ...]
    secure: bool = False
    ca_file: str | None = None
    """None trusts the system's store."""
    token: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        """As `--tracker` takes it."""
        return ",".join(map(self.spell, self.addresses))

    def spell(self, address: Address) -> str:
        return f"tls://{address}" if self.secure else str(address)

    def tls_context(self) -> ssl.SSLContext | None:
        return verifying_context(self.ca_file) if self.secure else None

    def trust_at(self, address: Address) -> Trust | None:
        """For a session that passes through that tracker."""
        return Trust(host_name=address.host, ca_file=self.ca_file) if self.secure else None

    def overridden(self, host: str | None, port: int | None) -> "TrackerRoute":
        """With the separate host and port that TVM's tools take. TLS is never turned off."""
        route = self
        if host:
            named = parse_route(host, port or self.addresses[0].port)
            route = replace(self, addresses=named.addresses, secure=self.secure or named.secure)
        if port:
            moved = tuple(Address(each.host, port) for each in route.addresses)
            route = replace(route, addresses=moved)
        return route


_LOCAL_ROUTE = TrackerRoute((Address("127.0.0.1", DEFAULT_TRACKER_PORT),))


def parse_route(text: str, default_port: int = DEFAULT_TRACKER_PORT) -> TrackerRoute:
    """Reads addresses joined by commas. One `tls://` among them counts for all."""
    # What follows a pasted URL's path may hold commas of its own.
    whole = re.sub(r"[?#].*", "", text.strip().strip("'\""))
    addresses, kinds = [], set()
    for part in [part for part in whole.split(",") if part.strip()] or [text]:
        part = part.strip().strip("'\"")
        if scheme := _SCHEME.match(part):
            if scheme[1].lower() not in _IS_TLS:
                raise ValueError(f"{scheme[0]!r} is not a way to reach a tracker; use tls://")
            kinds.add(_IS_TLS[scheme[1].lower()])
            part = part[scheme.end() :]
        addresses.append(parse_address(part, default_port))
    if len(kinds) > 1:
        raise ValueError(f"{text!r} mixes TLS and plain text; use tls:// for all or for none")
    if len(addresses) > MAX_ADDRESSES:
        raise ValueError(f"{len(addresses)} addresses are too many; the limit is {MAX_ADDRESSES}")
    return TrackerRoute(tuple(dict.fromkeys(addresses)), secure=True in kinds)


def tracker_route(
    given: TrackerRoute | str | tuple[str, int] | None = None,
    *,
    token: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
) -> TrackerRoute:
    """What is given, with the gaps filled from the environment. Raises `ValueError`."""
    if isinstance(given, TrackerRoute):
        route = given
    elif isinstance(given, tuple):
        route = parse_route(given[0], parse_port(str(given[1])))
    else:
        route = parse_route(given) if given else _from_variables()
    if ca_file and not route.secure:
        raise ValueError(f"a CA file is only used with TLS; give the tracker as tls://{route}")
    if route.secure and (ca_file := ca_file or route.ca_file or os.getenv("TUNEFLEET_CA_FILE")):
        route = replace(route, ca_file=os.path.abspath(os.path.expanduser(ca_file)))
        route.tls_context()  # A bad file is better named now than at each dial.
    if token is not None:
        return replace(route, token=_checked(token, "the token must be"))
    if route.token is None and (path := os.getenv("TUNEFLEET_TOKEN_FILE")):
        try:
            return replace(route, token=read_token(path))
        except ValueError as error:
            raise ValueError(f"TUNEFLEET_TOKEN_FILE: {error}") from None
    return route


def route_to(host: str | None, port: int | None) -> TrackerRoute:
    """For the separate host and port that TVM's tools take. The variables fill the gaps."""
    if not (host and port):
        return _from_variables().overridden(host, port)
    route = _LOCAL_ROUTE.overridden(host, port)
    with contextlib.suppress(ValueError):  # Nothing is missing, so they need not be valid.
        usual = _from_variables()
        if usual.secure and set(route.addresses) <= set(usual.addresses):
            return replace(route, secure=True)
    return route


def read_token(path: str) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = ""
    except OSError as error:
        # A path that leads nowhere and has no folder may be the token itself.
        named = f" {path}" if os.sep in path or len(path) < 20 or "." in path else ""
        raise ValueError(f"cannot read the token from the file{named}: {error.strerror}") from None
    return _checked(text, f"{path} must hold one token:")


def _checked(token: str, demand: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        raise ValueError(f"{demand} up to 1024 ASCII characters, no spaces")
    return token.strip()


def _from_variables() -> TrackerRoute:
    host, port = os.getenv("TVM_TRACKER_HOST", ""), os.getenv("TVM_TRACKER_PORT", "")
    ours = os.getenv("TUNEFLEET_TRACKER", "").strip()
    try:
        if host.strip():
            named = parse_route(host)
            default_port = address_from_tvm(named.addresses[0].host, port).port
            return parse_route(host, default_port)
        if port.strip():
            return TrackerRoute((address_from_tvm(None, port),))
    except ValueError as error:
        raise ValueError(f"TVM_TRACKER_HOST or TVM_TRACKER_PORT: {error}") from None
    try:
        return parse_route(ours) if ours else _LOCAL_ROUTE
    except ValueError as error:
        raise ValueError(f"TUNEFLEET_TRACKER: {error}") from None
