"""How a rule says that a function is not for it."""

import tvm_ffi


class Declined(Exception):
    """The function is not one that the rule understands; the message says why."""


@tvm_ffi.register_error  # so that it is still this error once it has passed through TVM
class Unsupported(ValueError):
    """One of our own kernels cannot run on the target, and no stock rule should try."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)
