"""A process that runs functions for another. A kernel fault, a crash or a hang then costs only that process."""

import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any, Self, TypeVar

from opkit.errors import describe_error

T = TypeVar("T")

PATIENCE_S = 240.0  # the longest silence, enough for a slow compile, before a worker is taken to hang


class WorkerLostError(Exception):
    def __init__(self, reason: str, culprit: str | None, hung: bool = False) -> None:
        super().__init__(reason)
        self.culprit = culprit  # what the function last announced
        self.hung = hung


class Worker:
    """Starts at once, so that its imports overlap with other work, and again at the first call after a loss.

    It leads a session of its own. That keeps Ctrl-C for the parent, and marks all that the worker starts: a process
    group would not, as ninja gives each compiler its own.
    """

    def __init__(
        self, preload: Sequence[str] = (), environment: Mapping[str, str] | None = None, output: IO[bytes] | None = None
    ) -> None:
        self._preload = preload
        self._environment = environment or os.environ
        self._output = output
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        imports = {"PYTHONPATH": os.pathsep.join(sys.path)}
        # Inductor's own pool of compilers would start a process per core in each worker.
        env = {**self._environment, **imports, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._preload],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _guard; _guard({self._process.pid})"],
            env=os.environ | imports,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def call(self, function: Callable[..., T], *args: object, patience_s: float = PATIENCE_S) -> T:
        """`function(*args, announce)` in the worker. If it raises, the worker is not trusted again."""
        if self._connection.closed:
            self._start()
        culprit, reason = None, None
        try:
            self._connection.send((function, args))
            while self._connection.poll(patience_s):
                kind, value = self._connection.recv()
                if kind == "result":
                    result: T = value
                    return result
                if kind == "error":
                    reason = value
                    break
                culprit = value
        except (EOFError, OSError):
            status = self._process.wait()
            reason = f"the process died with status {status}" + (
                f" ({signal.strsignal(-status)})" if status < 0 else ""
            )
        self.close()
        raise WorkerLostError(reason or f"no answer in {patience_s:g} s", culprit, hung=reason is None)

    def kill(self) -> None:
        """End the process and any compiler that it runs. Safe while another thread is in `call`."""
        if not self._connection.closed:  # after that, its id may be another process's
            _end_session(self._process.pid)

    def close(self) -> None:
        self.kill()
        with self._guard:
            self._guard.kill()
        self._connection.close()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _end_session(session: int) -> None:
    """Kill each of its processes, and those that they start meanwhile."""
    killed: set[int] = set()
    while members := set(_members(session)) - killed:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed |= members


def _members(session: int) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):  # it has ended, or is hidden from this user
            if os.getsid(pid) == session:
                yield pid


def _guard(session: int) -> None:
    """End the worker once the parent has died, however it did, and so has closed this process's input.

    A thread in the worker could not: an endless kernel may hold the GIL. Nor could PR_SET_PDEATHSIG, which misses the
    compilers, and fires as soon as the thread that started the worker ends.
    """
    sys.stdin.read()
    _end_session(session)


def _serve(connection: "Connection[Any, Any]", preload: Sequence[str]) -> None:
    for module in preload:
        importlib.import_module(module)
    with suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            function, args = connection.recv()
            try:
                answer = "result", function(*args, lambda name: connection.send(("announce", name)))
            except Exception as error:
                answer = "error", describe_error(error)
            sys.stdout.flush()
            connection.send(answer)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
