"""Real MetaSchedule tuning with default evaluator settings: trial rate and total time."""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from benchmarks.results import Row
from benchmarks.stacks import KEY, both_stacks
from examples.tune_matmul import build, matmul
from tunefleet.meta_schedule import FleetRunner

TRIALS = 32
ROUNDS = 3


@derived_object
class TimedRunner(ms.runner.PyRunner):
    """Waits for each batch, to note how long its trials took."""

    def __init__(self, runner, rates):
        super().__init__()
        self.runner, self.rates = runner, rates

    def run(self, runner_inputs):
        began = time.perf_counter()
        futures = self.runner.run(runner_inputs)
        while not all(future.done() for future in futures):
            time.sleep(0.01)
        self.rates.append(len(futures) / (time.perf_counter() - began))
        return futures


def tune(stack, runner_class, rates, totals):
    """One fixed seed, so that every contender measures the same candidates."""
    began = time.perf_counter()
    config = ms.runner.RPCConfig(stack.tracker.host, stack.tracker.port, KEY, 1, 60)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        database = ms.tune_tir(
            matmul(128),
            tvm.target.Target({"kind": "llvm", "num-cores": 1}),
            work_dir=folder,
            max_trials_global=TRIALS,
            builder=ms.builder.LocalBuilder(max_workers=1, timeout_sec=120, f_build=build),
            runner=TimedRunner(runner_class(config), rates),
            strategy="replay-trace",
            seed=1,
            num_tuning_cores=1,
        )
        assert all(float(record.run_secs[0]) < 1e9 for record in database.get_all_tuning_records())
    totals.append(time.perf_counter() - began)


def run() -> Iterator[Row]:
    with both_stacks() as (stock, ours, _):
        contenders = {
            "stock": (stock, ms.runner.RPCRunner, [], []),
            "RPCRunner": (ours, ms.runner.RPCRunner, [], []),
            "FleetRunner": (ours, FleetRunner, [], []),
        }
        for _ in range(ROUNDS):
            for contender in contenders.values():
                tune(*contender)
    *_, stock_rates, stock_totals = contenders.pop("stock")
    for name, (*_, rates, totals) in contenders.items():
        yield Row(f"MetaSchedule trials, {name}", "/s", rates, stock_rates, higher_is_better=True)
        yield Row(f"Whole tuning run of {TRIALS} trials, {name}", "s", totals, stock_totals)
