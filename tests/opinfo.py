"""Drives PyTorch's own operator samples through `from_torch`, and holds each result to eager's."""

import functools
import warnings

import torch
from support import builds_for_a_gpu, relax_main
from torch.utils import _pytree as pytree

import tirsched

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
# Their results are not determined: memory that was never written, and draws that do not happen.
_UNDEFINED = ("empty", "new_empty", "resize", "jiterator")
# Among equal values any index may come back.
_TIED = ("topk", "median", "sort", "argsort", "kthvalue", "mode")


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    named = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
    return {name: op for name, op in named.items() if not name.startswith(_UNDEFINED)}


def samples(name, dtype, seed=0):
    op = operators()[name]
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    return list(op.sample_inputs("cpu", dtype, requires_grad=False, set_seed=False))


class Applied(torch.nn.Module):
    """An operator with one sample's settings, as a function of its tensors."""

    def __init__(self, name, sample):
        super().__init__()
        self.op = operators()[name]
        self.leaves, self.tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.places = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    def tensors(self):
        return [self.leaves[n].clone(memory_format=torch.contiguous_format) for n in self.places]

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(n, leaf) for n, leaf in enumerate(self.leaves)]
        first, arguments, options = pytree.tree_unflatten(leaves, self.tree)
        results = pytree.tree_leaves(self.op(first, *arguments, **options))
        return [result for result in results if isinstance(result, torch.Tensor)]


def verdict(name, sample, device="cpu"):
    """ "right", "refused" or "not exported". Anything else raises.

    The device "compiler" builds for a GPU, and runs nothing.
    """
    module = Applied(name, sample)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            wanted = module(*module.tensors())
            program = torch.export.export(module, tuple(module.tensors()))
            program.run_decompositions({})
        except Exception:
            return "not exported"
        if not wanted:
            return "not exported"
        try:
            mod = tirsched.from_torch(program)
        except ValueError as error:
            assert "import" in str(error) or "must" in str(error)
            return f"refused: {error}"
    if device == "compiler":
        builds_for_a_gpu(mod)
        return "right"
    got = relax_main(mod, device)(*(t.to(device) for t in module.tensors()))
    got = [t.cpu() for t in (got if isinstance(got, list) else [got])]
    for at, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        is_index = name.startswith(_TIED) and (at or name == "argsort")
        if is_index and _has_ties(sample.input):
            continue
        assert_as_good(ours, theirs, lambda at=at: _in_float64(module)[at])
    return "right"


def _has_ties(x):
    return x.unique().numel() < x.numel()


def _in_float64(module):
    return module(*(t.double() if t.is_floating_point() else t for t in module.tensors()))


def assert_as_good(ours, theirs, exact):
    """Equal to eager's result but for rounding, or at most twice as far from float64's."""
    if not theirs.is_floating_point():
        return torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    rounding = torch.finfo(theirs.dtype).eps * (2 if theirs.element_size() == 2 else 8)
    far = ~torch.isclose(ours, theirs, rtol=rounding, atol=0, equal_nan=True)
    if far.any():
        truth = exact().double()
        far &= ~torch.isclose(ours, truth.to(ours), rtol=rounding, atol=0, equal_nan=True)
        finite = truth.isfinite() & theirs.isfinite()
        largest = [t[finite].abs().max() if finite.any() else 0 for t in (theirs - truth, truth)]
        allowed = 2 * largest[0] + rounding * largest[1]
        error = (ours - truth).abs()[far]
        assert (error <= allowed).all(), f"off by {error.max()}, where {allowed} is allowed"
