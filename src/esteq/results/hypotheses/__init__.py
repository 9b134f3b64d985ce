"""Tests of hypotheses, and the confidence sets that invert them. Each gives a `Test` (`test`).

`wald` (which reads text by `restrictions`) and `multiplicity` need only the estimates and their covariance. The rest
solve the equations again under the null hypothesis:

    restricted       the estimates under linear restrictions
    equations        what these tests ask of a fit's equations; `stacked` is the same for a stack
    nulls            those under g(β) = t, for any function g and every t
    nested           the score and likelihood-ratio tests
    wild             the wild bootstrap test
    confidence_sets  the t that one of these does not reject, which `inversion` searches for
"""
