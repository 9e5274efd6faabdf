"""One kernel that does the work of several."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import ir
from tvm.tirx import Buffer, Expr

from tirsched._graph.indices import reshaped, tidied
from tirsched._graph.kernel import Kernel, Step
from tirsched.schedules.core import blocks
from tirsched.schedules.core import expr as ex

_MOST_WORDS = 5  # of a name


class Made(NamedTuple):
    """An output of one of the parts."""

    part: int
    output: int


Source = Made | int  # a number stands for a tensor from outside
Part = tuple[Kernel, tuple[Source, ...]]


def composed(parts: Sequence[Part], results: Sequence[Made]) -> tuple[Kernel, list[int]]:
    """With the tensor from outside that each of its inputs is. The parts are in running order."""
    inputs: list[tuple[tuple[int, int], Buffer]] = []
    reductions: list[Step] = []
    made: dict[Made, Step] = {}

    def from_outside(key: tuple[int, int], like: Buffer) -> Buffer:
        for known, tensor in inputs:
            if known == key and ex.same(tensor.shape, like.shape):
                return tensor
        inputs.append((key, blocks.buffer(f"x{len(inputs)}", like.shape, str(like.dtype))))
        return inputs[-1][1]

    for place, (kernel, sources) in enumerate(parts):
        # The two factors of `x @ x.T` stay two parameters, as the product rule needs.
        known: dict[Buffer, Step | Buffer] = {
            tensor: made[source]
            if isinstance(source, Made)
            else from_outside((source, slot * kernel.is_product), tensor)
            for slot, (tensor, source) in enumerate(zip(kernel.inputs, sources, strict=True))
        }
        for step in kernel.reductions:
            own = _linked(step, known)
            if all(ex.static(extent) == 1 for extent in step.reduce.values()):
                known[step.buffer] = replace(
                    own, value=ex.substitute(own.value, {own.total: own.start})
                )
            else:
                reductions.append(own)
                known[step.buffer] = own.buffer
        made |= {Made(place, at): _linked(step, known) for at, step in enumerate(kernel.outputs)}

    outputs = [made[result] for result in results]
    needed = set(ex.buffers_of([step.value for step in outputs]))
    for step in reversed(reductions):
        needed.update(ex.buffers_of(step.value) if step.buffer in needed else ())
    read = {tensor: source for (source, _), tensor in inputs if tensor in needed}
    kept = [step for step in reductions if step.buffer in needed]
    is_product = bool(kept) and any(kernel.is_product for kernel, _ in parts)
    return Kernel(_name(parts), (*read,), (*kept,), (*outputs,), is_product), [*read.values()]


def _linked(step: Step, known: dict[Buffer, Step | Buffer]) -> Step:
    def load(old: ir.TensorLoad) -> Expr:
        source = known[old.source]
        if isinstance(source, Step):
            return source.at(reshaped(old.indices, old.source.shape, source.buffer.shape))
        return source[(*old.indices,)]

    buffer = blocks.buffer(step.buffer.name, step.buffer.shape, str(step.buffer.dtype))
    return tidied(replace(step, buffer=buffer, value=ex.rewrite(step.value, ir.TensorLoad, load)))


def _name(parts: Sequence[Part]) -> str:
    """After the reductions and then the arithmetic, which say most."""
    kernels = sorted((kernel for kernel, _ in parts), key=lambda kernel: not kernel.reductions)
    working = [kernel for kernel in kernels if kernel.reductions or not kernel.only_moves]
    words = dict.fromkeys(
        word for one in working or kernels for word in one.name.split("_") if word
    )
    return "_".join([*words][:_MOST_WORDS])
