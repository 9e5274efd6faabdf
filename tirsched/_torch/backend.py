"""`torch.compile(model, backend="tirsched")`."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import tvm
import tvm_ffi
from functorch.compile import make_boxed_func, nop
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch.nn.functional import scaled_dot_product_attention
from tvm import relax
from tvm.target import Target

from tirsched._logs.reader import PathLike
from tirsched._pipeline import pipeline_with
from tirsched._relax.passes import rewrite_calls
from tirsched._report import report
from tirsched._targets import detected
from tirsched._torch.aten.decompositions import decompositions
from tirsched._torch.importer import Refused, import_graph, obstacle, tensors_of
from tirsched._torch.mixture.rewrite import fuse_mixtures
from tirsched._torch.operator import NAMESPACE
from tirsched._torch.partition import partitioned, symbols_of

_ALLOCATE = "tirsched.torch_empty"
_ALIGNMENT = 64  # bytes, which TVM assumes of a tensor's start


@dataclass(frozen=True)
class _Options:
    logs: PathLike | None = None
    tf32: bool | None = None  # by default, as PyTorch's own switch stands
    report: Callable[[str], object] | None = None


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backward pass, if there is one, stays with PyTorch."""
    known = [field.name for field in fields(_Options)]
    if unknown := sorted({*(options or {})} - {*known}) + ["mode"] * (mode is not None):
        raise ValueError(f"options must be among {', '.join(known)}, got {unknown[0]}")
    given = _Options(**options or {})
    if given.report is not None and not callable(given.report):
        raise ValueError(f"report must be a function such as print, got {given.report!r}")
    _keep_attention_whole(module)

    def forward(graph: fx.GraphModule, _: object) -> Any:
        return make_boxed_func(_compiled(graph, given))

    # Export's form of PyTorch's attention kernels drops what their backward pass needs.
    table = {op: rule for op, rule in decompositions().items() if "dot_product" not in op.__name__}
    compiler = aot_autograd(fw_compiler=forward, bw_compiler=nop, decompositions=table)
    compiled: Callable[..., Any] = compiler(module, examples)
    return compiled


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )


_whole_attention = torch.library.custom_op(
    f"{NAMESPACE}::scaled_dot_product_attention", _attention, mutates_args=()
)
_whole_attention.register_fake(_attention)


def _keep_attention_whole(module: fx.GraphModule) -> None:
    """PyTorch would choose one of its own kernels, and build that kernel's padded mask."""
    calls = module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention)
    for node in calls:
        result, tensors = (
            node.meta["example_value"],
            [n.meta["example_value"] for n in node.all_input_nodes],
        )
        dropout = node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p")
        # Under autocast the types differ, and PyTorch's own operator casts them.
        alike = all(getattr(t, "dtype", torch.bool) in (result.dtype, torch.bool) for t in tensors)
        if alike and not result.requires_grad and not dropout:
            node.target = getattr(torch.ops, NAMESPACE).scaled_dot_product_attention.default
    module.recompile()


def _tensors(*nodes: fx.Node) -> list[Tensor]:
    return [tensor for node in nodes for tensor in tensors_of(node)]


def _compiled(module: fx.GraphModule, options: _Options) -> Callable[..., Any]:
    fuse_mixtures(module.graph, may_transpose=lambda _: False)  # the weights are the model's own
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    devices = [tensor.device for tensor in _tensors(*calls)]
    device = next((one for one in devices if one.type == "cuda"), torch.device("cpu"))
    left: dict[fx.Node, str] = {}
    for node in calls:
        if node.target is operator.getitem and node.args[0] in left:
            left[node] = ""
        elif why := _obstacle(node, device):
            left[node] = why
    symbols = [node.meta["val"] for node in symbols_of(module)]
    while True:
        runs: list[_Run] = []

        def imported(part: fx.GraphModule, runs: list[_Run] = runs) -> Callable[..., Any]:
            runs.append(run := _Run(part, import_graph(part, symbols), device))
            return lambda *arguments: run(*arguments)

        try:
            whole = partitioned(module, left, imported)
            break
        except Refused as error:
            left |= {node: error.reason for node in calls if node.target is error.node.target}
            left |= {
                user: "" for node in left for user in node.users if user.target is operator.getitem
            }
    reports = [run.build(options) for run in runs]
    if options.report:
        counts = Counter((str(node.target), why) for node, why in left.items() if why)
        lines = [
            f"{name}: stays with PyTorch ({count}x)\n  {why}"
            for (name, why), count in counts.items()
        ]
        options.report("\n".join([*lines, *filter(None, reports)]))
    return whole


def _obstacle(node: fx.Node, device: torch.device) -> str:
    if node.meta.get("unbacked_bindings") or isinstance(node.meta.get("val"), torch.SymFloat):
        return "it reads a number from a tensor"
    if node.meta.get("val") is None or getattr(node.target, "namespace", "") == "higher_order":
        return "it is a check, or calls other graphs"
    if any(
        tensor.ndim and tensor.device != device for tensor in _tensors(node, *node.all_input_nodes)
    ):
        return f"it is not on {device}"
    return obstacle(node)


class _Run:
    def __init__(self, module: fx.GraphModule, mod: tvm.IRModule, device: torch.device) -> None:
        self._mod, self._device = mod, device
        results: Any = module.graph.output_node().args[0]
        self._like = [(node.meta["val"].device, _order_of(node.meta["val"])) for node in results]

    def build(self, options: _Options) -> str:
        """Returns its report, if one is wanted."""
        device = self._device
        on_gpu, tf32 = device.type == "cuda", options.tf32
        target = detected(device.index) if on_gpu else Target("llvm")
        if tf32 is None:
            tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        allocation = rewrite_calls(
            lambda _, call: _from_pytorch(call, device), "tirsched.torch_memory"
        )
        passes = pipeline_with([allocation], target, options.logs, tf32)
        executable = tvm.compile(self._mod, target, relax_pipeline=passes)
        self._main = relax.VirtualMachine(executable, tvm.device(device.type, device.index or 0))[
            "main"
        ]
        return (
            report(self._mod, target, logs=options.logs, tf32=tf32)
            if options.report and on_gpu
            else ""
        )

    def __call__(self, sizes: list[int], *tensors: Tensor) -> list[Tensor]:
        inputs = [_as_tvm_needs(tensor, self._device) for tensor in tensors]
        seen, results = {tensor.data_ptr() for tensor in inputs}, []
        for made, (device, order) in zip(
            self._main(tvm_ffi.Shape(sizes), *inputs), self._like, strict=True
        ):
            result = torch.from_dlpack(made).to(device)
            if order is not None:  # later views count on the strides that PyTorch would give it
                result = torch.empty_permuted(
                    result.shape, order, dtype=result.dtype, device=device
                ).copy_(result)
            results.append(result.clone() if result.data_ptr() in seen else result)
            seen.add(result.data_ptr())
        return results


def _order_of(example: Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory, unless that is their own order."""
    sizes, strides = (
        [getattr(getattr(n, "node", None), "hint", n) for n in numbers]
        for numbers in (example.shape, example.stride())
    )
    order = (*sorted(range(example.ndim), key=lambda axis: -strides[axis]),)
    moving = [axis for axis in order if sizes[axis] != 1]
    return None if moving == sorted(moving) else order


def _as_tvm_needs(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device == device and tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT:
        return tensor.detach() if tensor.requires_grad else tensor
    return tensor.detach().to(device, memory_format=torch.contiguous_format, copy=True)


def _from_pytorch(call: relax.Call, device: torch.device) -> relax.Call | None:
    """TVM's own pool knows neither streams nor CUDA graphs."""
    if getattr(call.op, "name", "") != "relax.builtin.alloc_tensor":
        return None
    names = (tvm.ir.StringImm(str(one)) for one in (call.ty.dtype, device))
    return relax.Call(relax.ExternFunc(_ALLOCATE), [call.args[0], *names], ty_args=[call.ty])


@tvm_ffi.register_global_func(_ALLOCATE, override=True)
def _allocate(shape: Sequence[int], dtype: str, device: str) -> Tensor:
    return torch.empty([*shape], dtype=getattr(torch, dtype), device=str(device))
