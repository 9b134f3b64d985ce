"""Covariances that take arguments. The others are chosen by name, as in `cov="HC3"`.

Inside, choose.py is the way in. It turns the keywords into a `Covariance` (base.py), which makes a `Variance`
(variance.py) of an `Influence`, and has estimability.py mark what that cannot tell.
"""

from esteq.cov.bootstrap import Bootstrap
from esteq.cov.cluster import Cluster
from esteq.cov.conley import Conley
from esteq.cov.hac import HAC, DriscollKraay
from esteq.cov.jackknife import Jackknife
from esteq.cov.replicates import Replicates
from esteq.cov.survey import Survey

__all__ = ["HAC", "Bootstrap", "Cluster", "Conley", "DriscollKraay", "Jackknife", "Replicates", "Survey"]
