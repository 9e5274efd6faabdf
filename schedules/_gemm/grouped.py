"""Recognises `tir_kernels.grouped_gemm`."""

from tvm import tirx

from tirsched.schedules import _expr as ex
from tirsched.schedules._blocks import index_var
from tirsched.schedules._gemm.problem import Gemm
from tirsched.schedules._identify import arguments_of
from tirsched.schedules._product.description import Axes, Product
from tirsched.tir_kernels import grouped_gemm


def match_grouped(func: tirx.PrimFunc) -> Gemm | None:
    """The product of every row with every group's weights, of which the counts pick a part."""
    arguments = arguments_of(func, grouped_gemm)
    if arguments is None:
        return None
    x, w, counts, out = func.params
    group, i, j, k = map(index_var, "gijk")
    total = tirx.Var("total", "float32")
    product = Product(
        func,
        batch=Axes({group: w.shape[0]}),
        rows=Axes({i: x.shape[0]}),
        columns=Axes({j: out.shape[1]}),
        depth=Axes({k: x.shape[1]}),
        x=x[i, k],
        w=w[group, k, j] if arguments["layout"] == "kn" else w[group, j, k],
        total=total,
        result=ex.cast(str(out.dtype), total),
        out=out,
        out_index=(i, j),
    )
    return Gemm(product, counts)
