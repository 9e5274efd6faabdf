"""Measures on the GPUs of a TVM RPC tracker."""

import json
import socket
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from tvm import rpc

from tirsched._tuning.runner import PREPARE_SECONDS, Machine, Outcome, Station, software
from tirsched._tuning.worker import START_SECONDS, TaskFailed, Worker

DESCRIBE, MEASURE = "tirsched.describe", "tirsched.measure"
Address = tuple[str, int]
_TRACKER_SECONDS = 10

_session: rpc.RPCSession  # of the worker process that holds one


def tracker_address(tracker: str, key: str) -> Address:
    """Checks that something listens there, since TVM would try again for a minute."""
    host, _, port = str(tracker).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"tracker must be HOST:PORT, got {tracker!r}")
    if not isinstance(key, str) or key.split() != [key]:
        raise ValueError(f"key must be one word, got {key!r}")
    address = host.strip("[]"), int(port)
    try:
        socket.create_connection(address, _TRACKER_SECONDS).close()
    except OSError as error:
        raise OSError(f"tracker: nothing answers at {tracker}: {error}") from None
    return address


class Servers(Station):
    """Every free server under `key`. A worker holds each session, so a call can time out."""

    def __init__(self, tracker: Address, key: str) -> None:
        self._idle: SimpleQueue[Worker | None] = SimpleQueue()
        self._lock, self._closed = threading.Lock(), False
        with ExitStack() as stack:
            first = stack.enter_context(closing(Worker(restarts=False)))
            self.width = self._alive = _free_servers(first, tracker, key)
            others = [Worker(restarts=False) for _ in range(self.width - 1)]
            workers = [first, *(stack.enter_context(closing(worker)) for worker in others)]
            threads = ThreadPoolExecutor(self.width)
            stack.callback(threads.shutdown, wait=False)
            machines = threads.map(lambda w: w.call(START_SECONDS, _connect, tracker, key), workers)
            self.machine = _common(list(machines), key)
            self._workers = stack.pop_all()
        for worker in workers:
            self._idle.put(worker)

    def measure(self, specimen: str, path: str, timeout: float) -> Outcome:
        """A trial whose server is lost goes to another."""
        patience = START_SECONDS + PREPARE_SECONDS + timeout  # the server times the trial itself
        while worker := self._idle.get():
            try:
                answer = worker.call(patience, _measure, specimen, path, timeout)
            except TaskFailed as error:
                self._lose(worker, str(error))
                continue
            self._idle.put(worker)
            if "refused" in answer:
                raise TaskFailed(answer["refused"])
            return Outcome(**answer)
        self._idle.put(None)
        raise RuntimeError("every server is lost; the same command resumes once one is back")

    def _lose(self, worker: Worker, reason: str) -> None:
        worker.close()
        with self._lock:
            self._alive -= 1
            if not self._closed:
                last_line = reason.strip().splitlines()[-1]
                warnings.warn(f"lost a server, {self._alive} left: {last_line}", stacklevel=2)
            if not self._alive:
                self._idle.put(None)

    def close(self) -> None:
        self._closed = True
        self._workers.close()


def _free_servers(worker: Worker, tracker: Address, key: str) -> int:
    try:
        free = worker.call(_TRACKER_SECONDS, _free_by_key, tracker)
    except TaskFailed as error:
        raise RuntimeError(f"tracker: port {tracker[1]} is no RPC tracker's: {error}") from None
    if not free.get(key):
        raise RuntimeError(
            f"key: no server is free under {key!r}; the tracker has {free or 'none'}"
        )
    return int(free[key])


def _common(machines: list[Machine], key: str) -> Machine:
    """Times are ranked against each other, and libraries are built here to run there."""
    if len({(machine.gpu, machine.sms) for machine in machines}) > 1:
        names = sorted(f"{machine.gpu} ({machine.sms} SMs)" for machine in machines)
        raise RuntimeError(f"key: the servers under {key!r} must have one GPU model, got {names}")
    for machine in machines:
        if machine.software != software():
            raise RuntimeError(f"the servers must run {software()}, got {machine.software}")
    return machines[0]


def _free_by_key(tracker: Address) -> dict[str, int]:
    queues = rpc.connect_tracker(*tracker).summary()["queue_info"]
    return {key: queue["free"] for key, queue in queues.items()}


def _connect(tracker: Address, key: str) -> Machine:
    global _session
    _session = rpc.connect_tracker(*tracker).request(key)
    try:
        describe = _session.get_function(DESCRIBE)
    except AttributeError:
        raise RuntimeError(f"each server under {key!r} must be a `tirsched serve`") from None
    return Machine(**json.loads(describe()))


def _measure(specimen: str, path: str, timeout: float) -> dict[str, Any]:
    library = bytearray(Path(path).read_bytes())
    return dict(json.loads(_session.get_function(MEASURE)(specimen, library, float(timeout))))
