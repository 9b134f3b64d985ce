"""The result of joining steps: an estimate that can take another covariance, join others and be pickled."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.combine.plans import Request, kept_plans
from esteq.combine.sources import Source, source_of, variance_of
from esteq.combine.steps import Given, Step, Token, earlier_marks, known_step, places_of, step_of
from esteq.cov.base import Covariance
from esteq.data.arrays import read_only
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, to_directions
from esteq.influence.joint import block_diagonal
from esteq.results.derived.drift import Drift
from esteq.results.edited import up_to_date
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit, Unavailable
from esteq.results.hypotheses.confidence_sets import confidence_set
from esteq.results.influence_values import scaled_for
from esteq.results.kinds.sampled import Sampled, loaded_covariance, stored_covariance
from esteq.results.tables.statistics import to_store
from esteq.results.variances import variance_from_plain


def joined_drift(steps: Sequence[Step], moves: Array, settled: Array) -> Drift | None:
    """From the moves along every step's undetermined directions. `Joined` adds the spread."""
    if not (drifts := [step.drift for step in steps if step.drift is not None]):
        return None
    causes = tuple(cause for drift in drifts for cause in drift.causes)
    return Drift(moves, causes, np.concatenate([drift.infinite for drift in drifts]), np.zeros(0), settled)


class Joined(Estimate, kind="Joined"):
    """Estimates whose contrasts are in the directions of several steps, end to end."""

    _steps: tuple[Step, ...] = ()  # none until it is revived, if it comes from a pickle
    _sources: Sequence[Source]
    _members: Mapping[str, Sequence[Token]]  # the steps that each key of a dict of columns is for
    _own: Token = None  # the step that was given the others, if there is one
    _recipe_is_lost = False  # whether some estimates are functions of the steps' that a pickle did not keep
    _pickled: dict[str, Any] | None = None

    @property
    def _origin(self) -> Self:
        return self

    @property
    def _residual_df(self) -> Any:
        """Each step has its own, or that of a step that it was given if that is less."""
        each: dict[Token, int] = {}
        for step in self._steps:
            own = 0 if step.known is not None else np.min(step.origin._residual_df)
            earlier = [each.get(token, 0) for token in (step.given.tangents if step.given else ())]
            each[step.token] = min(filter(None, [own, *earlier]), default=0)
        return np.repeat(list(each.values()), [step.k for step in self._steps]) if each else self._stored_df

    def _estimated(self, cov: Any, cluster: Any, withhold: bool, keep: bool) -> Self:
        """With `keep`, and neither keyword, each step keeps its covariance."""
        self._require_no_later_design(cov)
        fitted = [step for step in self._steps if step.known is None]
        cov, cluster = up_to_date([pair for step in fitted for pair in step.sampled.inputs], cov, cluster)
        request = Request(fitted, cov, cluster, self._members, self._own)
        plans = kept_plans(fitted) if keep and cov is None and cluster is None else request.plans()
        sources = [source_of(plan, withhold) for plan in plans]
        sources += [Source([step], step.known) for step in self._steps if step.known is not None]
        after = {step.token: step for source in sources for step in source.steps}
        steps = tuple(after[step.token] for step in self._steps)
        errors = replace(variance_of(steps, sources, withhold), rests_on=earlier_marks(steps))
        errors = replace(errors, shifts=None) if self._recipe_is_lost else errors
        drift = self._drift and replace(self._drift, spread=np.sqrt(abs(errors.matrix.diagonal())))
        result = self._replace(_steps=steps, _sources=sources, _errors=errors, _drift=drift, _replicates=None)
        return result._replace(params=result._reported())

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Self:
        """The same estimates with another covariance, as in `Fit.with_cov`. Nothing is fitted again.

        A column is a name in the fits' frames, values that line up with one fit, or a dict of either by key.
        """
        return self._revived()._estimated(cov, cluster, withhold, keep=not withhold)

    def __getitem__(self, key: Any) -> Estimate:
        """As for any estimate. A whole member has the names that it had before it was joined."""
        some = super().__getitem__(key)
        is_member = isinstance(key, str) and any(part.path[0] == key for part in self._layout.parts)
        if is_member and not isinstance(self, Fit):
            return some._replace(_labels=[name.removeprefix(f"{key}.") for name in some.names])
        return some

    @property
    def _source(self) -> Source:
        source, *others = self._revived()._sources
        if others or source.influence is None:
            raise Unshared(
                "These estimates rest on independent samples, or on a known covariance, so they have no one set of "
                "influence values."
            )
        return source

    wild_test = Fit.wild_test

    @checks_keywords
    def confidence_set(
        self,
        name: Any,
        level: float = 0.95,
        test: str = "score",
        *,
        draws: int = 9999,
        seed: Any = 0,
        weights: str = "rademacher",
    ) -> Array:
        """`Fit.confidence_set`. A member's own parameter, by name, has that fit's set under the stack's covariance."""
        if test == "score" and (found := self._under_null()._own_parameter(name)):
            return found[0].confidence_set(found[1], level, test)
        return confidence_set(self, name, level, test, draws, seed, weights)

    def _own_parameter(self, name: Any) -> tuple[Fit, int] | None:
        """The fit and the position of the parameter that a name stands for, unless that fit rests on others."""
        if not (isinstance(name, str) and name in self.names) or self._variance.replicates is not None:
            return None
        place = self.names.index(name)
        for step in (step for source in self._sources for step in source.steps if source.spares(step)):
            own, fit = places_of([step], self._steps), step.origin
            is_alone = step.given is None and not np.delete(self._contrast[place], own).any()
            if not (is_alone and isinstance(fit, Fit) and self._working.is_identity[place]):
                continue
            is_same = (fit._point == self._point[place]) & (fit._contrast == self._contrast[place, own]).all(
                axis=1
            )
            if is_same.any() and (fit := fit.with_cov(step.covariance))._variance.replicates is None:
                return fit, int(is_same.argmax())
        return None

    def _under_null(self) -> Self:
        return self._revived()

    def _independent(self) -> list[tuple[Array, Influence | None, Covariance | None, Covariance | None]]:
        """For each source: the places of its directions, its influence and covariance, and any dependence."""
        found = []
        for steps, _, influence, covariance in self._sources:
            tokens = {step.token for step in steps}
            if any(step.given and not tokens >= step.given.tangents.keys() for step in steps):
                raise CovarianceError(
                    "This test needs the equations of every step together, but one was given an estimate from other "
                    "units, or one known only by its covariance. Use wald or conf_int."
                )
            declared = covariance if covariance and covariance.declares_dependence else None
            found.append((places_of(steps, self._steps), influence, covariance, declared))
        return found

    @property
    def _influence(self) -> Influence:
        return self._source.influence  # type: ignore[return-value]

    @property
    def _covariance(self) -> Covariance:
        return self._source.covariance  # type: ignore[return-value]

    @property
    def _declared(self) -> Covariance | None:
        return self._covariance if self._covariance.declares_dependence else None

    @property
    def nobs(self) -> int:
        """The number of observations in any of the fits, counting once those that several share."""
        if self._pickled:
            return int(self._pickled["nobs"])
        return sum(source.influence.data.nobs for source in self._sources if source.influence is not None)

    replicates = Estimate.replicates  # and not those of a `Fit`, which are its root's

    @cached_property
    def influence(self) -> Array:
        """The influence function, with a row for each row of any of the fits, scaled as `Fit.influence` is."""
        current = self._revived()
        influence = current._influence
        matrix = influence.data.nobs * current._tangents[:, : influence.k] @ influence.inverse
        matrix[np.isnan(self.params)] = np.nan
        return scaled_for(read_only(influence.scores.gather() @ matrix.T), influence.data)

    def _counts(self) -> list[tuple[str, str]]:
        fitted = [step for step in self._steps if step.known is None]
        each = ", ".join(f"{step.name} {step.influence.data.nobs:,}" for step in fitted)
        return [("Observations", f"{self.nobs:,} in all: {each}")] if fitted else []

    def _facts(self) -> list[tuple[str, str]]:
        return list(self._pickled["facts"]) if self._pickled else [*self._counts(), self._covariance_fact()]

    # Pickles. The numbers load at once, and the fits are revived when another covariance or a stack needs them.

    def _plain(self) -> dict[str, Any]:
        if self._pickled:
            return self._pickled
        place = {step.token: number for number, step in enumerate(self._steps)}
        steps = [_stored_step(step, place) for step in self._steps]
        return Estimate._plain(self) | {
            "nobs": self.nobs,
            "facts": self._facts(),
            "statistics": to_store(self),
            "steps": pickle.dumps(steps),
            "members": {key: [place[token] for token in tokens] for key, tokens in self._members.items()},
            "own": place.get(self._own),
            "linear": self._recipe is None and not self._recipe_is_lost,
        }

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        return cls._of(**Estimate._from_plain(plain)._stored(), _pickled=plain)

    def _revived(self) -> Self:
        return self._from_steps if self._pickled else self

    @cached_property
    def _from_steps(self) -> Self:
        plain, steps, turns = self._pickled, list[Step](), list[Array]()
        assert plain is not None
        for stored in pickle.loads(plain["steps"]):
            step, turn = _loaded_step(stored, steps, turns)
            steps.append(step)
            turns.append(turn)
        tokens = [step.token for step in steps]
        current = self._replace(
            _pickled=None,
            _steps=tuple(steps),
            _contrast=self._contrast @ block_diagonal(turns),
            _members={key: [tokens[place] for place in places] for key, places in plain["members"].items()},
            _own=None if plain["own"] is None else tokens[plain["own"]],
            _recipe_is_lost=not plain["linear"],
        )
        return current._estimated(None, None, self._variance.withhold, keep=True)


class Unshared(CovarianceError, Unavailable):
    """Joined estimates have no common rows. It is an AttributeError so that `hasattr` answers."""


def _stored_step(step: Step, place: Mapping[Token, int]) -> dict[str, Any]:
    stored: dict[str, Any] = {"name": step.name, "drift": step.drift and step.drift.plain()}
    if step.known is not None:
        return stored | {"known": step.known.plain()}
    if given := step.given:
        tangents = {place[token]: matrix for token, matrix in given.tangents.items()}
        sources = [at and (place[at[0]], at[1]) for at in given.sources]
        stored["given"] = tuple(given._replace(tangents=tangents, sources=sources))
    is_own = step.covariance is step.origin._covariance
    return stored | {
        "origin": step.origin,
        "basis": step.influence.basis,
        "covariances": () if is_own else tuple(map(stored_covariance, (step.covariance, step.declared))),
        "sampled": step.sampled.plain(),  # its own pickle may not know the rows that it dropped
        # Pickled together, steps that shared a marker, such as their group, share its copy.
        "pairing": {key: getattr(step, key) for key in ("group", "rows", "units", "by_label", "labels")},
    }


def _loaded_step(
    stored: dict[str, Any], earlier: Sequence[Step], turns: Sequence[Array]
) -> tuple[Step, Array]:
    """The step, and the matrix that takes a contrast in its stored directions to those that it has now."""
    if "known" in stored:
        drift = stored["drift"] and Drift(**stored["drift"])
        step = known_step(stored["name"], variance_from_plain(stored["known"]), drift)
        return step, np.eye(step.k)
    origin = stored["origin"]
    basis = origin._influence.basis
    is_same = np.array_equal(basis, stored["basis"])
    turn = np.eye(basis.shape[1]) if is_same else to_directions(stored["basis"]) @ basis
    if not np.array_equal(basis[: len(origin.params)], origin._contrast):
        origin = origin.with_cov(origin._covariance, withhold=False)
    step, before = step_of(stored["name"], origin), Sampled.from_plain(stored["sampled"])
    sampled = replace(step.sampled, given=before.given, kept=before.kept)
    step = replace(step, sampled=sampled, **stored["pairing"])
    if stored["covariances"]:
        covariance, declared = map(loaded_covariance, stored["covariances"])
        step = replace(step, covariance=covariance, declared=declared)
    if "given" in stored:
        given = Given(*stored["given"])
        given = given._replace(
            slopes=np.linalg.solve(turn, given.slopes),
            tangents={
                earlier[place].token: matrix @ turns[place] for place, matrix in given.tangents.items()
            },
            sources=[at and (earlier[at[0]].token, at[1]) for at in given.sources],
        )
        step = replace(step, given=given)
    return step, turn
