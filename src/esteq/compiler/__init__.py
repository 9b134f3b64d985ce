"""From a Python function ψ to programs for its rows, its sums and their exact derivatives.

Take the logistic score, `X * (y - expit(X @ b))[:, None]`, through the stages. Each is a package.

1. `trace` runs ψ once on `Traced` values, which act as arrays and note what is done to them. What is left is a
   *record*: nodes for a dot, an expit, a subtraction, a reshape and a product. Start at `trace.recording`.
2. `lower` rewrites the record for any one block of rows, and finds the *sources* through which β reaches them:
   here the linear predictor η = Xb. The sum over rows becomes Xᵀr. Start at `lower.analysis`.
3. `differentiate` adds the nodes of ∂r/∂η, in forward mode and once for each source. The Jacobian is then
   Xᵀ diag(∂r/∂η) X, and no (n, p) array is built. Start at `differentiate.forward`.
4. `plans` joins these. A `Plan` compiles the nodes that a pass asks for into a list of NumPy calls, and keeps
   that for later records of the same form. Start at `plans.plan`, which is what `system` uses.

The stages stand on two more packages:

- `plain` calls the user's function as it is, and reads its arguments and what it returns. A record is only a guess
  at the function, so `system` compares the two on every row.
- `graph` has the nodes. `graph.primitives` lists every operation that a node can be, with its kernel and traits,
  and `graph.ops` makes them, with their shapes and types.

And these build on them:

- `transforms` makes a ψ from another function: the `gradient` of a likelihood, a `rowwise` function for all
  units at once, or ψ with its sums over rows `stacked`.
- `unrecorded` differentiates code that cannot be recorded, `by_autograd` or by `differences`.
- `delta` differentiates a function of the parameters alone, by the first of those ways that works.

To record another NumPy or SciPy function, write it in `trace` in terms of those that are recorded. An elementwise
one needs only an entry in `differentiate.rules`. A new primitive is a last resort: it needs a rule in
`differentiate.forward` and `lower.lowering`, or ψ takes a slower route.
"""
