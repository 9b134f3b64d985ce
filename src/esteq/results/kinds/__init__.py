"""The kinds of result that are built on `Estimate` and `Fit`.

from_influence  estimates with influence values but no equations; `total` is one, and `sampled` knows their rows
published       estimates that are known only by their covariance; `pool` makes one of several imputations
distance        estimates by minimum distance
hidden          a fit that hides the parameters of the sums in its ψ
loaded          a fit from a pickle
"""
