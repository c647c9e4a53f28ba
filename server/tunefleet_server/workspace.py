"""This server's folder, and the removal of those that killed servers left."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tunefleet_system.daemon import StartupError

_PREFIX = "tunefleet-sessions-"


@contextlib.contextmanager
def workspace(parent: Path | None) -> Iterator[Path]:
    """A private folder inside `parent`, locked for as long as this process lives."""
    parent = (parent or Path(tempfile.gettempdir())).expanduser().resolve()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for folder in parent.glob(_PREFIX + "*"):
            with contextlib.suppress(OSError), _locked(folder):
                shutil.rmtree(folder)
        # It gets its real name only once it is locked, or another server might remove it.
        unnamed = Path(tempfile.mkdtemp(prefix=".", dir=parent))
    except OSError as error:
        raise StartupError(
            f"cannot use {parent} for sessions' files (--work-dir): {error}"
        ) from None
    with _locked(unnamed):
        folder = unnamed.rename(parent / (_PREFIX + unnamed.name[1:]))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)
