"""The tensors that follow from the scan's options, for the whole and for each stage."""

from collections.abc import Iterator

from tirsched.tir_kernels._options import Arguments
from tirsched.tir_kernels._tensors import Parameter, token_axes

# Each function's tensors in their order, as far as the arguments call for them.
_ORDERS = {
    "ssd": "x xBC dt A B C D z dt_bias initial_states lengths offsets out final_states",
    "ssd_step": "state x xBC dt A B C D z dt_bias slots out",
    "cumsum": "dt A dt_bias lengths offsets steps a",
    "chunk_state": "x xBC B steps a lengths offsets own_states",
    "state_passing": "own_states a initial_states offsets states final_states",
    "cb": "xBC B C lengths offsets CB",
    "chunk_scan": "CB x xBC steps a C states D z lengths offsets out",
}


def parameters(function: str, arguments: Arguments) -> list[Parameter]:
    every = [*_outer(function, arguments), *between_stages(function, arguments)]
    by_name = {parameter.name: parameter for parameter in every}
    return [by_name[name] for name in _ORDERS[function].split() if name in by_name]


def batch_size(function: str, arguments: Arguments) -> str:
    """TVM reads a symbolic size only from an axis of exactly that length."""
    has_states = arguments.get("initial_states") or arguments.get("final_states")
    has_axis = not arguments.get("packed") or (has_states and function in ("ssd", "state_passing"))
    return "batch" if has_axis or arguments["batch"] is not None else "(offset_count-1)"


def token_count(function: str, arguments: Arguments) -> str:
    """The length of the token axis."""
    tokens = token_axes(arguments, "seq", arguments["packed"]).split()[-1]
    symbolic = tokens == "total_seq" or arguments["seq"] is None
    return "chunks*chunk" if symbolic and function == "state_passing" else tokens  # it sees none


def between_stages(function: str, arguments: Arguments) -> Iterator[Parameter]:
    """What one stage hands to another."""
    if "seq" not in arguments:
        return
    tokens, packed = token_count(function, arguments), arguments["packed"]
    chunks = f"ceil_div({tokens},chunk)"
    if tokens == "chunks*chunk":
        chunks = "chunks"
    elif packed:  # each sequence may leave a chunk partly empty
        chunks = f"{tokens}//chunk+{batch_size(function, arguments)}"
    batch = "1" if packed else "batch"
    state = "state dim" if arguments.get("state_layout") == "np" else "dim state"
    cb_dtype = "cb_dtype|dtype" if "cb_dtype" in arguments else "dtype"
    yield Parameter("steps", f"{batch} heads {chunks} chunk", "float32", alias="dt")
    yield Parameter("a", f"{batch} heads {chunks} chunk", "float32")
    yield Parameter("own_states", f"{batch} {chunks} heads dim state", "float32")
    yield Parameter("states", f"{batch} {chunks} heads {state}")
    yield Parameter("CB", f"{batch} {chunks} groups chunk chunk", cb_dtype)


def _outer(function: str, arguments: Arguments) -> Iterator[Parameter]:
    """What the whole scan takes and gives."""
    row = token_axes(arguments, "seq", arguments["packed"]) if "seq" in arguments else "batch"
    types = arguments["weight_dtype"]
    a_type, d_type, bias_type = [types] * 3 if isinstance(types, str) else types
    if arguments["xbc"]:
        yield Parameter("xBC", f"{row} heads*dim+2*groups*state", alias="x")
    else:
        yield Parameter("x", f"{row} heads dim")
        yield from (Parameter(name, f"{row} groups state") for name in "BC")
    yield Parameter("dt", f"{row} heads")
    yield Parameter("A", "heads", a_type)
    yield Parameter("out", f"{row} heads dim")
    yield Parameter(
        "state", f"{'pool' if arguments.get('slots') else 'batch'} heads dim state", "state_dtype"
    )
    if arguments["d"]:
        yield Parameter("D", "heads" if arguments["d"] == "head" else "heads dim", d_type)
    if arguments.get("packed"):
        count = "batch+1" if batch_size(function, arguments) == "batch" else "offset_count"
        yield Parameter("offsets", count, "int32")
    added = [
        Parameter("z", f"{row} z_row" if arguments["z_row"] else f"{row} heads dim"),
        Parameter("dt_bias", "heads", bias_type),
        Parameter("initial_states", "batch heads dim state", "state_dtype"),
        Parameter("final_states", "batch heads dim state", "state_dtype"),
        Parameter("lengths", "batch", "int32"),
        Parameter("slots", "batch", "int32"),
    ]
    yield from (parameter for parameter in added if arguments.get(parameter.name))
