"""A `torch.export` program as a Relax module. TVM's importer does all but what it gets wrong."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
import tvm
import tvm_ffi
from torch import fx
from tvm import relax, te, tirx
from tvm.ir import Op
from tvm.relax import op
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tirsched._relax.attention import attend
from tirsched._relax.calls import emit
from tirsched._torch.operator import NAMESPACE, OPERATORS

_aten = torch.ops.aten
_KEPT_WHOLE = (_aten.scaled_dot_product_attention.default, _aten.linear.default)
_SWAP_HEADS = [0, 2, 1, 3]
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Min": tirx.min,
    "Max": tirx.max,
}


def import_program(program: torch.export.ExportedProgram, params_as_input: bool) -> tvm.IRModule:
    if not isinstance(program, torch.export.ExportedProgram):
        raise ValueError(f"program must be what torch.export.export returns, got {type(program)}")
    table = torch.export.default_decompositions()
    for kept in _KEPT_WHOLE:
        del table[kept]
    program = program.run_decompositions(table)
    for spec in program.graph_signature.output_specs:
        if spec.kind.name.endswith("MUTATION"):
            raise ValueError(
                f"program must not change its inputs or buffers, as it does {spec.target}"
            )
    return _Importer().from_exported_program(program, params_as_input, True, False, None)


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class _Importer(ExportedProgramImporter):
    def create_convert_map(self) -> dict[str, Callable[[fx.Node], Any]]:
        converters = super().create_convert_map() | {
            "linear.default": self._whole_linear,
            "cumsum.default": self._wide_cumsum,
            "slice.Tensor": self._shaped_slice,
            "addmm.default": self._whole_addmm,
            "scaled_dot_product_attention.default": self._whole_attention,
        }
        return {
            name: functools.partial(self._typed, convert) for name, convert in converters.items()
        }

    def _check_unsupported_func_type(self, nodes: list[fx.Node]) -> None:
        targets: set[Any] = {node.target for node in nodes if node.op == "call_function"}
        for target in targets:
            if getattr(target, "namespace", None) == NAMESPACE:
                self.convert_map[target.__name__] = self._own_operator
        if missing := sorted({target.__name__ for target in targets} - self.convert_map.keys()):
            raise ValueError(f"program uses operators that TVM cannot import: {', '.join(missing)}")

    @staticmethod
    def _convert_data_type(input_type: Any, env: Any = None) -> str:
        if _dtype_name(input_type) == "float8_e4m3fn":
            return "float8_e4m3fn"
        return ExportedProgramImporter._convert_data_type(input_type, env)

    def _typed(self, convert: Callable[[fx.Node], Any], node: fx.Node) -> Any:
        """Gives each result PyTorch's type and shape.

        TVM leaves products in float32, and loses symbolic shapes after a slice.
        """
        result, expected = convert(node), node.meta.get("val")
        if not isinstance(getattr(result, "ty", None), relax.TensorType) or not isinstance(
            expected, torch.Tensor
        ):
            return result
        dtype = _dtype_name(expected.dtype)
        if str(result.ty.dtype) != dtype:
            result = self.block_builder.emit(op.astype(result, dtype))
        known = getattr(result.ty.shape, "values", None)
        if known is not None and all(isinstance(e, tirx.IntImm | tirx.Var) for e in known):
            return result
        with contextlib.suppress(KeyError):  # a size that depends on data
            shape = [self._extent(sympy.sympify(size)) for size in expected.shape]
            if known is None or not tvm_ffi.structural_equal(
                relax.ShapeExpr(shape), result.ty.shape
            ):
                return self.block_builder.match_cast(result, relax.TensorType(shape, dtype))
        return result

    def _extent(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return tirx.const(int(size), "int64")
        if size.is_Symbol:
            return self._sizes[size]
        whole = functools.reduce(_ARITHMETIC[type(size).__name__], map(self._extent, size.args))
        return tvm.sym.Analyzer().simplify(whole)

    @functools.cached_property
    def _sizes(self) -> dict[sympy.Expr, tirx.Expr]:
        return {
            sympy.sympify(size): extent
            for node, value in self.env.items()
            if node.op == "placeholder" and isinstance(node.meta.get("val"), torch.Tensor)
            for size, extent in zip(node.meta["val"].shape, value.ty.shape.values, strict=True)
        }

    def _shaped_slice(self, node: fx.Node) -> relax.Expr:
        """TVM works out a symbolic slice's length in a form that its own passes then reject."""
        given, expected = self._arguments(node), node.meta["val"]
        axis, start = given["dim"] % expected.ndim, node.args[2] if len(node.args) > 2 else None
        start = start.meta["val"] if isinstance(start, fx.Node) else start or 0
        first, *shape = (self._extent(sympy.sympify(size)) for size in (start, *expected.shape))

        def cut(source: te.Tensor, first: Any, shape: list[Any]) -> te.Tensor:
            begin = tirx.Select(first < 0, tirx.max(first + source.shape[axis], 0), first)

            def element(*index: tirx.Var) -> tirx.Expr:
                along = begin + index[axis] * given["step"]
                return source[(*index[:axis], along, *index[axis + 1 :])]

            return te.compute(shape, element, name="slice")

        if tvm_ffi.structural_equal(relax.ShapeExpr(shape), given["input"].ty.shape):
            return given["input"]
        return self.block_builder.emit_te(
            cut, given["input"], first, shape, primfunc_name_hint="slice"
        )

    def _wide_cumsum(self, node: fx.Node) -> relax.Expr:
        """TVM would sum booleans as booleans."""
        given, dtype = self._arguments(node), node.meta["val"].dtype
        wide = _dtype_name(
            torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        )
        return self.block_builder.emit(op.cumsum(op.astype(given["input"], wide), given["dim"]))

    def _arguments(self, node: Any) -> dict[str, Any]:
        """By name, with the defaults filled in."""
        given = node.normalized_arguments(
            node.graph.owning_module, normalize_to_only_use_kwargs=True
        )
        return self._retrieve_args(dict(given.kwargs))

    def _product(self, x: relax.Expr, w: relax.Expr) -> tuple[relax.Expr, str]:
        dtype = "float64" if str(x.ty.dtype) == "float64" else "float32"
        return op.matmul(x, w, out_dtype=dtype), dtype

    def _whole_linear(self, node: fx.Node) -> relax.Expr:
        given = self._arguments(node)
        total, dtype = self._product(given["input"], op.permute_dims(given["weight"]))
        bias = given["bias"]
        return self.block_builder.emit(total if bias is None else total + op.astype(bias, dtype))

    def _whole_addmm(self, node: fx.Node) -> relax.Expr:
        given = self._arguments(node)
        total, dtype = self._product(given["mat1"], given["mat2"])
        total *= relax.const(given["alpha"], dtype)
        if given["beta"]:
            total += op.astype(given["input"], dtype) * relax.const(given["beta"], dtype)
        return self.block_builder.emit(total)

    def _whole_attention(self, node: fx.Node) -> relax.Expr:
        given, builder = self._arguments(node), self.block_builder
        rank, mask = given["query"].ty.ndim, given["attn_mask"]
        if given["dropout_p"] or rank > 4:
            raise ValueError(f"{node.name} must have no dropout, and at most 4 dimensions")
        tensors = (
            self._heads_swapped(self._four_axes(given[n])) for n in ("query", "key", "value")
        )
        options = {"causal": given["is_causal"], "align": "top_left", "scale": given["scale"]}
        if mask is not None:
            options["mask" if str(mask.ty.dtype) == "bool" else "bias"] = self._four_axes(mask)
        out = op.permute_dims(attend(builder, *tensors, **options), _SWAP_HEADS)
        return builder.emit(op.squeeze(out, list(range(4 - rank))) if rank < 4 else out)

    def _four_axes(self, tensor: relax.Expr) -> relax.Expr:
        missing = list(range(4 - tensor.ty.ndim))
        return self.block_builder.emit(op.expand_dims(tensor, missing)) if missing else tensor

    def _heads_swapped(self, tensor: relax.Expr) -> relax.Expr:
        """Models swap the axes for PyTorch's sake, and our kernel takes them as they were."""
        made: Any = isinstance(tensor, relax.Var) and self.block_builder.lookup_binding(tensor)
        permuted = isinstance(made, relax.Call) and made.op == Op.get("relax.permute_dims")
        if permuted and list(map(int, made.attrs.axes or ())) == _SWAP_HEADS:
            return made.args[0]
        return self.block_builder.emit(op.permute_dims(tensor, _SWAP_HEADS))

    def _own_operator(self, node: Any) -> list[relax.Expr]:
        name = node.target.__name__.partition(".")[0]
        return emit(self.block_builder, OPERATORS[name], **self._arguments(node))
