"""The contraction rule: any sum of products on tensor cores, by schedule primitives alone."""
