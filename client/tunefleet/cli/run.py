"""`tunefleet run`"""

import asyncio
import contextlib
import importlib.util
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import click

from tunefleet_protocol.report import Report
from tunefleet_protocol.text import one_line
from tunefleet_system.flags import DURATION, Parsed, flags
from tunefleet_system.tracker.route import TrackerRoute

from .._failure import SessionFailed
from .._fleet import AsyncFleet
from .._measure.arguments import parse_argument
from .._measure.options import (
    DEFAULT_PRIORITY,
    DEFAULT_RETRIES,
    DEFAULT_TRIAL_TIMEOUT_S,
    DEFAULT_WAIT_S,
)
from .._measure.trial import Method
from . import completion
from .common import (
    NAME,
    WORK_FAILED,
    json_option,
    tracker_at,
    tracker_errors,
    tracker_option,
    usage_errors,
)
from .output import print_json, progress_bar
from .run_results import Outcome, document_of, print_results


def _arrays_in(path: str) -> list[Any]:
    """The one of a `.npy`, or those of a `.npz` in the order in which they were saved."""
    try:
        import numpy

        loaded = numpy.load(os.path.expanduser(path.strip()), allow_pickle=False)
        if isinstance(loaded, numpy.ndarray):
            return [loaded]
        with loaded:
            return [each.view() for each in loaded.values()]
    except ImportError:
        raise ValueError(f"reading {path} needs NumPy: pip install numpy") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is not an array of numbers that numpy.save wrote") from None


def _arguments(text: str) -> list[object]:
    """A malformed spec is wrong usage. A symbolic one gets each module its report."""
    if packed := re.fullmatch(r"\s*\((.+\.npz)\s*\)\s*", text, re.IGNORECASE):
        return [_arrays_in(packed[1])]
    if text.strip().lower().endswith((".npy", ".npz")):
        return _arrays_in(text)
    with contextlib.suppress(SessionFailed):
        parse_argument(text)
    return [text]


def _expected(text: str) -> tuple[int, Any]:
    position, equals, path = text.partition("=")
    if not (equals and position.strip().removeprefix("-").isdecimal()):
        raise ValueError(f"{text!r} is not a position and a file, such as 2=c.npy")
    if len(arrays := _arrays_in(path)) != 1:
        raise ValueError(f"{path} holds {len(arrays)} arrays, where one is due")
    return int(position), arrays[0]


check_options: Callable[[Callable[..., None]], Callable[..., None]] = flags(
    click.option(
        "--arg",
        "args",
        type=Parsed("spec", _arguments),
        multiple=True,
        callback=lambda context, flag, groups: [each for group in groups for each in group],
        help="One for each argument: a tensor such as 'float32[128,128]', FILE.npy, or a number. "
        "FILE.npz gives several, and '(FILE.npz)' a model's tuple.",
    ),
    click.option(
        "--expect",
        type=Parsed("n=file", _expected),
        multiple=True,
        help="What argument N, or a model's result N, must hold after one call, as N=FILE.npy.",
    ),
    click.option(
        "--reference",
        type=click.Path(True, dir_okay=False),
        help="A module whose results are the right ones.",
    ),
    click.option("--rtol", type=click.FloatRange(min=0), help="[default: by the type]"),
    click.option(
        "--atol", type=click.FloatRange(min=0), help="[default: by the type and the values]"
    ),
    click.option("--check-bounds", is_flag=True, help="Catch writes just outside a CPU tensor."),
)
"""A call's arguments, and the checks of what it did."""


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """With `expect` as `measure` takes it."""
    expect = dict(options["expect"])
    if len(expect) < len(options["expect"]):
        raise click.UsageError("--expect names one argument twice")
    if options["reference"] and not importlib.util.find_spec("numpy"):
        raise click.UsageError("--reference needs NumPy: pip install numpy")
    return options | {"expect": expect or None}


@click.command(context_settings={"show_default": True})
@click.argument(
    "modules", metavar="MODULE...", nargs=-1, required=True, type=click.Path(True, dir_okay=False)
)
@click.option(
    "--key",
    "keys",
    type=NAME,
    required=True,
    multiple=True,
    shell_complete=completion.keys,
    help="The devices' key, KEY@NAME for one, or KEY@LABEL=VALUE,... Repeat it to compare keys.",
)
@check_options
@click.option(
    "--function", type=NAME, help="[default: the module's entry function, or a model's main]"
)
@click.option("--device", default="cpu", help="Such as opencl or cuda:1.")
@click.option("--number", default=Method.number, help="Calls that each time is averaged over.")
@click.option("--repeat", default=Method.repeat, help="Times to take.")
@click.option("--min-repeat-ms", default=Method.min_repeat_ms, help="Least length of a repeat.")
@click.option("--cache-flush", is_flag=True, help="Flush the CPU's cache before each repeat.")
@click.option("--priority", type=float, default=DEFAULT_PRIORITY, help="Higher goes first.")
@click.option("--timeout", type=DURATION, default=DEFAULT_TRIAL_TIMEOUT_S, help="For each module.")
@click.option("--wait", type=DURATION, default=DEFAULT_WAIT_S, help="For a device.")
@click.option("--retries", default=DEFAULT_RETRIES, help="After a failure of the device's.")
@tracker_option
@json_option
def run(
    modules: Sequence[str],
    keys: Sequence[str],
    args: Sequence[object],
    address: TrackerRoute | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time each MODULE (.so, .tar or .o), a kernel or a Relax model, on the devices of a key.

    With several keys, time it on each and compare them. With --json, print one line for each
    module and key as it finishes.
    """
    options = checked(options)
    fleet = AsyncFleet(tracker_at(address).route)
    with tracker_errors(), usage_errors():
        outcomes = asyncio.run(_measure(fleet, keys, modules, args, options, as_json))
    if not as_json:
        print_results(outcomes)
    if any(isinstance(each.result, Report) for each in outcomes):
        sys.exit(WORK_FAILED)


async def _measure(
    fleet: AsyncFleet,
    given_keys: Sequence[str],
    modules: Sequence[str],
    args: Sequence[object],
    options: dict[str, Any],
    as_json: bool,
) -> list[Outcome]:
    """On all keys at once. The outcomes are in the order of the modules, and then of the keys."""
    keys = await _each_key(fleet, given_keys)
    outcomes: dict[tuple[int, int], Outcome] = {}

    async def measure_on(position: int, key: str) -> None:
        results = fleet.measure_many(key, [(module, args) for module in modules], **options)
        async with contextlib.aclosing(results):
            async for index, result in results:
                outcome = Outcome(modules[index], result, key if len(keys) > 1 else None)
                outcomes[index, position] = outcome
                progress.advance(task)
                if as_json:
                    print_json(document_of(outcome))

    with progress_bar(fleet._broker.waits.describe) as progress:
        title = f"Measuring on {one_line(', '.join(keys), 40)}"
        task = progress.add_task(title, total=len(modules) * len(keys))
        try:
            async with asyncio.TaskGroup() as tasks:
                for position, key in enumerate(keys):
                    tasks.create_task(measure_on(position, key))
        except ExceptionGroup as group:  # Wrong usage, or no tracker. A key's failure is a result.
            raise group.exceptions[0] from None
    return [outcomes[place] for place in sorted(outcomes)]


async def _each_key(fleet: AsyncFleet, given: Sequence[str]) -> list[str]:
    """`a,b` is two keys, unless a device has that very key. A selector's commas are its own."""
    lists = {key for key in given if "," in key and "@" not in key}
    if lists:
        lists -= {each.key for each in (await fleet.status()).keys}
    keys = (part.strip() for key in given for part in (key.split(",") if key in lists else [key]))
    return list(dict.fromkeys(filter(None, keys))) or [given[0]]
