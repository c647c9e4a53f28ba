"""One worker's life: settle into its folder, run TVM's server loop once, exit."""

import contextlib
import ctypes
import os
import sys
import tempfile
import traceback
from typing import NoReturn

from . import runtime
from .copier import Copier
from .setup import LANDMARK, READY, TEMP_FOLDER, Setup

_LINE_BUFFERED = 1


class Server:
    """Everything that can be made before the fork."""

    def __init__(self, setup: Setup) -> None:
        runtime.load(setup.imports)
        import tvm_ffi

        from .files import SessionFiles

        self._libraries = setup.libraries
        self._files = SessionFiles()
        self._files.register()
        self._server_loop = tvm_ffi.get_global_func("rpc.ServerLoop")
        self._landmark = ctypes.create_string_buffer(LANDMARK)
        self._copier = Copier()
        self._copy = tvm_ffi.convert(self._copier.copy)
        self._ready = READY.pack(ctypes.addressof(self._landmark), self._copy.__chandle__())
        self._libc = ctypes.CDLL(None)
        # So that what a kernel printed before it crashed is not lost in a buffer.
        stdout = ctypes.c_void_p.in_dll(self._libc, "stdout")
        self._libc.setvbuf(stdout, None, _LINE_BUFFERED, 0)

    def serve(self, stream_fd: int, folder: str) -> NoReturn:
        status = 1
        try:
            self._settle(folder)
            self._copier.stream_fd = stream_fd
            os.set_inheritable(stream_fd, False)
            os.write(stream_fd, self._ready)
            self._server_loop(stream_fd)
            status = 0
        except Exception as error:
            print(*traceback.format_exception_only(error), file=sys.stderr)
        finally:
            self._libc.fflush(None)
            os._exit(status)  # Destructors may hang on a broken driver, and nothing needs them.

    def _settle(self, folder: str) -> None:
        os.mkdir(folder, 0o700)
        os.chdir(folder)
        os.mkdir(TEMP_FOLDER)
        self._files.folder = folder
        os.environ["TMPDIR"] = tempfile.tempdir = os.path.join(folder, TEMP_FOLDER)
        # When memory runs out, the kernel should take this process and not the server.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
            score.write(b"1000")
        for library in self._libraries:  # After the fork, since they may open a GPU.
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


if __name__ == "__main__":  # A `--no-fork` worker.
    Server(Setup.decode(sys.argv[1])).serve(int(sys.argv[2]), sys.argv[3])
