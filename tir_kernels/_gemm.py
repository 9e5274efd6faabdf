"""Matrix products: plain, batched and grouped."""

from collections.abc import Callable

from tvm import te, tirx

from tirsched.tir_kernels._arguments import (
    HALF_DTYPES,
    MAX_SIZE,
    identified,
    length,
    one_of,
    placeholder,
    rounded,
    size,
)


def gemm(
    *,
    m: int | None,
    n: int,
    k: int,
    batch: int | None = 1,
    dtype: str = "float16",
    layout: str = "nk",
) -> tirx.PrimFunc:
    """`(x[m,k], w[n,k], out[m,n])`, or `w[k,n]` with `layout="kn"`.

    With a `batch` other than 1 each tensor has that leading dimension. `None` makes `m` or `batch`
    symbolic.
    """
    leading = [] if batch == 1 else [length("batch", batch)]
    x, w = _operands(leading, leading, length("m", m), n, k, dtype, layout)
    r = te.reduce_axis((0, x.shape[-1]), "k")

    def term(*index: tirx.Var) -> tirx.Expr:
        *b, i, j = index
        weight = w(*b, r, j) if layout == "kn" else w(*b, j, r)
        return te.sum(x(*b, i, r).astype("float32") * weight.astype("float32"), r)

    total = te.compute((*x.shape[:-1], size("n", n)), term, name="sum")
    return te.create_prim_func([x, w, rounded(total, dtype)])


def grouped_gemm(
    *, groups: int, m: int | None, n: int, k: int, dtype: str = "float16", layout: str = "nk"
) -> tirx.PrimFunc:
    """`(x[rows,k], w[groups,n,k], counts[groups], out[rows,n])`, or `w[groups,k,n]`.

    Group `g` takes the next `counts[g]` rows. A negative count is 0, counts stop at the last row,
    and rows that no group takes give zeros. `rows` is `groups * m`, or symbolic if `m` is `None`.
    """
    arguments = {"groups": groups, "m": m, "n": n, "k": k, "dtype": dtype, "layout": layout}
    dealt = Groups(groups, m)
    x, w = _operands([], [dealt.count], dealt.rows, n, k, dtype, layout)

    def term(g: tirx.Expr, i: tirx.Var, j: tirx.Var, r: tirx.Expr) -> tirx.Expr:
        weight = w(g, r, j) if layout == "kn" else w(g, j, r)
        return x(i, r).astype("float32") * weight.astype("float32")

    func = te.create_prim_func([x, w, dealt.counts, rounded(dealt.sums(n, k, term), dtype)])
    return identified(func, "grouped_gemm", arguments)


class Groups:
    """Rows that a tensor of counts deals out to groups."""

    def __init__(self, groups: int, m: int | None) -> None:
        self.count = size("groups", groups)
        self.rows = length("m", m) if m is None else size("m", m, MAX_SIZE // groups) * self.count
        self.counts = placeholder((self.count,), "int32", "counts")

    def sums(self, n: int, k: int, term: Callable[..., tirx.Expr]) -> te.Tensor:
        """Of `term(group, i, j, k)` over `k`; zero in a row that no group takes."""
        count, r = self.count, te.reduce_axis((0, size("k", k)), "k")
        earlier, passed = (te.reduce_axis((0, count), name) for name in ("earlier", "passed"))

        def end(g: tirx.Var) -> tirx.Expr:
            taken = tirx.Select(earlier <= g, tirx.max(self.counts(earlier), 0), 0)
            return te.sum(taken.astype("int64"), earlier)

        ends = te.compute((count,), end, name="end")
        group = te.compute(
            (self.rows,),
            lambda i: te.sum((ends(passed) <= i).astype("int64"), passed),
            name="group",
        )

        def element(i: tirx.Var, j: tirx.Var) -> tirx.Expr:
            product = term(tirx.min(group(i), count - 1), i, j, r)
            return te.sum(tirx.Select(group(i) < count, product, tirx.const(0, "float32")), r)

        return te.compute((self.rows, size("n", n)), element, name="sum")


def _operands(
    x_leading: list[tirx.Expr],
    w_leading: list[tirx.Expr],
    rows: tirx.Expr,
    n: int,
    k: int,
    dtype: str,
    layout: str,
) -> tuple[te.Tensor, te.Tensor]:
    one_of("dtype", dtype, HALF_DTYPES)
    one_of("layout", layout, ("nk", "kn"))
    sizes = {"n": size("n", n), "k": size("k", k)}
    x = placeholder((*x_leading, rows, sizes["k"]), dtype, "x")
    return x, placeholder((*w_leading, *(sizes[axis] for axis in layout)), dtype, "w")
