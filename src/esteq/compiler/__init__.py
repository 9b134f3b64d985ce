"""From a Python function ψ to programs for its rows, its sums and their exact derivatives.

1. `trace` runs ψ once on `tracer.Traced` values, and records it as a `graph` of the few operations in `ops`.
2. `lower` rewrites the record for one block of rows, and finds the linear predictors through which β enters.
3. `differentiate` extends the graph by forward-mode differentiation, once for each predictor.
4. `plan` compiles the result to lists of NumPy calls, and keeps them for later records of the same form.

Code that cannot be recorded is differentiated `by_autograd`, or by `differences`.
"""
