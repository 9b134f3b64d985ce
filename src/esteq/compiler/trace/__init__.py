"""Run ψ once on stand-ins for its arguments, to learn what it computes.

`recording` makes the call. The data are `Traced` values, or the richer ones of `frames`. NumPy hands most of its
functions to those, which look up the recorded forms in `shapes`, `indexing`, `assignment`, `sums`, `algebra`,
`choices` and `frame_methods`. The functions that it does not hand over are replaced, in a copy of ψ, by `standins`;
SciPy's are in `special` and `distributions`.
"""
