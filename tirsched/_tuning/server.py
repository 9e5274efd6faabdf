"""A TVM RPC server that checks and times trials for tuners elsewhere."""

import contextlib
import functools
import json
import multiprocessing
import tempfile
import threading
from collections.abc import Callable

import tvm_ffi
from tvm.rpc.server import PopenRPCServerState

from tirsched._tuning.remote import DESCRIBE, MEASURE, Address
from tirsched._tuning.runner import Station
from tirsched._tuning.worker import TaskFailed

_PORTS = 100  # tried in turn, so that each GPU of a machine can have a server


def serve(
    open_station: Callable[[], Station], tracker: Address, key: str, host: str, port: int
) -> None:
    """Runs until it is interrupted. Each tuner gets a forked process, which opens the station."""
    station = functools.cache(open_station)

    def measure(specimen: str, library: bytes, timeout: float) -> str:
        # A new name each time, or `dlopen` would hand back the library before.
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(library)
            file.flush()
            try:
                return json.dumps(station().measure(str(specimen), file.name, timeout)._asdict())
            except TaskFailed as error:
                return json.dumps({"refused": str(error)})

    tvm_ffi.register_global_func(DESCRIBE, lambda: json.dumps(station().machine._asdict()))
    tvm_ffi.register_global_func(MEASURE, measure)
    multiprocessing.set_start_method("fork", force=True)  # nothing else passes those two on
    errors: list[Exception] = []

    def listen() -> None:
        """In this process: `rpc.Server`'s would outlive a `kill`, and go on listening."""
        try:
            while True:  # TVM's thread ends when a tuner vanishes in the middle of a trial
                state = PopenRPCServerState(host, port, port + _PORTS, False, tracker, key)
                with contextlib.closing(state.sock):
                    state.thread.join()
        except (OSError, ValueError) as error:
            errors.append(error)

    listener = threading.Thread(target=listen, daemon=True)  # TVM's thread inherits `daemon`
    listener.start()
    listener.join()
    raise OSError(f"cannot listen on {host}, from port {port}: {errors[0]}")
