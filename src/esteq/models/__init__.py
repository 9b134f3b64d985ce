"""One-line models: ordinary users of the engine, whose results show their ψ and data for stacking."""
