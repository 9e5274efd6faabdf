"""PyTorch's operators as Relax and tensor expressions, with PyTorch's meaning."""

from tirsched._torch.aten import indexing, layout, pointwise, pooling, products, reductions
from tirsched._torch.aten.call import CONVERTERS

__all__ = ["CONVERTERS", "indexing", "layout", "pointwise", "pooling", "products", "reductions"]
