"""Finds the compiler that links uploaded objects."""

import os
import shlex
import shutil

_NAMES = ("g++", "gcc", "clang++", "clang", "c++", "cc")


def find_compiler() -> list[str] | None:
    """CXX or CC, else the first compiler on the path: the order that TVM uses."""
    if chosen := os.environ.get("CXX") or os.environ.get("CC"):
        return shlex.split(chosen)
    return next(([path] for name in _NAMES if (path := shutil.which(name))), None)
