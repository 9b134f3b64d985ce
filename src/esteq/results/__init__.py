"""What a fit returns, and all that can be asked of it.

An `Estimate` (`estimate`) is some values, their derivative along a fit's directions, and the `Variance` of those
directions. A `Fit` (`fit`) also holds the root, so it can take another covariance or be solved under a null
hypothesis. Those two files hold the public methods, and each method hands its work to one of these:

    selection       which estimates a name, term or pattern means
    scales          the working scale of a ratio or a probability
    derived         an estimate's state, and how `[...]`, `transform` and arithmetic make one from another
    hypotheses      Wald, score, likelihood-ratio and wild tests, confidence sets, and multiplicity
    cross_check     `compare`, with the RAV test and White's
    sandwich_parts  `bread`, `meat`, `scores` and `influence` in the user's own coordinates
    display         text, HTML and plots
    tables          several results side by side

`kinds` has the subclasses and the other ways to make an estimate, and `variances` their covariances.

A pickle holds plain numbers (`frozen`) and the public call that made the fit (`calls`, `bytecode`). `kinds.loaded`
makes that call again when it is needed, and `migrations` first brings an old one up to date. Pickles name
`frozen.load`, `calls.public`, `calls.made` and `bytecode.load_code`, so those must never move.
"""

# `Estimate` and pickles reach these only by what importing them registers.
from esteq.results.kinds import distance, from_influence, loaded, published, total  # noqa: F401
