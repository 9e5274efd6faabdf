"""A long-lived process that a crash or a hang can be confined to.

`concurrent.futures` cannot kill one task, and `multiprocessing` imports the user's script again.
TVM's `PopenWorker` times a task from inside, so it waits forever for a process that is stuck.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

START_SECONDS = 300
_SERVE = "import sys; from tirsched._tuning.worker import serve; serve(int(sys.argv[1]))"


class TaskFailed(RuntimeError):
    pass


class Worker:
    """`fragile` restarts the process after any error: a CUDA fault ruins its context."""

    def __init__(self, fragile: bool = False, restarts: bool = True) -> None:
        self._fragile, self._restarts = fragile, restarts
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C goes to the tuner, which then closes its workers
        )
        theirs.close()
        self._greeted = False

    def wait_ready(self) -> None:
        if not self._greeted:
            self._receive(START_SECONDS)
            self._greeted = True

    def call(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self.wait_ready()
            self._connection.send((function, arguments))
            error, result = self._receive(timeout)
        except (TaskFailed, ConnectionError) as failure:
            self._restart()
            raise TaskFailed(str(failure)) from None
        if error is not None:
            if self._fragile:
                self._restart()
            raise TaskFailed(error)
        return result

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            raise TaskFailed(f"no answer in {timeout:g} s")
        try:
            return self._connection.recv()
        except EOFError:
            raise TaskFailed(f"the worker died with status {self._process.wait()}") from None

    def _restart(self) -> None:
        if self._restarts and not self._connection.closed:
            self.close()
            self._start()

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):  # the tuner has gone
        connection.send("ready")
        while True:
            function, arguments = connection.recv()
            answer: tuple[str | None, Any]
            try:
                answer = None, function(*arguments)
            except Exception as error:
                answer = f"{type(error).__name__}: {error}", None
            connection.send(answer)
