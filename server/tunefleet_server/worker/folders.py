"""Removing a session's folder, whatever the session made of it.

The fork server does this after each fork, when every page that it writes to must first be copied.
`shutil.rmtree` touches so many that it would add a millisecond to each session.
"""

import contextlib
import os


def remove_files(root: str) -> list[str]:
    """Follows no link, and skips what it cannot remove. Returns the folders, innermost first."""
    pending, folders = [root], []
    while pending:
        path = pending.pop()
        try:
            os.unlink(path)
        except IsADirectoryError:
            folders.append(path)
            with contextlib.suppress(OSError):
                os.chmod(path, 0o700)
                pending += [f"{path}/{name}" for name in os.listdir(path)]
        except OSError:
            continue
    return folders[::-1]


def remove_empty(folders: list[str]) -> None:
    """On some file systems this waits for the disk."""
    for folder in folders:
        with contextlib.suppress(OSError):
            os.rmdir(folder)
