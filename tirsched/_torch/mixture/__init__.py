"""Finds a mixture-of-experts layer among ATen calls, and puts `moe` and `moe_route` there."""
