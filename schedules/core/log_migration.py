"""Reads a record's choices, of any format so far, as the present format has them."""

import json
from typing import Any

from tirsched.schedules.core.log_format import FORMAT, NEAR, text_of

_Fields = dict[str, Any]


def read_choices(annotation: str) -> dict[str, str]:
    """Encoded problems, and the encoded configuration of each."""
    stored = json.loads(annotation)
    if "format" not in stored:
        return dict(_from_format_1(json.loads(p), json.loads(c)) for p, c in stored.items())
    if stored["format"] != FORMAT:
        raise ValueError(f"it has format {stored['format']}, and this release reads up to {FORMAT}")
    return {problem: str(config) for problem, config in stored["choices"].items()}


def _from_format_1(problem: _Fields, config: _Fields) -> tuple[str, str]:
    """Format 1 holds JSON objects, with a field or two for each format of weights."""
    kind, form, prefix = problem.pop("kind"), config.pop("kind"), ""
    if problem.get("weights") == "other":
        del problem["weights"]
        problem["tensor_cores"] = False
    if kind == "gemm":
        unpacked = config.pop("unpack", 0)
        if "q4_group" in problem and form == "mma" and not unpacked:
            config, prefix = _transposed(config), NEAR
        problem |= _gemm_weights(problem)
    if "own_loaders" in config:
        config["tma"] = config.pop("own_loaders")
    if "outlet_slots" in config:
        config["store_slots"] = config.pop("outlet_slots")
    return text_of(kind, problem), prefix + text_of(form, config)


def _gemm_weights(problem: _Fields) -> _Fields:
    """Takes the old fields out of `problem`."""
    by_block = problem.pop("block_scales", False)
    if "q4_group" in problem:
        problem.pop("tma", None)  # it described the form that dequantised into shared memory
        return {"weights": f"q4g{problem.pop('q4_group')}"}
    if "int4_group" in problem:
        return {"weights": f"int4g{problem.pop('int4_group')}"}
    if problem["dtype"] != "float8_e4m3fn":
        return {}
    # The scales of a sum with only one block are applied in the epilogue, like those of rows.
    by_block = by_block and (problem["k"] > 128 or "grouped" in problem)
    return {"weights": "fp8b128" if by_block else "fp8"}


def _transposed(config: _Fields) -> _Fields:
    """That form had the tokens along a tile's rows, where the weights lie now."""
    pairs = {"rows": "columns", "warp_rows": "warp_columns"}
    pairs |= {other: name for name, other in pairs.items()}
    return {pairs.get(name, name): value for name, value in config.items()}
