"""Calls `score_mod` and `mask_mod` on stand-ins, and writes down what they compute.

An eager operator does this on every call, since a closure may have changed. So it is plain Python,
and only a function that calls TVM's own goes through TensorIR.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from tvm import ir, tirx
from tvm_ffi import ObjectConvertible

from tirsched.tir_kernels._attention.expressions import FUNCTIONS, INDICES, expression, kind_of
from tirsched.tir_kernels._options import MOST_LISTED

_REFLECTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_SYMBOLS = ("lt", "le", "gt", "ge", "eq", "ne", "lshift", "rshift", "neg", "invert", "abs")
_TORCH_NAMES = {
    **{name: name for name in (*FUNCTIONS, *_REFLECTED, *_SYMBOLS)},
    **{"div": "truediv", "floor_divide": "floordiv", "remainder": "mod", "fmod": "truncmod"},
    **{"minimum": "min", "maximum": "max", "min": "min", "max": "max"},
    **{f"{kind}_{n}": n for kind in ("logical", "bitwise") for n in ("and", "or", "xor")},
    **{"logical_not": "invert", "bitwise_not": "invert", "bool": "bool"},
    **dict.fromkeys(("float", "half", "bfloat16", "double"), "float32"),
    **dict.fromkeys(("int", "long"), "int64"),
}
_TVM_NAMES = {
    **{"bitwiseand": "and", "bitwiseor": "or", "bitwisexor": "xor", "bitwisenot": "invert"},
    **{"not": "invert", "floormod": "mod", "mod": "truncmod", "fabs": "abs"},
    **{"select": "where", "if_then_else": "where"},
}


def _node(name: str, *operands: str) -> str:
    return "[" + ", ".join([f'"{name}"', *operands]) + "]"


class _Trace:
    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = list(tensors)
        self.stand_ins: dict[tirx.Var, Any] = {}

    def of(self, value: Any) -> str:
        """The text of anything that can be an operand."""
        if isinstance(value, Traced):
            return value.text
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, int | Integral):
            return str(int(value))
        if isinstance(value, float | Real):  # torch.compile cannot follow `json.dumps`
            return str(float(value)).replace("inf", "Infinity").replace("nan", "NaN")
        if isinstance(value, ObjectConvertible):
            value = value.asobject()
        if isinstance(value, ir.Expr):
            return self._of_expression(value)
        if not hasattr(value, "shape"):
            raise TypeError(f"a {type(value).__name__} is neither a number nor a tensor")
        return self._load(value)

    def _load(self, tensor: Any, *index: Any) -> str:
        for number, known in enumerate(self.tensors):
            if known is tensor or (hasattr(known, "same_as") and known.same_as(tensor)):
                return _node("load", str(number), *index)
        self.tensors.append(tensor)
        return _node("load", str(len(self.tensors) - 1), *index)

    def _of_expression(self, node: Any) -> str:
        kind = kind_of(str(node.ty.dtype))
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return self.of(bool(node.value) if kind == "bool" else node.value)
        if isinstance(node, tirx.Var):
            if node not in self.stand_ins:
                raise TypeError(f"the variable {node.name} is not one of its arguments")
            return self.stand_ins[node]
        if isinstance(node, tirx.Cast):
            return _node(kind, self.of(node.value))
        if isinstance(node, ir.Call):
            name, operands = node.op.name.rpartition(".")[2], list(node.args)
        else:
            fields = ("condition", "true_value", "false_value", "a", "b")
            name = type(node).__name__.lower()
            operands = [getattr(node, field) for field in fields if hasattr(node, field)]
        if name == "tensor_load":
            return self._load(operands[0], *map(self.of, operands[1:]))
        if name == "div":
            name = "truediv" if kind == "float32" else "truncdiv"
        return _node(_TVM_NAMES.get(name, name), *map(self.of, operands))

    def stand_in(self, text: str) -> tirx.Var:
        """A variable of the text's type."""

        def load(number: int, index: object) -> tirx.Var:
            tensor = self.tensors[number]
            dtype = tensor.dtype if hasattr(tensor, "dtype") else tensor.ty.dtype
            return tirx.Var("element", kind_of(str(dtype)))

        arguments = {name: tirx.Var(name, "int64") for name in INDICES}
        value = expression(
            json.loads(text), arguments | {"score": tirx.Var("score", "float32")}, load
        )
        self.stand_ins[variable := tirx.Var("traced", str(value.ty.dtype))] = text
        return variable


def text_of(expression: ir.Expr, names: Mapping[tirx.Var, str]) -> str:
    """Raises `TypeError` for a variable without a name."""
    trace = _Trace(())
    trace.stand_ins = {variable: f'"{name}"' for variable, name in names.items()}
    return trace.of(expression)


class Traced(ObjectConvertible):
    """It takes Python's operators, and the element-wise functions of PyTorch and of `tirx`."""

    def __init__(self, trace: _Trace, text: str) -> None:
        self.trace, self.text = trace, text

    def apply(self, name: str, *operands: Any) -> "Traced":
        return Traced(self.trace, _node(name, *[self.trace.of(one) for one in operands]))

    def __getitem__(self, index: Any) -> "Traced":
        if not self.text.startswith('["load"'):
            raise TypeError("only a tensor can be indexed")
        indices = index if isinstance(index, tuple) else (index,)
        return Traced(
            self.trace, ", ".join([self.text[:-1], *[self.trace.of(one) for one in indices]]) + "]"
        )

    def __bool__(self) -> bool:
        raise TypeError("it cannot branch on a value; use &, |, ~ and `where` or `Select`")

    def to(self, dtype: object) -> "Traced":
        return self.apply(kind_of(str(dtype)), self)

    astype = to

    def clamp(self, min: Any = None, max: Any = None) -> "Traced":
        raised = self if min is None else self.apply("max", self, min)
        return raised if max is None else self.apply("min", raised, max)

    def masked_fill(self, condition: Any, value: Any) -> "Traced":
        return self.apply("where", condition, value, self)

    @property
    def dtype(self) -> str:
        return str(self.ty.dtype)

    @property
    def ty(self) -> Any:
        return self.asobject().ty

    def asobject(self) -> tirx.Var:
        return self.trace.stand_in(self.text)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, operands: Any = (), options: Any = None
    ) -> Any:
        flat = [one for item in operands for one in (item if isinstance(item, tuple) else [item])]
        traced, name = next(one for one in flat if isinstance(one, Traced)), function.__name__
        if name == "where":
            return traced.apply(name, *operands)
        first = Traced(traced.trace, traced.trace.of(operands[0]))
        return getattr(first, name)(*operands[1:], **options or {})


def _method(name: str, reflected: bool = False) -> Callable[..., Traced]:
    if reflected:
        return lambda self, other: self.apply(name, other, self)
    return lambda self, *others: self.apply(name, self, *others)


for _name, _call in {
    **{method: _method(name) for method, name in _TORCH_NAMES.items()},
    **{f"__{name}__": _method(name) for name in (*_REFLECTED, *_SYMBOLS)},
    **{f"__r{name}__": _method(name, reflected=True) for name in _REFLECTED},
}.items():
    setattr(Traced, _name, _call)


def traced_mods(score_mod: Any, mask_mod: Any, aux: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """Both as text, and their tensors: `aux`, and then those that they capture."""
    if not isinstance(aux, list | tuple | None):
        raise ValueError(f"aux must be a list of tensors, got {type(aux).__name__}")
    trace = _Trace(aux or ())
    given = [_node("load", str(number)) for number in range(len(trace.tensors))]
    score = _text("score_mod", score_mod, trace, ["score", *INDICES], given)
    mask = _text("mask_mod", mask_mod, trace, INDICES, given)
    if len(trace.tensors) > MOST_LISTED:
        raise ValueError(f"aux, with the captured tensors, must be at most {MOST_LISTED} tensors")
    return score, mask, tuple(trace.tensors)


def _text(name: str, mod: Any, trace: _Trace, names: Sequence[str], loads: list[Any]) -> Any:
    if mod is None or isinstance(mod, str):
        return mod
    try:
        arguments = [f'"{one}"' for one in names] + loads
        return trace.of(mod(*[Traced(trace, text) for text in arguments]))
    except (TypeError, AttributeError, KeyError) as error:
        wanted = ", ".join([*names, *["*aux"] * bool(loads)])
        raise ValueError(
            f"{name} must be an element-wise function of ({wanted}): {error}"
        ) from error
