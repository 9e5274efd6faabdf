"""A workload's time beside its fastest peer's."""

from typing import Any

import torch

from tirsched._measure.subject import Checker
from tirsched._measure.subjects import subject_for
from tirsched._measure.timing import Rotation, compare
from tirsched._plan import plan
from tirsched._targets import target_for
from tirsched._workload import Workload
from tirsched.schedules._rule import Lookup


def measure(
    workload: Workload, lookup: Lookup, symbolic: bool = False
) -> tuple[dict[str, Any], dict[str, float]]:
    """The results file's row, and every peer's microseconds."""
    subject = subject_for(workload)
    kernel = plan(workload.func(symbolic), target_for(workload.form), lookup).build().mod["main"]
    checker = Checker(subject)
    error = checker.check(kernel)
    rotation, peers = Rotation(subject, checker), subject.peers()
    ours, *theirs = compare([rotation.capture(call) for call in (kernel, *dict(peers).values())])
    peer_seconds, peer = min(zip(theirs, dict(peers), strict=True))
    row = {
        "workload": workload.text,
        "us": round(ours * 1e6, 2),
        "peer": peer,
        "peer_us": round(peer_seconds * 1e6, 2),
        "error": float(f"{error:.3g}"),
        "gpu": torch.cuda.get_device_name(),
    }
    return row, {name: seconds * 1e6 for (name, _), seconds in zip(peers, theirs, strict=True)}
