"""Working scales, on which limits and tests are found: the logarithm for a ratio, the logit for a probability.

`scale` defines one. The scale of a user's function is read from its record if it has one (`recorded`), which is
exact whatever is inside the link. Otherwise it is recognised from the function's values (`fitted`).
"""
