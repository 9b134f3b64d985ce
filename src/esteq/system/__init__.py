"""ψ becomes a system: Σψ, its Jacobian, and its rows by block.

- `route` has the protocol `Equations`. `recorded`, `autograd_route` and `numeric` are its kinds, `build` chooses
  one, and `stacking` adds the equations of sums over rows.
- `system` is equations on data in a basis. It makes `passes` over the data, a `block` at a time, on the `pool`.
- `faithful`, `nonfinite`, `compared_text`, `own_weights` and `dependence` are the checks of the rows. Most work by
  `changes` to the data.
"""
