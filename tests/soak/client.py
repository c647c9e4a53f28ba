"""A stock TVM client that runs trials, a tenth of them faulty, and prints how each one ended."""

import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tvm

from tests.support.stock_client import assert_adds_one, close, load, request
from tunefleet import report_of
from tunefleet_protocol.report import find_report

FAULTS = ("segfault", "illegal", "heap_overflow", "sigkill", "exit_zero", "ignore_sigterm")


def trial(tracker, folder, rng, fault):
    timeout = 0.3 if fault == "ignore_sigterm" else 4
    remote = request(tracker, "soak", session_timeout=timeout)
    try:
        if fault:
            module = load(remote, folder / "faulty.so")
            if rng.random() < 0.3:
                module["daemonise"]()
            module[fault]()
            raise AssertionError(f"{fault} returned")
        assert_adds_one(remote, folder / rng.choice(("add_one.so", "add_one.tar")))
        size = rng.choice((1, 999, 70_000)) if rng.random() < 0.98 else 5_000_000
        sent = np.frombuffer(rng.randbytes(size), "uint8")
        np.testing.assert_array_equal(tvm.runtime.tensor(sent, remote.cpu()).numpy(), sent)
    finally:
        close(remote)


def outcome_of(*arguments):
    try:
        trial(*arguments)
    except (RuntimeError, OSError) as error:
        if report := find_report(str(error)):
            return f"reported {report.kind}", ""
        # A killed server cannot speak, so the report has to come from the client's own error.
        if report := report_of(error):
            return f"deduced {report.kind}", str(error)[-300:]
        return "WRONG", repr(error)
    except Exception as error:
        return "WRONG", repr(error)
    return "correct", ""


def main(port, folder, seed, count):
    tracker = SimpleNamespace(host="127.0.0.1", port=int(port))
    rng = random.Random(seed)
    for _ in range(int(count)):
        fault = rng.choice(FAULTS) if rng.random() < 0.1 else None
        print("trial", json.dumps(outcome_of(tracker, Path(folder), rng, fault)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
