"""A system and a start become a verified root, or an error that names the cause.

Read in this order:

    search          the methods, tried one after another until one gives a root
    loop            the one loop in which every method takes its steps
    linearization   Newton's step and the standard errors at a point
    newton          the first method, which nearly always suffices
    verify          the checks that every root must pass, and `root`, what is kept of it

For harder problems:

    fallbacks       ways to a better start for Newton's method
    maximize        the same where ψ is the gradient of a known objective
    undetermined    directions in which the root is not unique or not finite
    diagnosis       the error, when every method has failed
    jumps           whether ψ jumps near a point; if so `secants` finds the root, and `smoothing` its bread
    refits          the roots of many reweighted copies, in batches
    pairing         which equation goes when a parameter is held fixed
"""
