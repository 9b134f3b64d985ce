"""Covariances that take arguments. The others are chosen by name, as in `cov="HC3"`.

Inside, `choose` is the way in. It turns the keywords into a `Covariance` (`base`), which makes a `Variance`
(`variance`) of an `Influence`, and has `estimability` mark what that cannot tell. The other modules:

    arguments       columns, by_name, options
    rows, clusters  independent, cluster; leverage, corrections, satterthwaite and recombined for HC2 to CR3
    few units       small_sample, made of deletion and degrees; few_units, for the display's notes
    time, space     hac, with periods, kernels and bandwidth; conley; clipping
    surveys         survey, replicates
    resampling      resampling, jackknife, bootstrap; draws, wild, studentise
    models          homoskedastic, model; weighting, for GMM
    estimability    self_fitted, unseen, carried
"""

from esteq.cov.bootstrap import Bootstrap
from esteq.cov.cluster import Cluster
from esteq.cov.conley import Conley
from esteq.cov.hac import HAC, DriscollKraay
from esteq.cov.jackknife import Jackknife
from esteq.cov.replicates import Replicates
from esteq.cov.survey import Survey

__all__ = ["HAC", "Bootstrap", "Cluster", "Conley", "DriscollKraay", "Jackknife", "Replicates", "Survey"]
