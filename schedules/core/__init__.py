"""What every rule stands on: the rule itself, its choices, the hardware, and IR helpers."""
