"""A workload's time beside its fastest peer's."""

import warnings
from typing import Any

import torch

from tirsched._measure.checker import Call, Checker
from tirsched._measure.peers.peer import Peer
from tirsched._measure.references.subject import Subject
from tirsched._measure.subjects import peers_for, subject_for
from tirsched._measure.timing import Rotation, compare
from tirsched._plan import plan
from tirsched._targets import target_for
from tirsched._workload import Workload
from tirsched.schedules.core.choice import Lookup

_PEER_ERROR = 0.1  # only shows that it computes the same thing: some peers sum in 16 bits


def measure(workload: Workload, lookup: Lookup, symbolic: bool = False) -> dict[str, Any]:
    """A row of the results file."""
    subject = subject_for(workload)
    kernel = plan(workload.func(symbolic), target_for(workload.form), lookup).build().mod["main"]
    return measure_kernel(workload.text, kernel, subject, peers_for(workload, subject))


def measure_kernel(
    name: str, kernel: Call, subject: Subject, offered: dict[str, Peer]
) -> dict[str, Any]:
    checker = Checker(subject)
    error = checker.check(kernel)
    peers = {n: p.call for n, p in offered.items() if _works(n, p, checker)}
    if not peers:
        raise RuntimeError(f"{name}: none of its peers runs here")
    rotation = Rotation(subject, checker.inputs, checker.outputs())
    seconds = compare([rotation.capture(call) for call in (kernel, *peers.values())])
    ours, *theirs = (round(one * 1e6, 2) for one in seconds)
    peer_us, peer = min(zip(theirs, peers, strict=True))
    return {
        "workload": name,
        "us": ours,
        "peer": peer,
        "peer_us": peer_us,
        "peers": dict(zip(peers, theirs, strict=True)),
        "error": float(f"{error:.3g}"),
        "gpu": torch.cuda.get_device_name(),
    }


def _works(name: str, peer: Peer, checker: Checker) -> bool:
    outputs, exact = checker.outputs(), checker.exact[0].double()
    try:
        result = peer.call(*checker.subject.fresh(checker.inputs), *outputs)
    except (ImportError, RuntimeError) as error:
        warnings.warn(f"the peer {name} is left out: {error}", stacklevel=2)
        return False
    result = result[0] if isinstance(result, tuple) else result
    got = result if isinstance(result, torch.Tensor) else outputs[0]
    if (
        peer.same_result
        and not (got.reshape(exact.shape) - exact).norm() <= _PEER_ERROR * exact.norm()
    ):
        warnings.warn(f"the peer {name} is left out: its result is wrong", stacklevel=2)
        return False
    return True
