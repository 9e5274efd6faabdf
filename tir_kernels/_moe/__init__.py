"""A mixture-of-experts layer: the routing, and the experts' gated products."""
