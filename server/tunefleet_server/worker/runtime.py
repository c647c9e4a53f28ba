"""Loads TVM's runtime libraries without its compiler, which is four times their size."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_MAIN_LIBRARY = "libtvm_runtime.so"
# tvm_ffi imports these if it can. They bring threads and hundreds of megabytes.
_UNWANTED = ("numpy", "ml_dtypes", "torch")


class RuntimeMissing(Exception):
    pass


def library_folder() -> Path:
    """Where the runtime is: TVM_LIBRARY_PATH, a wheel, or a source tree's build folder."""
    tvm = importlib.util.find_spec("tvm")
    folders = [Path(path) for path in os.environ.get("TVM_LIBRARY_PATH", "").split(":") if path]
    for package in map(Path, (tvm and tvm.submodule_search_locations) or ()):
        build = package.parent.parent / "build"
        folders += [package / "lib", build / "lib", build, package]
    if importlib.util.find_spec("tvm_ffi"):
        for folder in folders:
            if (folder / _MAIN_LIBRARY).is_file():
                return folder
    raise RuntimeMissing(
        "no TVM runtime (0.22 or later) was found. Install one with the extra, tunefleet[tvm], or "
        "`pip install apache-tvm`; point TVM_LIBRARY_PATH at your own build; or supervise any "
        "other runtime with --tvm-rpc or --exec"
    )


def _has_cuda(folder: Path) -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # Loading the driver does not initialise it.
    except OSError:
        return False
    return (folder / "libtvm_runtime_cuda.so").exists() and bool(importlib.util.find_spec("tvm"))


def load(imports: Sequence[str]) -> None:
    folder = library_folder()
    if _has_cuda(folder):
        # A module built on a host without a GPU holds CUDA source, and this compiles it.
        imports = ["tvm.support.nvcc", *imports]
    # Imported modules may want tvm_ffi's conversions for those libraries.
    hidden = [] if imports else [name for name in _UNWANTED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    importlib.import_module("tvm_ffi")
    for name in hidden:
        del sys.modules[name]

    ctypes.CDLL(str(folder / _MAIN_LIBRARY), ctypes.RTLD_GLOBAL)
    for library in sorted(folder.glob("libtvm_runtime_*.so")):
        with contextlib.suppress(OSError):  # A GPU's runtime does not load without its driver.
            ctypes.CDLL(str(library))

    sys.path.append(os.getcwd())
    for module in imports:
        path = Path(module)
        if path.suffix == ".py" and path.is_file():
            sys.path.insert(0, str(path.resolve().parent))
            module = path.stem
        importlib.import_module(module)
