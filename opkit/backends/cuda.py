"""The CUDA backend: CuPy loads the PTX and launches it, on torch's memory and torch's current stream."""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache, partial
from importlib import metadata
from struct import Struct
from typing import Any

import torch

from opkit.backends.debugging import debug as debug
from opkit.backends.debugging import debugging
from opkit.backends.device import Device, Dim3, Launcher, Limits, Mapper, launch_counts, packed
from opkit.backends.torch_private import raw_stream_getter
from opkit.build import Artifact, Target, assemble, build, default_compiler, find_ptxas
from opkit.build.unit import Unit
from opkit.errors import LaunchError, ToolchainError

_REFERENCE_HINT = '`with opkit.backend("reference"):` runs the formula on the GPU instead'
_STATIC_SHARED_LIMIT = 48 * 1024
_GRACE_S = 0.01
# CUtensorMapDataType. Other types travel as unsigned integers.
_MAP_TYPES = {torch.int32: 3, torch.int64: 5, torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}


@cache
def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000, version.value % 1000 // 10


def gpu_target(index: int | None = None) -> Target | None:
    """What to build for the given or current GPU, if there is one."""
    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(index)
    return Target(compiler=default_compiler(), arch=10 * major + minor, driver=driver_version())


def cupy_problem() -> str | None:
    """What is wrong with the CuPy that is installed, and the fix."""
    wanted = f"cupy-cuda{(torch.version.cuda or '13').split('.')[0]}x"
    installed = [name for name in ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x") if _is_installed(name)]
    if not installed:
        return f"CuPy is not installed. Fix: pip install {wanted}"
    reinstall = f"Fix: pip uninstall -y {' '.join(installed)} && pip install {wanted}"
    if len(installed) > 1:
        return f"{' and '.join(installed)} are installed over each other. {reinstall}"
    if torch.version.cuda and installed[0] not in (wanted, "cupy"):
        return f"{installed[0]} does not match torch's CUDA {torch.version.cuda}. {reinstall}"
    return None


def _is_installed(distribution: str) -> bool:
    try:
        metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return False
    return True


def _import_cupy() -> Any:
    if problem := cupy_problem():
        raise ToolchainError(f"opkit launches its kernels through CuPy. {problem}\n{_REFERENCE_HINT}")
    try:
        import cupy
    except ImportError as error:
        raise ToolchainError(f"CuPy does not import: {error}\n{_REFERENCE_HINT}") from error
    return cupy


class _Frame(threading.local):
    """The buffer that a thread hands to cuLaunchKernel: the size of the arguments, then the arguments."""

    def __init__(self) -> None:
        buffer = ctypes.create_string_buffer(8 + 4096)
        start = ctypes.addressof(buffer)
        buffer_pointer, buffer_size, end = 1, 2, 0  # CU_LAUNCH_PARAM_*
        self.extra = (ctypes.c_uint64 * 5)(buffer_pointer, start + 8, buffer_size, start, end)
        self.parts = buffer, ctypes.addressof(self.extra)
        self.pointers: dict[tuple[int, ...], Any] = {}  # to each argument, by their offsets


_frame = _Frame()


def _launch_by_pointers(launch_kernel: Callable[..., None], offsets: tuple[int, ...], *call: int) -> None:
    """Lets the driver place each argument. Where one is aligned to over 16 bytes, its offset depends on the GPU."""
    if (pointers := _frame.pointers.get(offsets)) is None:
        start = ctypes.addressof(_frame.parts[0]) + 8
        pointers = _frame.pointers[offsets] = (ctypes.c_uint64 * len(offsets))(*(start + offset for offset in offsets))
    launch_kernel(*call[:-2], ctypes.addressof(pointers), 0)


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self._cupy = _import_cupy()
        self._index = index
        target = gpu_target(index)
        assert target is not None and target.arch is not None
        self._target = target
        properties: Any = torch.cuda.get_device_properties(index)
        self.limits = Limits(target.arch, properties.multi_processor_count, properties.shared_memory_per_block_optin)
        # By identity: after an edit of op.cu, the folder is loaded into equal but new units.
        self._modules: dict[int, tuple[Artifact, Any]] = {}
        # Each keeps its module loaded. A RawModule does not: that is left to a memo, which CuPy clears at exit.
        self._functions: dict[int, Any] = {}
        self._lock = threading.Lock()
        atexit.register(_wait_for_autograd, index)
        with self._current():
            self._context = self._cupy.cuda.driver.ctxGetCurrent()

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Modules and functions belong to the current device, and a new thread has no context yet."""
        with torch.cuda.device(self._index):
            self._cupy.cuda.runtime.setDevice(self._index)
            yield

    def _function(self, unit: Unit, symbol: str) -> Any:
        if id(unit) not in self._modules:
            if self.limits.arch < unit.min_arch:
                raise ToolchainError(
                    f"{unit.op} needs a GPU of compute capability {unit.min_arch / 10} or more, "
                    f"and cuda:{self._index} has {self.limits.arch / 10}; {_REFERENCE_HINT}"
                )
            (built,) = build([unit], self._target)
            self._modules[id(unit)] = built, self._load(built)  # the artifact keeps the unit, and so its id
        artifact, module = self._modules[id(unit)]
        return module.get_function(artifact.mangled.get(symbol, symbol))

    def _load(self, artifact: Artifact) -> Any:
        module = self._cupy.RawModule(path=str(artifact.path))
        try:
            module.compile()
        except self._cupy.cuda.driver.CUDADriverError as error:
            if find_ptxas():
                assemble(artifact)  # the driver gives no log; this raises with one
            raise ToolchainError(
                f"{artifact.unit.op}: the driver refused {artifact.path}: {error}. Run `opkit doctor`."
            ) from error
        return module

    def _launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int) -> Launcher:
        where = f"{unit.op}: {symbol}"
        with self._lock, self._current():
            kernel = self._function(unit, symbol)
            self._make_room(where, kernel, block, shared)
            self._functions[kernel.kernel.ptr] = kernel.kernel
            geometry = (kernel.kernel.ptr, *grid, *block, shared)

        driver, index, context, counted = self._cupy.cuda.driver, self._index, self._context, ("cuda", unit.op)
        launch_kernel, current_context, current_stream = driver.launchKernel, driver.ctxGetCurrent, raw_stream_getter()
        placed, _ = packed(unit, symbol)
        if any(param.align > 16 for _, param in placed):
            launch_kernel = partial(_launch_by_pointers, launch_kernel, tuple(offset for offset, _ in placed))
        order = packer.format[0] if packer.format.startswith(("<", "=", "@")) else ""
        pack_into, size = Struct(f"{order}Q{packer.format.removeprefix(order)}").pack_into, packer.size

        def launch(*values: object) -> None:
            buffer, extra = _frame.parts
            pack_into(buffer, 0, size, *values)
            previous = current_context()
            if previous != context:  # another device is current, or this thread has not used CUDA yet
                driver.ctxSetCurrent(context)
            try:
                if debugging.on:
                    self._wait(f"{where} was not launched: earlier work on its stream failed")
                launch_kernel(*geometry, current_stream(index), 0, extra)
                if debugging.on:
                    self._wait(f"{where} failed on cuda:{index} with grid {grid} and block {block}")
            except driver.CUDADriverError as error:
                raise LaunchError(f"{where} could not be launched: {error}") from error
            finally:
                if previous != context:
                    driver.ctxSetCurrent(previous)
            launch_counts[counted] += 1

        return launch

    def _mapper(self, tensor: torch.Tensor, box: Sequence[int], swizzle: int) -> Mapper:
        shape, rank, kind = tuple(tensor.shape), tensor.dim(), _MAP_TYPES.get(tensor.dtype, tensor.itemsize - 1)
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        strides = [stride * tensor.itemsize for stride in tensor.stride()[-2::-1]]
        layout = wide(*shape[::-1]), wide(*strides), narrow(*box[::-1]), narrow(*[1] * rank)
        options = 0, (0, 32, 64, 128).index(swizzle), 0, 0
        encode, driver = _driver_library().cuTensorMapEncodeTiled, self._cupy.cuda.driver

        @lru_cache(maxsize=256)  # torch's allocator gives the same addresses in each step
        def at(address: int) -> bytes:
            buffer = ctypes.create_string_buffer(128 + 64)
            start = -ctypes.addressof(buffer) % 64
            with nullcontext() if driver.ctxGetCurrent() == self._context else self._current():
                status = encode(ctypes.byref(buffer, start), kind, rank, ctypes.c_void_p(address), *layout, *options)
            if status:
                raise LaunchError(f"the driver gave the status {status} for a tensor map of {shape}")
            return buffer.raw[start : start + 128]

        return at

    def _make_room(self, where: str, kernel: Any, block: Dim3, shared: int) -> None:
        threads = block[0] * block[1] * block[2]
        if threads > kernel.max_threads_per_block:
            raise LaunchError(f"{where} allows {kernel.max_threads_per_block} threads a block, not {threads}")
        total = shared + kernel.shared_size_bytes
        if total > self.limits.shared_bytes:
            raise LaunchError(f"{where} needs {total} bytes of shared memory; the limit is {self.limits.shared_bytes}")
        if total > _STATIC_SHARED_LIMIT and shared > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = shared

    def _wait(self, failure: str) -> None:
        if torch.cuda.is_current_stream_capturing():
            return
        runtime = self._cupy.cuda.runtime
        try:
            runtime.streamSynchronize(raw_stream_getter()(self._index))
        except runtime.CUDARuntimeError as error:
            raise LaunchError(f"{failure}: {error}") from error


def _wait_for_autograd(index: int) -> None:
    """A backward returns before its thread has let go of the graph, which takes the GIL if a node is Python's.

    A thread that asks for the GIL of an interpreter that is ending aborts the process. Each device has one such
    thread, which is done with the last graph once it has run another.
    """
    if torch.cuda.is_initialized():  # not so in a forked child
        with suppress(RuntimeError), torch.inference_mode(False):  # a kernel may have left CUDA unusable
            leaf = torch.empty(0, device=f"cuda:{index}", requires_grad=True)
            torch.autograd.grad(leaf.view(0), leaf, leaf.detach())
        time.sleep(_GRACE_S)


@cache
def gpu(index: int) -> CudaDevice:
    return CudaDevice(index)
