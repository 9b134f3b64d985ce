"""The result of solving estimating equations."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from esteq.cov.base import Covariance
from esteq.cov.choose import choose, estimate
from esteq.inputs.params import Layout
from esteq.solve.root import Root


class Fit:
    def __init__(self, root: Root, layout: Layout, covariance: Covariance, model: Covariance | None = None):
        self._variance = estimate(covariance, root)
        self._root, self._layout, self._model = replace(root, sealed=True), layout, model
        self.names, self.params, self.route = root.names, root.params, root.system.route.name
        self.cov = root.basis @ self._variance.matrix @ root.basis.T
        self.se = np.sqrt(np.diag(self.cov))

    def with_cov(self, cov=None, *, cluster=None):
        return Fit(self._root, self._layout, choose(cov, cluster, self._model), self._model)
