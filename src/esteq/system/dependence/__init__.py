"""Whether the rows of ψ are independent, as the meat B = mean ψψᵀ assumes.

Rows may depend on one another through lags, or inside the covariance's own clusters. Each check passes, fails or
cannot tell. One that cannot tell hands over to the next, and if none can, the fit is refused (`check`).

1. `record`: the record of ψ proves which rows of the data each row can depend on.
2. `subsets`: ψ gives the same rows when the rest of the data is taken away.
3. `probe` and `lags`: some rows of the data are changed, and the response of the others is classified.

Four more files refuse rows that are independent but would mislead the sandwich: `counts`, rows that misstate the
size of the sample; `samples`, a second sample; `draws`, simulated draws that all rows share; and `order`, rows that
are not in the order of their clusters or weights.
"""
