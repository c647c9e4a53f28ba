"""What any Linux says about itself, be it a phone's or a board's."""

import re

from tunefleet_protocol.status import Facts

from ..machine_facts import cpu_features

SCRIPT = """
echo "compiler=$(command -v g++)"
cat /proc/meminfo /proc/cpuinfo
"""
_MAX_VALUE_CHARS = 1000


def value_in(output: str, name: str) -> str:
    """From the first line `name=value`. Empty if there is none."""
    found = re.search(rf"^{re.escape(name)}=(.*)", output, re.MULTILINE)
    return found[1].strip()[:_MAX_VALUE_CHARS] if found else ""


def common_facts(output: str) -> Facts:
    """From output that includes that of `SCRIPT`."""
    memory_kib = re.search(r"^MemTotal:\s*([0-9]{1,12}) kB", output, re.MULTILINE)
    return Facts(
        cpu_count=len(re.findall(r"^processor\s*:", output, re.MULTILINE)) or None,
        cpu_features=cpu_features(output),
        memory_bytes=int(memory_kib[1]) * 1024 if memory_kib else None,
        can_link=bool(value_in(output, "compiler")),
        behind_gateway=True,
    )
