"""Matrix products: one dispatcher over `gemv` and `gemm`, since symbolic rows need both."""
