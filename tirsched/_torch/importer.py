"""A `torch.export` program as a Relax module. An operator keeps its meaning, or is refused."""

import operator
from typing import Any

import torch
import tvm
import tvm_ffi
from torch import fx
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.utils._sympy.numbers import int_oo
from tvm import relax
from tvm.relax import op

from tirsched._relax.calls import emit
from tirsched._torch.aten import CONVERTERS
from tirsched._torch.aten.call import Call, dtype_name, is_tensor, shape_of, type_of
from tirsched._torch.aten.decompositions import decompositions
from tirsched._torch.aten.elements import is_empty, is_float
from tirsched._torch.aten.sizes import SYMBOLIC, Sizes
from tirsched._torch.mixture.rewrite import fuse_mixtures
from tirsched._torch.operator import NAMESPACE
from tirsched.tir_kernels._operator import OPERATORS

# What export has already checked, or assumes of sizes.
_NO_EFFECT = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range")
_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64"
_DTYPES += " float8_e4m3fn float16 bfloat16 float32 float64"


class Refused(ValueError):
    def __init__(self, node: fx.Node, reason: Exception) -> None:
        super().__init__(f"program's {_name(node)} ({node.name}) cannot be imported: {reason}")
        self.node, self.reason = node, str(reason)


def import_graph(module: fx.GraphModule, symbols: list[torch.SymInt]) -> tvm.IRModule:
    """`main` takes the values of `symbols` as a shape, and then the tensors. It returns a tuple."""
    return _Importer().graph(module, symbols)


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return [one for one in values if isinstance(one, torch.Tensor)]


def obstacle(node: fx.Node) -> str:
    """What keeps a call from being imported, as far as that shows without trying; "" if nothing."""
    if not _is_known(node):
        return "TVM cannot import it"
    try:
        for tensor in (t for one in (node, *node.all_input_nodes) for t in tensors_of(one)):
            _require_plain("each tensor", tensor)
    except ValueError as error:
        return str(error)
    return ""


def import_program(program: torch.export.ExportedProgram, params_as_input: bool) -> tvm.IRModule:
    if not isinstance(program, torch.export.ExportedProgram):
        raise ValueError(f"program must be what torch.export.export returns, got {type(program)}")
    try:
        program = program.run_decompositions(decompositions())
    except (RuntimeError, AssertionError) as error:  # PyTorch's message names the operator
        raise ValueError(f"program cannot be imported, as PyTorch fails on it: {error}") from error
    for spec in program.graph_signature.output_specs:
        if spec.kind.name.endswith("MUTATION"):
            raise ValueError(
                f"program must not change its inputs or buffers, as it does {spec.target}"
            )
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    for graph in graphs:
        for node in [node for node in graph.nodes if _name(node).startswith(_NO_EFFECT)]:
            graph.erase_node(node)
        graph.eliminate_dead_code()
    stored = _with_mixtures_fused(program)
    calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    if missing := sorted({_name(node) for node in calls if not _is_known(node)}):
        raise ValueError(f"program uses operators that TVM cannot import: {', '.join(missing)}")
    pure = not any(_name(node).startswith("_assert_async") for node in calls)
    return _Importer().module(program, stored, params_as_input, pure)


def _with_mixtures_fused(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """Returns the stored tensors, as the graph now takes them."""
    stored = {**program.constants, **program.state_dict}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    for node in fuse_mixtures(program.graph, lambda node: targets.get(node.name) in stored):
        stored[targets[node.name]] = stored[targets[node.name]].mT
    return stored


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_known(node: fx.Node) -> bool:
    namespace, name = getattr(node.target, "namespace", None), _name(node)
    return (
        node.target in (operator.getitem, torch.ops.higher_order.cond)
        or isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))
        or name.startswith("_assert_async")
        or namespace == NAMESPACE
        or (namespace in ("aten", "prims", "transformers") and name in CONVERTERS)
    )


def _require_plain(name: str, tensor: torch.Tensor) -> None:
    if dtype_name(tensor.dtype) not in _DTYPES.split() or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be dense, and one of {_DTYPES}; got {tensor.dtype}")


def _shared(tensor: torch.Tensor) -> tvm.runtime.Tensor:
    """Without a copy, if it is contiguous and as well aligned as TVM assumes."""
    tensor = tensor.detach().contiguous()
    return tvm.runtime.from_dlpack(tensor.clone() if tensor.data_ptr() % 64 else tensor)


class _Importer:
    def __init__(self) -> None:
        self.builder, self.sizes = relax.BlockBuilder(), Sizes()

    def module(
        self,
        program: torch.export.ExportedProgram,
        stored: dict[str, Any],
        params_as_input: bool,
        pure: bool,
    ) -> tvm.IRModule:
        nodes = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, program.graph_signature.input_specs, strict=True))
        inputs, weights, values = [], {}, {}
        # Plain symbols are read from the inputs before the sizes that derive from them.
        for size in (s for node in nodes for s in getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self.sizes.declare(size)
        for node, spec in specs.items():
            if isinstance(spec.arg, ConstantArgument):
                values[node] = spec.arg.value
                continue
            if not isinstance(spec.arg, TensorArgument):
                raise ValueError(f"the input {node.name} must be a tensor or a constant")
            _require_plain(node.name, node.meta["val"])
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(values.setdefault(node, self._parameter(node)))
            elif spec.kind == InputKind.PARAMETER and params_as_input:
                weights[values.setdefault(node, self._parameter(node))] = stored[spec.target]
            else:
                data = stored[spec.target]
                values[node] = (
                    relax.const(_shared(data.cpu())) if data.numel() else self._empty(data)
                )
        attributes = _bounds(program)
        if params_as_input:
            attributes |= {"num_input": len(inputs), "params": [*map(_shared, weights.values())]}
        with self.builder.function("main", [*inputs, *weights], attributes, pure):
            results = self._run(program.graph_module, values)
            self.builder.emit_func_output(results[0] if len(results) == 1 else results)
        return self._finished()

    def graph(self, module: fx.GraphModule, symbols: list[torch.SymInt]) -> tvm.IRModule:
        sizes = relax.Var("sizes", relax.ShapeType([*map(self.sizes.declare, symbols)]))
        values = {node: self._parameter(node) for node in module.graph.find_nodes(op="placeholder")}
        with self.builder.function("main", [sizes, *values.values()]):
            self.builder.emit_func_output(relax.Tuple(self._run(module, values)))
        return self._finished()

    def _finished(self) -> tvm.IRModule:
        passes = relax.transform.ConvertToDataflow(1), relax.transform.DeadCodeElimination()
        return tvm.transform.Sequential(list(passes))(self.builder.get())

    def _parameter(self, node: fx.Node) -> relax.Var:
        tensor = node.meta["val"]
        shape = [self.sizes.declare(size) for size in tensor.shape]
        return relax.Var(node.name, relax.TensorType(shape, dtype_name(tensor.dtype)))

    def _run(self, module: fx.GraphModule, values: dict[fx.Node, Any]) -> list[relax.Expr]:
        """`values` holds the inputs. Returns the outputs."""
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                arguments, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                try:
                    values[node] = self._convert(node, arguments, options)
                except (ValueError, TypeError, RuntimeError) as error:
                    raise Refused(node, error) from error
        results: Any = fx.map_arg(module.graph.output_node().args[0], values.__getitem__)
        return [
            r if is_tensor(r) else op.null_value() if r is None else relax.prim_value(r)
            for r in results
        ]

    def _convert(self, node: Any, arguments: Any, options: Any) -> Any:
        call, name, value = Call(self.builder, self.sizes, node), _name(node), node.meta.get("val")
        if name.startswith("_assert_async"):
            holds = call.reshape(call.cast(arguments[0], "bool"), [])
            message = arguments[1] if len(arguments) > 1 else "an assertion failed"
            return call.emit(op.assert_op(holds, [tvm.ir.StringImm(message)], "{}"))
        if isinstance(value, (*SYMBOLIC, int, float)):
            return self._number(call, value, arguments)
        if node.target is operator.getitem:
            return arguments[0][arguments[1]]
        if node.target is torch.ops.higher_order.cond:
            return self._cond(call, *arguments)
        given = {
            formal.name: arguments[at]
            if at < len(arguments)
            else options.get(formal.name, formal.default_value)
            for at, formal in enumerate(node.target._schema.arguments)
        }
        if node.target.namespace == NAMESPACE and name not in CONVERTERS:
            return emit(self.builder, OPERATORS[name.partition(".")[0]], **given)
        for tensor in call.results:
            _require_plain("its result", tensor)
        known = all(self.sizes.knows(size) for tensor in call.results for size in tensor.shape)
        if known and all(is_empty(tensor.shape) for tensor in call.results):
            results = [call.emit(self._empty(tensor)) for tensor in call.results]
        else:
            made = CONVERTERS[name](call, *given.values())
            results = [
                *map(self._checked, made if isinstance(made, list) else [made], call.results)
            ]
        return results if isinstance(value, list | tuple) else results[0]

    def _empty(self, tensor: torch.Tensor) -> relax.Expr:
        """A kernel with nothing to do cannot be launched, and an empty constant does not load."""
        shape = relax.ShapeExpr([*map(self.sizes.declare, tensor.shape)])
        return op.builtin.alloc_tensor(shape, dtype_name(tensor.dtype), 0)

    def _checked(self, result: relax.Expr, expected: torch.Tensor) -> relax.Expr:
        """PyTorch knows more about symbolic sizes than TVM infers, so its form of them is taken."""
        shape = [self.sizes.declare(size) for size in expected.shape]
        wanted = relax.TensorType(shape, dtype_name(expected.dtype))
        if tvm_ffi.structural_equal(wanted, result.ty):
            return result
        symbolic = result.ty.shape is None or not all(
            isinstance(size, tvm.tirx.IntImm) for size in (*shape, *shape_of(result))
        )
        if type_of(result) != dtype_name(expected.dtype) or not symbolic:
            raise ValueError(f"it gives {result.ty} where PyTorch gives {wanted}")
        return self.builder.match_cast(result, wanted)

    def _number(self, call: Call, value: Any, arguments: Any) -> Any:
        """A size, or what `item` reads from a tensor. A float stays on the device."""
        if not isinstance(value, SYMBOLIC):
            return value
        if self.sizes.knows(value):
            return self.sizes.of(value)
        if call.name not in ("local_scalar_dense", "item"):
            raise ValueError("it must not work on a float or a bool that was read from a tensor")
        if is_float(type_of(arguments[0])) or type_of(arguments[0]) == "bool":
            return call.reshape(arguments[0], [])
        size, listed = (
            self.sizes.declare(value),
            call.reshape(call.cast(arguments[0], "int64"), [1]),
        )
        self.builder.match_cast(call.emit(op.tensor_to_shape(listed)), relax.ShapeType([size]))
        return size

    def _cond(self, call: Call, holds: Any, *rest: Any) -> list[relax.Expr]:
        *branches, operands = rest

        def branch(module: fx.GraphModule) -> relax.SeqExpr:
            self.builder._begin_binding_block()
            inputs = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
            results = call.emit(relax.Tuple(self._run(module, inputs)))
            return relax.SeqExpr([self.builder._end_block()], results)

        taken = call.reshape(holds, []) if is_tensor(holds) else relax.prim_value(holds)
        results = call.emit(relax.If(taken, *map(branch, branches)))
        return [self._checked(call.emit(results[n]), t) for n, t in enumerate(call.results)]


def _bounds(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """The memory planner sizes its buffers by the upper ones."""
    ranges = {str(s): r for s, r in program.range_constraints.items() if s.is_Symbol and r.is_int}
    lower = {name: int(r.lower) for name, r in ranges.items() if r.lower != -int_oo}
    upper = {name: int(r.upper) for name, r in ranges.items() if r.upper != int_oo}
    bounds = {"tir_var_lower_bound": lower, "tir_var_upper_bound": upper}
    return {key: limits for key, limits in bounds.items() if limits}
