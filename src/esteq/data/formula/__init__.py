"""A formula and a frame become design matrices. formulaic parses the text, and says which contrasts have full rank.

1. `bars` sets apart any effects and instruments, and `terms` parses the rest into factors.
2. `frame` reads the columns, whichever library holds them.
3. `expression` evaluates each factor, with the `functions` and `lags` of the language. It notes what a step learns
   and which rows it reads, so that the factor means the same on other data, or is refused there.
4. `encoding` finds the complete rows, and `coding` writes their matrix.

`conditions` reads the text of `subset=`, and `absorbed` that of the effects. `clocks` finds the columns that
tell the time, by which a lag or a covariance can see that the rows are out of order.
"""
