import argparse
import tempfile
import time

from tests.soak.fleet import Soak
from tests.support.daemons import Lab

parser = argparse.ArgumentParser(prog="python -m tests.soak")
parser.add_argument("--sessions", type=int, default=6000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--limit", type=float, default=1800, help="seconds until it gives up")
flags = parser.parse_args()

folder = tempfile.mkdtemp(prefix="tunefleet-soak-")
print(f"Logs are in {folder}", flush=True)
with Lab(folder) as lab:
    soak = Soak(lab, flags.sessions, flags.seed)
    began = time.monotonic()
    soak.run(flags.limit, fault_every_s=2.5)
    outcomes, usage = soak.verify()

elapsed_s = time.monotonic() - began
print(f"{outcomes.total()} trials and {soak.faults.total()} faults in {elapsed_s:.0f} s")
for name, count in [*outcomes.most_common(), *sorted(soak.faults.items())]:
    print(f"{count:7} {name}")
for name, (before, after) in usage.items():
    print(f"{name}: {before[0]} to {after[0]} descriptors, {before[1]} to {after[1]} MiB")
