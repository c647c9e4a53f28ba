"""`tunefleet drain`, `resume`, `release` and `forget`"""

import asyncio
from typing import Any

import click

from tunefleet_protocol.status import ActionRequest, ActionResult
from tunefleet_system.tracker.route import TrackerRoute

from . import completion
from .asking import ask, checked
from .common import SUBJECT, json_option, tracker_at, tracker_errors, tracker_option
from .output import print_outcome


@click.command()
@click.argument("name", type=SUBJECT, shell_complete=completion.devices)
@click.option("--reason", help="Shown beside the device in `status`.")
@tracker_option
@json_option
def drain(name: str, **options: Any) -> None:
    """Take the device NAME out of service. A running session may finish."""
    _act("devices", name, "drain", **options)


@click.command()
@click.argument("name", type=SUBJECT, shell_complete=completion.devices)
@tracker_option
@json_option
def resume(name: str, **options: Any) -> None:
    """Put the drained device NAME back in service."""
    _act("devices", name, "resume", **options)


@click.command()
@click.argument("session", type=SUBJECT, shell_complete=completion.running_sessions)
@click.option("--reason", help="Shown to the session's client.")
@tracker_option
@json_option
def release(session: str, **options: Any) -> None:
    """End SESSION and free its device. Its client gets a `cancelled` report."""
    _act("sessions", session, "release", **options)


@click.command()
@click.argument("name", type=SUBJECT, shell_complete=completion.missing_devices)
@tracker_option
@json_option
def forget(name: str, address: TrackerRoute | None, as_json: bool) -> None:
    """Stop listing the device NAME as missing. If it returns, it is known again."""
    path, lacking = ("devices", name, "forget"), "remembers no missing devices"
    tracker, body = tracker_at(address), ActionRequest()
    print_outcome(ask(tracker, "POST", ActionResult, *path, body=body, lacking=lacking), as_json)


def _act(
    *path: str, address: TrackerRoute | None, as_json: bool, reason: str | None = None
) -> None:
    tracker, body = tracker_at(address), checked(ActionRequest, reason=reason)
    with tracker_errors():
        asyncio.run(tracker.require_api())
        print_outcome(asyncio.run(tracker.call("POST", ActionResult, *path, body=body)), as_json)
