"""From a model's arguments to a `Sample`: aligned arrays, and where they came from.

There are four ideas here.

- A `Selection` says which of the user's rows are used. It lines up with those rows any column that comes later.
- A `Sample` is all that a model is fitted to, on those rows: its `Design`s, its weights and its further columns.
- A `Source` is the selection that a formula made of a frame. It remembers the levels and knots, so that a
  `Scenario` of other data is encoded alike.
- A `Grouping` puts the rows in named groups, for `by=` and `strata=`.

`arguments.read` is the way in. It hands `(y, X)` to `from_arrays`, and `(formula, frame)` to `from_formula`.
"""
