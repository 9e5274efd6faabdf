"""Matrix products, in every format of weights."""
