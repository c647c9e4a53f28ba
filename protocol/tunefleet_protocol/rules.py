"""The diagnosis rules: what programs print when they fail, and what it means.

A rule's wordings are separated by `|` or a line break. Each is literal and case-sensitive, but
white space in it and in the text is ignored, so a wrapped line still matches. `*` stands for a
few words, a leading `^` for the start of a line or a colon, and a final `$` for a line's end.

When several rules match, the lowest rank wins, then the earliest in the text, then the first here.
"""

from enum import IntEnum
from typing import NamedTuple

from .report import ADVICE, Blame, Kind


class Rank(IntEnum):
    CAUSE = 1  # Says what went wrong.
    AREA = 2  # Says only which part complained.
    ENDING = 3  # Says how the call or the process ended.
    DISCONNECT = 4  # Follows from any death.
    GAVE_UP = 5  # Follows from any disconnect.


class Rule(NamedTuple):
    kind: Kind
    meaning: str
    wordings: str
    blame: Blame
    hint: str
    rank: Rank


def _rule(
    kind: Kind,
    meaning: str,
    wordings: str,
    hint: str | None = None,
    blame: Blame | None = None,
    rank: Rank = Rank.CAUSE,
) -> Rule:
    usual = ADVICE[kind]
    return Rule(kind, meaning, wordings, blame or usual.blame, hint or usual.hint, rank)


_SHAPES_AND_ARGUMENTS = (
    _rule(
        Kind.DYNAMIC_SHAPE,
        "a tensor with a symbolic or negative dimension cannot be allocated",
        """Cannot allocate memory symbolic tensor shape | for tensor with negative shape
        Can only handle constant size stack allocation | Only support static shape for now
        Do not support symbolic shape | does not support dynamic shapes
        int() argument must be * not 'Var' | int() argument must be * not 'SizeVar'
        int() argument must be * not 'Any' | negative dimensions are not allowed""",
    ),
    _rule(
        Kind.BAD_ARGUMENT,
        "the arguments do not fit the function",
        """arguments when calling: | on argument #* when calling | Mismatched type on argument
        num_args should be | Expect arg[*] to be | has an unsatisfied constraint
        .ndim is expected to equal | .dtype is expected to be | expected to be compact array
        is expected to have non-NULL | expects * arguments, but * provided
        error while converting argument | takes * positional argument * given
        CopyFromBytes: size mismatch | CopyToBytes: size mismatch | must exactly match
        array shape do not match the shape of | overflow in tensor size
        not enough argument passed | ErrorContext(fn=""",
    ),
    _rule(
        Kind.BAD_ARGUMENT,
        "a tensor is on the wrong device",
        """Can not pass in local device | with a different remote session
        into a different remote session | across two different remote session
        Can not copy across different dev | device_type need to be
        .device_type has an unsatisfied constraint
        Mismatched *.device_type on argument | related to the same remote ses""",
        "Create every tensor on a device of this session, such as `remote.cpu()`, of the type "
        "that the module was built for.",
    ),
    _rule(
        Kind.BAD_ARGUMENT,
        "a file name is not allowed",
        "leads outside the session's folder",
        "Use a plain file name, without `..` or a leading `/`.",
    ),
)

_MEMORY = (
    _rule(
        Kind.MEMORY_CORRUPTION,
        "the allocator found the heap damaged",
        # glibc, then bionic with Scudo, jemalloc or dlmalloc, then macOS and sanitizers.
        """free(): invalid | free(): double free | free(): corrupted | free(): unaligned
        free(): too many chunks | double free or corruption | corrupted size vs. prev_size
        corrupted double-linked list | malloc(): corrupted | malloc(): invalid | malloc(): unaligned
        malloc(): memory corruption | malloc(): mismatching | double linked list corrupted
        malloc_consolidate(): | realloc(): invalid | _chunk(): invalid pointer
        unaligned tcache chunk | sysmalloc: Assertion | assertion failure in sysmalloc
        Scudo ERROR: corrupted | Scudo ERROR: invalid chunk | Scudo ERROR: race on chunk
        Scudo ERROR: misaligned pointer | Invalid address * passed to free
        heap corruption detected by | pointer being freed was not allocated
        Incorrect checksum for freed object | AddressSanitizer: heap-""",
    ),
    _rule(
        Kind.MEMORY_CORRUPTION,
        "a buffer was overrun",
        """stack smashing detected | buffer overflow detected | stack corruption detected
        FORTIFY: * prevented | AddressSanitizer: stack-buffer""",
    ),
    _rule(
        Kind.OUT_OF_MEMORY,
        "the GPU has too little memory",
        """CUDA: out of memory | CUDA Runtime Error: out of memory | CUDA_ERROR_OUT_OF_MEMORY
        cudaErrorMemoryAllocation | CUBLAS_STATUS_ALLOC_FAILED | CUDNN_STATUS_ALLOC_FAILED
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_INVALID_BUFFER_SIZE | VK_ERROR_OUT_OF_DEVICE_MEMORY
        hipErrorOutOfMemory | hipErrorMemoryAllocation | ROCM HIP * out of memory
        CommandBufferCallbackErrorOutOfMemory | GPUError * Insufficient Memory""",
        "Use smaller tensors, free those you no longer need, and check that no other process "
        "holds memory on this GPU.",
    ),
    _rule(
        Kind.OUT_OF_MEMORY,
        "an allocation failed",
        """std::bad_alloc | ^MemoryError | ArrayMemoryError | Cannot allocate memory$
        [Errno 12] | CL_OUT_OF_HOST_MEMORY | VK_ERROR_OUT_OF_HOST_MEMORY
        Scudo ERROR: out of memory | Scudo ERROR: internal map failure | Scudo OOM
        java.lang.OutOfMemoryError""",
    ),
    _rule(
        Kind.OUT_OF_MEMORY,
        "the system killed the process for memory",
        """Out of memory: Kill | Memory cgroup out of memory | killed by the OOM killer
        lowmemorykiller * Kill * tvm""",
    ),
)

_GPUS = (
    _rule(
        Kind.DEVICE_MISSING,
        "the runtime was built without this device API",
        """Device API * is not enabled | Loader of cuda( | Loader of opencl(
        created using cuda but | created using opencl but | created using vulkan but
        created using metal but | created using hip but | created using {cuda} but
        created using {opencl} but | created using {vulkan} but | created using {metal} but
        created using {hip} but""",
    ),
    _rule(
        Kind.DEVICE_MISSING,
        "the runtime found no such GPU, or no driver for it",
        """No OpenCL device | CL_DEVICE_NOT_FOUND
        Invalid OpenCL device_id | Invalid Metal device_id | Requested Vulkan device_id
        active vulkan device to device_id | VK_ERROR_INCOMPATIBLE_DRIVER
        no CUDA-capable device is detected | CUDA_ERROR_NO_DEVICE | invalid device ordinal
        CUDA_ERROR_INVALID_DEVICE | CUDA driver version is insufficient
        no ROCm-capable device is detected | hipErrorNoDevice | hipErrorInvalidDevice$
        libcuda.so.1: cannot open | libOpenCL.so * not found | Error! Cannot open libOpenCL""",
        "Check the device's index, and that its driver is installed and visible to the server's "
        "user. `tunefleet doctor --key KEY --device API` checks it.",
    ),
    _rule(
        Kind.DEVICE_FAULT,
        "a GPU kernel did something illegal",
        """an illegal memory access was encountered | an illegal instruction was encountered
        unspecified launch failure | ^misaligned address | device-side assert triggered
        CUDA_ERROR_ILLEGAL_ | CUDA_ERROR_MISALIGNED_ADDRESS | CUDA_ERROR_LAUNCH_FAILED
        CUDA_ERROR_ASSERT | CUDA_ERROR_INVALID_PC | CUDA_ERROR_HARDWARE_STACK_ERROR
        hipErrorIllegalAddress | hipErrorLaunchFailure | Memory access fault by GPU
        HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION | Caused GPU Address Fault""",
        "Discard this candidate, and start a new session: this one's GPU context is spoilt. If "
        "every candidate fails, check the argument shapes.",
        Blame.WORKLOAD,
    ),
    _rule(
        Kind.DEVICE_FAULT,
        "the kernel asks for more than this GPU allows",
        """too many resources requested for launch | invalid configuration argument
        CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES | CUDALaunch Error: CUDA_ERROR_INVALID_VALUE
        Failed to set the allowed dynamic shared memory | CUDA cluster size
        CL_INVALID_WORK_ | CL_INVALID_GLOBAL_WORK_SIZE | CL_OUT_OF_RESOURCES
        CL_INVALID_IMAGE_SIZE | hipErrorLaunchOutOfResources | hipErrorInvalidConfiguration
        bytes of push constants, but | exceeds the maximum threadgroup memory""",
        "Discard this candidate. Give the target this GPU's limits, such as `max_num_threads` "
        "and `max_shared_memory_per_block`, so that the tuner keeps within them.",
        Blame.WORKLOAD,
    ),
    _rule(
        Kind.DEVICE_FAULT,
        "the driver stopped a kernel that ran too long",
        """the launch timed out and was terminated | CUDA_ERROR_LAUNCH_TIMEOUT
        hipErrorLaunchTimeOut | Caused GPU Timeout Error | Caused GPU Hang Error""",
        "Discard this candidate, or use a GPU that drives no display.",
        Blame.WORKLOAD,
    ),
    _rule(
        Kind.DEVICE_FAULT,
        "the GPU refused an argument",
        """CUDA: invalid argument | CUDA Runtime Error: invalid argument | CUDA_ERROR_INVALID_VALUE
        CL_INVALID_ARG_ | CL_INVALID_KERNEL_ARGS | CL_INVALID_MEM_OBJECT | CL_INVALID_VALUE
        hipErrorInvalidValue | ROCM HIP * invalid argument""",
        "Check that each tensor is on this GPU and has the size that the module was built for.",
        Blame.WORKLOAD,
    ),
    _rule(
        Kind.DEVICE_FAULT,
        "the GPU or its driver failed",
        """uncorrectable ECC error | CUDA_ERROR_ECC_UNCORRECTABLE | hipErrorECCNotCorrectable
        uncorrectable NVLink error | CUDA_ERROR_NVLINK_UNCORRECTABLE | GPU has fallen off the bus
        GPU is lost | busy or unavailable | CUDA_ERROR_DEVICE_UNAVAILABLE
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | Driver/library version mismatch
        CL_DEVICE_NOT_AVAILABLE | VK_ERROR_DEVICE_LOST | victim of GPU error""",
        "Try another device. On this one, read the kernel's log, then reset the GPU or reboot.",
    ),
    _rule(
        Kind.BAD_MODULE,
        "the module's GPU code does not suit this GPU",
        """no kernel image is available | CUDA_ERROR_NO_BINARY_FOR_GPU | CUDA_ERROR_INVALID_PTX
        CUDA_ERROR_UNSUPPORTED_PTX_VERSION | CUDA_ERROR_INVALID_IMAGE | CUDA_ERROR_INVALID_SOURCE
        device kernel image is invalid | hipErrorNoBinaryForGpu | OpenCL build error
        CL_BUILD_PROGRAM_FAILURE | CL_INVALID_BINARY | Fail to compile metal
        VulkanModule Magic mismatch | VK_ERROR_FEATURE_NOT_PRESENT
        shared object initialization failed | hipErrorSharedObjectInitFailed""",
        "Rebuild for this GPU's architecture and features, such as `arch=sm_80`, with a toolkit "
        "that is no newer than its driver.",
    ),
    _rule(
        Kind.DEVICE_FAULT,
        "the GPU's driver reported an error",
        """cudaErrorCudartUnloading * CUDA: | CUDA Runtime Error: | CUDAError: | CUDALaunch Error:
        CUDA_ERROR_ | OpenCL Error, code= | Vulkan Error, code= | ROCM HIP: | ROCM HIP Error:
        ROCMError: | GPUError: | GPUError happens | GPUError after | not supported by driver""",
        rank=Rank.AREA,
    ),
)

_MODULES = (
    _rule(
        Kind.BAD_MODULE,
        "the module is built for another processor",
        """is built for * but this device is | wrong ELF class | ELF file data encoding not
        ELF file OS ABI invalid | has unexpected e_machine | is for EM_* instead of EM_
        is 32-bit instead of 64-bit | is 64-bit instead of 32-bit | Relocations in generic ELF
        file in wrong format | is incompatible with elf | is incompatible with aarch64
        uses VFP register arguments | but wrong architecture | but is an incompatible architecture
        Exec format error""",
        "Build with this device's triple in the target, such as `mtriple=aarch64-linux-gnu`, and "
        "export with a compiler for the same triple.",
    ),
    _rule(
        Kind.BAD_MODULE,
        "the module was built by another TVM release",
        """undefined symbol: TVM | undefined symbol: _ZN3tvm | cannot locate symbol "TVM
        Symbol __tvm_main__ is not presented | Multiple dso module detected""",
        "Rebuild the module with the TVM release that the device runs.",
    ),
    _rule(
        Kind.BAD_MODULE,
        "the module needs a symbol that the device lacks",
        """undefined symbol: | cannot locate symbol | undefined reference to | Symbol not found:
        version `* not found (required by | in the imported modules or global registry""",
        "Link the missing code into the module, or have the server load it with "
        "`--load-library`. Build against a C library that is no newer than the device's.",
    ),
    _rule(
        Kind.BAD_MODULE,
        "the file is not a module that this runtime can load",
        """invalid ELF header | has bad ELF magic | : file too short | file format not recognized
        does not look like a tar archive | cannot dynamically load | Cannot deduce format of file
        Loader for * is not registered | Loader of * is not presented | Do not know how to link""",
        "Upload what `export_library` wrote, whole, under a name that ends in `.so` or `.tar`.",
    ),
    _rule(
        Kind.BAD_MODULE,
        "the module lacks the function",
        "Module has no function | Cannot find * in the global | Cannot found remote function",
        "Check the function's name, and that the module comes from the TVM release that the "
        "device runs: 0.21 and later export functions under other symbols.",
        rank=Rank.AREA,
    ),
    _rule(
        Kind.BAD_MODULE,
        "the loader could not open the module or a library that it needs",
        'cannot open shared object file | dlopen failed: library "* not found | ^cannot find file',
        "Upload the module first, and install the libraries that it needs. If the file is there, "
        "it is built for another processor, which the loader reports as a missing file.",
    ),
    _rule(
        Kind.BAD_MODULE,
        "the module could not be linked or loaded",
        """^cannot link | ^cannot load | ^cannot unpack | Failed to load dynamic shared library
        dlopen failed: | ld returned 1 exit status | linker command failed | ^Tar error:
        a loader of that name is not registered | Error happens during dlopen execution""",
        rank=Rank.AREA,
    ),
)

_INSTALLATION = (
    _rule(
        Kind.VERSION_MISMATCH,
        "the client and the runtime are on different sides of TVM 0.21, which changed the wire",
        "size <= pending_request_bytes_ | pending_request_bytes_ == 0",
    ),
    _rule(
        Kind.VERSION_MISMATCH,
        "the peer sent something that this TVM release does not know",
        """Client protocol version mismatch | kUnknownTypeCode | kUnknownRPCCode
        kUnknownRPCSyscall | ^Unknown event | kInvalidTypeCodeObject
        Object type is not supported in RPC calling convention""",
    ),
    _rule(
        Kind.RUNTIME_ERROR,
        "the device's runtime was built without a part that this needs",
        """Please make sure USE_RANDOM is ON | Please compile with USE_RPC
        Module has no function 'tvm. | Cannot find tvm.contrib. | Cannot find global function tvm.
        Cannot find session constructor | require tvm.rpc.server.workpath""",
        "Rebuild the device's runtime from the client's TVM release, with that part switched on.",
        Blame.DEVICE,
    ),
    _rule(
        Kind.RUNTIME_ERROR,
        "the device cannot store the session's files",
        "No space left on device | Disk quota exceeded | Read-only file system",
        "Free space in the server's work folder, or move it with `--work-dir`.",
        Blame.DEVICE,
    ),
    _rule(
        Kind.DEVICE_LOST,
        "adb lost the phone",
        """error: device offline | adb: device offline | error: device '*' not found
        adb: device '*' not found | no devices/emulators found""",
    ),
)

SIGNALS = {
    "SIGSEGV": """Segfault encountered | TVM encountered a Segfault
        Segmentation fault$ | Segmentation fault (core dumped)
        Segmentation fault: 11 | 11 (SIGSEGV) | signal SIGSEGV
        unsuccessfully with error code -11 | Child pid=* status = 11$
        Child pid=* status = 139$""",
    "SIGABRT": """terminate called | terminating with uncaught | terminating due to uncaught
        ^Aborted$ | Aborted (core dumped) | Abort trap: 6 | 6 (SIGABRT) | signal SIGABRT
        unsuccessfully with error code -6$ | Child pid=* status = 6$
        Child pid=* status = 134$""",
    "SIGILL": """Illegal instruction$ | Illegal instruction (core dumped) | Fatal signal 4 (
        4 (SIGILL) | signal SIGILL | unsuccessfully with error code -4$
        Child pid=* status = 4$ | Child pid=* status = 132$""",
    "SIGBUS": """^Bus error | Bus error (core dumped) | 7 (SIGBUS) | signal SIGBUS
        unsuccessfully with error code -7$""",
    "SIGFPE": """Floating point exception | 8 (SIGFPE) | signal SIGFPE
        unsuccessfully with error code -8$""",
    "SIGKILL": "^Killed$ | unsuccessfully with error code -9$ | Child pid=* exited, * status = 9$",
}
"""How shells, runtimes and TVM's servers say that a signal ended a process."""

_ENDINGS = (
    _rule(
        Kind.TIMEOUT,
        "the session ran out of time",
        """RPCSessionTimeoutError: | Timeout in RPC session | killed (timeout =
        Runner: Timeout, killed after | Session timeout when running""",
        rank=Rank.ENDING,
    ),
    _rule(
        Kind.CRASH,
        "the processor met an instruction that it lacks",
        SIGNALS["SIGILL"],
        "Set the target's `mcpu` and `mattr` to what this device's processor has.",
        rank=Rank.ENDING,
    ),
    _rule(
        Kind.CRASH,
        "the process was killed, at a guess for want of memory",
        SIGNALS["SIGKILL"],
        "Look for `Out of memory` in the device's `dmesg`. If it is there, use smaller tensors.",
        rank=Rank.ENDING,
    ),
    _rule(
        Kind.CRASH,
        "the process died",
        "|".join([*SIGNALS.values(), "Fatal signal | unsuccessfully with error code"]),
        rank=Rank.ENDING,
    ),
    _rule(
        Kind.RUNTIME_ERROR,
        "the device's runtime raised an error",
        "Error caught from RPC call: | Except caught from RPC call: | from session constructor",
        rank=Rank.ENDING,
    ),
    _rule(
        Kind.CONNECTION_LOST,
        "the server could not be reached",
        "sock.Connect(addr) | Failed to connect to server | is not TVM RPC server",
        "Check that the server runs and that its address is reachable from the client. Behind NAT "
        "or in a container, give it `--custom-addr` or `--via-tracker`.",
        rank=Rank.DISCONNECT,
    ),
    _rule(
        Kind.CONNECTION_LOST,
        "the server closed the connection without saying why",
        """== RPCCode::kReturn | == RPCCode::kCopyAck | Socket SockChannel:: | Socket RecvAll Error
        Socket SendAll Error | Socket Recv Error | Socket Send Error | sock.RecvAll(
        Channel closes before we get | the connection was previously closed
        OSError: connection reset | IOError: connection reset""",
        rank=Rank.DISCONNECT,
    ),
    _rule(
        Kind.NO_DEVICE,
        "the server does not take this key now",
        "cannot find server that matches key | server already have key",
        "Connect with the server's own key or, if it has a tracker, request it from there.",
    ),
    _rule(
        Kind.NO_DEVICE,
        "the connection to the tracker failed",
        ", in connect_tracker$",
        "Try again, and check with `tunefleet status` that the tracker runs and admits this host.",
        rank=Rank.GAVE_UP,
    ),
    _rule(
        Kind.NO_DEVICE,
        "the tracker gave no usable device",
        """Cannot get remote devices from the tracker | Cannot request * retry, last_error
        Unable to establish connection to the tracker""",
        rank=Rank.GAVE_UP,
    ),
)

RULES = (*_SHAPES_AND_ARGUMENTS, *_MEMORY, *_GPUS, *_MODULES, *_INSTALLATION, *_ENDINGS)
