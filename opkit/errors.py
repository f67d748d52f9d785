"""The errors that opkit raises on purpose. Each message names the cause and, where there is one, the fix."""


class OpkitError(RuntimeError):
    """Base class. The command line prints these as one message, with no traceback."""


class UsageError(OpkitError, ValueError):
    """A wrong call: an unknown op or backend, or a name that cannot be used."""


class FolderError(OpkitError):
    """An op folder is incomplete, or its Python is wrong."""


class FormulaError(FolderError):
    """A formula does something from which opkit cannot make a kernel or a derivative."""


class NoKernelError(FolderError):
    """A custom op has a formula, but no op.cu or no cuda_kernel.py yet."""


class BuildError(OpkitError):
    """An op.cu does not compile, or does not match its cuda_kernel.py."""


class ToolchainError(BuildError):
    """A compiler, CuPy or the driver is missing or does not fit."""


class NotEmulatedError(BuildError):
    """A kernel uses something that the emulator lacks, such as a texture."""


class LaunchError(OpkitError):
    """A launch was refused, or a kernel failed while it ran."""


class OldGpuError(LaunchError):
    """No variant of a kernel runs on this GPU."""


class InputError(OpkitError, ValueError):
    """An op's argument has the wrong shape, device or value."""


class InputTypeError(InputError, TypeError):
    """An op's argument has the wrong type or dtype."""


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"[:2000]


class DimError(InputError, IndexError):
    """A `dim` is out of range."""


class MissingLibraryError(OpkitError, ImportError):
    """A library that was asked for by name is absent, or cannot build its kernel."""
