"""Working models that are scikit-learn's learners, cross-fitted as in Chernozhukov et al. (2018).

Each row's predictions come from learners that saw neither it nor its cluster. The augmented equations are
then insensitive to the learners' errors, so the predictions count as known.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from esteq._extras import require
from esteq._types import Array
from esteq.data.groups import compact
from esteq.errors import InputError
from esteq.models.columns import dense_design
from esteq.models.inputs.grouping import Grouping, indicators
from esteq.models.least_squares import constant_column
from esteq.models.treatment.study import Study
from esteq.models.treatment.working import counterfactual_designs


def splits(folds: Array, clusters: Array) -> bool:
    """Whether some cluster lies in more than one fold. A row that does not count has the fold -1."""
    counted = folds >= 0
    return bool(compact(clusters[counted]).differs_within(folds[counted]).any())


def folds_of(study: Study, folds: Any, seed: int) -> Array:
    """Each row's fold: those given, or whole clusters dealt out at random, evenly among the arms."""
    sample, counted = study.sample, study.sample.mass > 0
    clusters = sample.cluster_codes(sample.covariance)
    if "folds" in sample.columns:
        codes = Grouping.of(sample, {"folds": sample.columns["folds"]}).codes
    elif not (isinstance(folds, Integral) and int(folds) >= 2):
        raise InputError(f"folds is a whole number of 2 or more, or a label for each row; got {folds!r}.")
    else:
        units = clusters[0] if clusters else np.arange(sample.rows.n)
        _, first, unit = np.unique(units[counted], return_index=True, return_inverse=True)
        shuffled = np.random.default_rng(seed).permutation(len(first))
        order = np.lexsort([shuffled, study.arms.codes[counted][first]])
        codes = np.zeros(sample.rows.n, int)
        codes[counted] = (np.argsort(order) % int(folds))[unit]
    codes = np.where(counted, codes, -1)
    if any(splits(codes, column) for column in clusters):
        raise InputError(
            "Cross-fitting must keep each cluster in one fold, which these folds, or clusters in several "
            "dimensions, do not allow. Give folds= that hold whole clusters."
        )
    return codes


@dataclass(frozen=True, eq=False)
class CrossFitting:
    study: Study
    folds: Array
    seed: int

    def propensities(self, learner: Any) -> Array:
        """(rows, arms)."""
        study, W = self.study, self._features(self.study.sample.designs["propensity"].X)
        return self._predict(learner, "propensity", W, study.arms.codes, True, [W], len(study.arms.values))[0]

    def chance_of_an_outcome(self, learner: Any) -> Array:
        C = self._features(self.study.sample.designs["censoring"].X)
        assert self.study.observed is not None
        return self._predict(learner, "censoring", C, self.study.observed.astype(int), True, [C], 2)[0][:, 1]

    def outcomes(self, learner: Any) -> Array:
        """(rows, arms): from one model if the formula names the treatment, and otherwise one for each arm."""
        study, y = self.study, self.study.sample.y
        X, seen = self._features(study.sample.X), True if study.observed is None else study.observed == 1
        classes = 2 if require("sklearn.base", "learn").is_classifier(learner) else None
        if classes and not np.isin(y, (0, 1)).all():
            raise InputError(f"outcome_model is a classifier, {learner!r}, but the outcome is not 0 or 1.")
        if (worlds := counterfactual_designs(study)) is not None:
            worlds = [self._features(world, like=study.sample.X) for world in worlds]
            found = self._predict(learner, "outcome", X, y, seen, worlds, classes)
        else:
            in_arm = (seen & (arm == 1) for arm in study.assigned.T)
            found = [self._predict(learner, "outcome", X, y, rows, [X], classes)[0] for rows in in_arm]
        return np.column_stack([predictions[:, -1] for predictions in found])

    def _features(self, X: Any, like: Any = None) -> Array:
        """A design without its intercept, and with the groups' indicators."""
        constant, groups = constant_column(X if like is None else like), self.study.groups
        X = dense_design(X)
        if constant and X.shape[1] > 1:
            X = np.delete(X, constant[0], axis=1)
        return np.hstack([X, indicators(groups.codes, groups.size)[:, 1:]])

    def _predict(
        self, learner: Any, role: str, X: Array, y: Array, usable: Any, at: list[Array], classes: int | None
    ) -> list[Array]:
        """For each design in `at`, a column of predictions, or of probabilities for each of so many classes."""
        if classes and not hasattr(learner, "predict_proba"):
            raise InputError(
                f"The {role} model, {learner!r}, gives no probabilities: it has no predict_proba. "
                "Use a classifier that does, or wrap this one in CalibratedClassifierCV."
            )
        found = [np.full((len(X), classes or 1), 1 / (classes or 1)) for _ in at]
        for fold in np.unique(self.folds[self.folds >= 0]):
            held, train = self.folds == fold, (self.folds >= 0) & (self.folds != fold) & usable
            if len(np.unique(y[train])) < (classes or 1):
                raise InputError(
                    f"Outside one of the folds, the {role} model has no rows of some arm or outcome to learn from. "
                    "Use more folds, or a parametric model."
                )
            fitted = self._fitted(learner, role, X[train], y[train], train)
            for predictions, rows in zip(found, at, strict=True):
                own = fitted.predict_proba(rows[held]) if classes else fitted.predict(rows[held])
                predictions[held] = own.reshape(held.sum(), -1)
        return found

    def _fitted(self, learner: Any, role: str, X: Array, y: Array, train: Array) -> Any:
        """A copy of the learner, seeded wherever it is not, so that the fit can be repeated."""
        learner, sample = require("sklearn.base", "learn").clone(learner), self.study.sample
        unseeded = [
            key for key, value in learner.get_params().items() if "random_state" in key and value is None
        ]
        learner.set_params(**dict.fromkeys(unseeded, self.seed))
        counts = sample.mass[train]
        if (counts == 1).all():
            return learner.fit(X, y)
        weights = sample.weights_and_freq[0][train]
        steps = getattr(learner, "steps", None)  # a pipeline passes it on to its last step
        if not require("sklearn.utils.validation", "learn").has_fit_parameter(
            steps[-1][1] if steps else learner, "sample_weight"
        ):
            raise InputError(
                f"The {role} model, {learner!r}, takes no sample_weight, so it cannot follow weights or freq."
            )
        keyword = f"{steps[-1][0]}__sample_weight" if steps else "sample_weight"
        return learner.fit(X, y, **{keyword: counts / weights.mean()})


def plain_learner(*, classifies: bool) -> Any:
    """Least squares or logistic regression without a penalty, for a model that was given no learner."""
    linear = require("sklearn.linear_model", "learn")
    if not classifies:
        return linear.LinearRegression()
    scale = require("sklearn.preprocessing", "learn").StandardScaler()
    return require("sklearn.pipeline", "learn").make_pipeline(
        scale, linear.LogisticRegression(C=np.inf, max_iter=1000)
    )
