"""The examples in docs/client.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(language):
    text = (ROOT / "docs/client.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
