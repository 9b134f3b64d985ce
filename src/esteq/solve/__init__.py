"""A system and a start become a verified root, or an error that names the cause.

An ordinary fit goes `search.solve` → `newton.newton` → `loop.iterate` → `verify.verify` → `Root`. A method that
fails raises `SolverFailure`, which the user never sees: the next is tried. Read in this order:

    root            what is returned: the estimates, the bread and the meat
    loop            the one loop in which every method takes its steps
    linearization   Newton's step and the standard errors at a point
    newton          the first method, which nearly always suffices
    quasi_newton    its cheaper steps, once they close in
    verify          the checks that a root must pass, of which `isolation` and `degeneracy` hold two
    search          the entry points, and the methods in the order in which they are tried

Ways to a better start for Newton's method:

    fallbacks       for any ψ
    maximize        where ψ is the gradient of a known objective
    gauss_newton    where that objective is a sum of squares

Where there is no unique, finite root:

    null_space      directions in which the root is not unique
    rays            directions in which it runs off to infinity
    nuisance        the root of the rest, if those directions move nuisance parameters alone
    diagnosis       otherwise, the error

Where ψ jumps, as for a quantile:

    jumps           whether it does so near a point
    secants         a bread that spans the jumps
    crossing        the root, with the help of the line searches in `brackets`
    ties            whether many rows jump together there, so that it has no standard error
    smoothing       its final bread

Before and after a search:

    pairing         which equation goes when a parameter is held fixed
    reweighted      the root of one reweighted copy, as for a bootstrap
    refits          those of many such copies, in batches

Words used throughout:

    bread, meat     A = −Σ∂ψ/∂β and Σψψᵀ: sums over rows, not means
    spread          the standard error of an equation's sum, which is the root of the meat's diagonal
    directions      the k coordinates in which a `System` is free. A step is in these, and `beta` is always the
                    user's full vector; `linearization.moved` takes the one to the other.
    precise         said of a system that is preconditioned row by row, before the rows are summed
    pilot           the same equations on a sample of the rows
    leap            several of `quasi_newton`'s steps, which Newton's method judges as one
    pass            one evaluation on all the rows
"""
