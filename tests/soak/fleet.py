"""The soak itself: real daemons and stock clients, killed and frozen at random."""

import contextlib
import json
import random
import re
import secrets
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support import files_under, wait_until
from tests.support.kernels import build_add_one, build_faulty

CLIENTS = 3
ROOT = Path(__file__).parents[2]
MAX_GROWTH_MIB = 16
MAX_EXTRA_DESCRIPTORS = 2


class Soak:
    """The first server is never killed, and the tracker only in the first half, so leaks show."""

    def __init__(self, lab, sessions, seed):
        self.lab, self.sessions, self.rng = lab, sessions, random.Random(seed)
        self.faults = Counter()
        self.mark = secrets.token_hex(8)
        self.env = {"SOAK": self.mark, "DAEMON_PID_FILE": "/dev/null", "PYTHONPATH": ROOT}
        build_faulty(lab.folder / "faulty.so")
        for name in ("add_one.so", "add_one.tar"):
            build_add_one(lab.folder / name)
        self.tracker = lab.tracker()
        self.servers = [self._server(index) for index in range(3)]
        self._settle()
        self.baseline = self._usage()
        self.all_clients = []
        self.clients = [self._client() for _ in range(CLIENTS)]
        self.frozen = {}

    def run(self, limit_s, fault_every_s):
        deadline, deck = time.monotonic() + limit_s, []
        wait_until(self.outcomes, "the first trial")
        while (done := len(self.outcomes())) < self.sessions:
            assert time.monotonic() < deadline, f"only {done} sessions in {limit_s} s"
            if not deck:
                targets = ("tracker", "server", "fork server", "worker", "client")
                deck = [(verb, target) for verb in ("kill", "freeze") for target in targets]
                self.rng.shuffle(deck)
            verb, target = deck.pop()
            if (verb, target) != ("kill", "tracker") or done < self.sessions / 2:
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    self._strike(verb, target)
                    self.faults[f"{verb} {target}"] += 1
            time.sleep(self.rng.uniform(0, 2 * fault_every_s))  # Paces the faults.
            self._thaw(time.monotonic())
        self._thaw(float("inf"))
        # No client may be stuck: each still makes progress once the faults have stopped.
        for client in self.clients:
            before = client.log().count("trial ")
            wait_until(lambda c=client, n=before: c.log().count("trial ") > n, "a client's trial")
        for client in self.clients:
            client.kill()

    def outcomes(self):
        logs = "".join(client.log() for client in self.all_clients)
        return [json.loads(line) for line in re.findall(r"^trial (\[.*\])$", logs, re.MULTILINE)]

    def verify(self):
        """Returns what was measured."""
        outcomes = self.outcomes()
        wrong = [detail for outcome, detail in outcomes if outcome == "WRONG"]
        assert not wrong, wrong
        self._settle()
        wait_until(lambda: not self._strays(), "stray processes to end")
        work = self.lab.folder / "work"
        wait_until(lambda: not files_under(work), "files to be removed")

        def descriptors_returned():
            now = self._usage()
            return all(now[n][0] <= self.baseline[n][0] + MAX_EXTRA_DESCRIPTORS for n in now)

        wait_until(descriptors_returned, "descriptors to be closed")
        usage = {name: (self.baseline[name], now) for name, now in self._usage().items()}
        assert all(now[1] - before[1] < MAX_GROWTH_MIB for before, now in usage.values()), usage
        for daemon in (self.tracker, *self.servers):
            assert daemon.process.poll() is None
            assert not re.search(r"^Traceback", daemon.log(), re.MULTILINE), daemon.log_path
        return Counter(outcome for outcome, _ in outcomes), usage

    def _server(self, index):
        flags = ["--name", f"board{index}", "--work-dir", self.lab.folder / "work"]
        flags += ["--via-tracker"] if index == 2 else []
        return self.lab.server(*flags, tracker=self.tracker, key="soak", env=self.env)

    def _client(self):
        arguments = (self.tracker.port, self.lab.folder, self.rng.random(), 2 * self.sessions)
        client = self.lab.start(sys.executable, "-m", "tests.soak.client", *arguments, env=self.env)
        self.all_clients.append(client)
        return client

    def _strike(self, verb, target):
        if target in ("fork server", "worker"):  # Never thawed: the server must cope.
            victim = psutil.Process(self.rng.choice(self.servers).pid).children()[0]
            if target == "worker":
                victim = self.rng.choice(victim.children())
            victim.kill() if verb == "kill" else victim.suspend()
            return
        index = self.rng.randrange(1 if (verb, target) == ("kill", "server") else 0, 3)
        daemon = {"tracker": self.tracker, "server": self.servers[index]}.get(target)
        daemon = daemon or self.clients[index]
        if verb == "freeze":
            psutil.Process(daemon.pid).suspend()
            self.frozen[daemon] = time.monotonic() + self.rng.choice((0.5, 3, 9))
            return
        self.frozen.pop(daemon, None)
        daemon.process.kill()
        daemon.process.wait()
        if target == "tracker":
            self.tracker = self.lab.tracker(port=daemon.port, state_dir=daemon.state_dir)
        elif target == "server":
            self.servers[index] = self._server(index)
        else:
            self.clients[index] = self._client()

    def _thaw(self, now):
        for daemon in [daemon for daemon, until in self.frozen.items() if until <= now]:
            psutil.Process(daemon.pid).resume()
            del self.frozen[daemon]

    def _settle(self):
        """Every device is free, with a fork server, a worker and a spare."""
        self.tracker.wait_for_free("soak", 3)
        wait_until(lambda: all(len(s.descendants()) == 3 for s in self.servers), "three processes")

    def _strays(self):
        owned = {p.pid for s in self.servers for p in [s.process, *s.descendants()]}
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("SOAK") == self.mark and process.pid not in owned
        ]

    def _usage(self):
        """Descriptors and MiB."""
        watched = {"tracker": self.tracker, "server": self.servers[0]}
        processes = {name: psutil.Process(daemon.pid) for name, daemon in watched.items()}
        return {
            n: (p.num_fds(), round(p.memory_info().rss / 2**20, 1)) for n, p in processes.items()
        }
