"""The fitting procedure, and its cross-fitted estimate: each fold under the gate that the others give."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from veg_rl.errors import InputError
from veg_rl.gating.drift import Expected
from veg_rl.gating.fit.boosting import Booster
from veg_rl.gating.fit.candidates import choose, gainful_limit, loss_bound
from veg_rl.gating.fit.stops import AuditedRollout, Figures, Sweep, ended_at, paired_figures, random_stops
from veg_rl.gating.gate import CANDIDATE_NAMES, CLASSIFIERS, Candidate, Scorer
from veg_rl.matching import matches

Folds = Sequence[Sequence[AuditedRollout]]


@dataclass(frozen=True)
class Fit:
    scorers: dict[Candidate, Scorer]
    thresholds: dict[Candidate, float]  # of the candidates that can hold the budget
    chosen: Candidate | None
    dropped: dict[Candidate, str]  # why a classifier was not a candidate

    def stop(self, rollout: AuditedRollout, candidate: Candidate | None) -> int | None:
        """Where that candidate ends the rollout, if it does."""
        if candidate is None or candidate not in self.thresholds:
            return None
        return rollout.first(self.scorers[candidate].score, self.thresholds[candidate])


class Procedure:
    def __init__(self, folds: Folds, budget: float, seed: int) -> None:
        self._folds, self._budget = folds, budget
        stops = [
            (stop.situation.features, rollout.cluster, index, *labels)
            for index, fold in enumerate(folds)
            for rollout in fold
            for stop, *labels in zip(rollout.stops, rollout.labels, rollout.gains_nothing, strict=True)
            if stop.situation
        ]
        features, clusters, indices, *labels = zip(*stops, strict=True)
        self._boosters = {
            name: Booster(features, own, clusters, indices, seed)
            for name, own in zip(CLASSIFIERS, labels, strict=True)
        }

    def fit(self, without: int | None = None) -> Fit:
        """Fit the candidates and choose one, on every fold but `without`."""
        kept = [index for index in range(len(self._folds)) if index != without]
        rollouts = [rollout for index in kept for rollout in self._folds[index]]
        clusters = [rollout.cluster for rollout in rollouts]
        masses = [stop.belief.mass for rollout in rollouts for stop in rollout.stops if stop.belief]
        least_mass = float(np.quantile(masses or [1], 0.01)) / 2
        simple: tuple[Candidate, ...] = ("call_limit", "confidence")
        scorers = {name: Scorer(chosen=name, classifier=None, least_mass=least_mass) for name in simple}
        sweeps = {name: Sweep.of(rollouts, own.score) for name, own in scorers.items()}
        # Keeping the limit makes the candidates differ on few rollouts, so their comparison has little noise.
        limit = gainful_limit(sweeps["call_limit"], clusters, self._budget)
        unseen: dict[Candidate, list[float]] = {}
        dropped: dict[Candidate, str] = {}
        for name, booster in self._boosters.items():
            try:
                classifier, unseen[name] = booster.fit(frozenset(kept))
            except InputError as error:
                dropped[name] = str(error)
                continue
            scorers[name] = Scorer(
                chosen=name, classifier=classifier, least_mass=least_mass, most_calls=limit
            )
            sweeps[name] = Sweep.over(rollouts, _by_rollout(unseen[name], rollouts, scorers[name]))
        choice = choose(sweeps, clusters, self._budget)
        thresholds = dict(choice.thresholds)
        for name in unseen.keys() & thresholds:
            # It was set on other trees' scores, so it is put midway to the next of those, not at the edge.
            edge = thresholds[name]
            thresholds[name] = (edge + max((s for s in unseen[name] if s < edge), default=edge)) / 2
        return Fit(scorers, thresholds, choice.chosen, dropped)


def _by_rollout(
    probabilities: Sequence[float], rollouts: Sequence[AuditedRollout], scorer: Scorer
) -> list[list[float]]:
    """The scores that these probabilities give. There is one for each stop that has a situation, in order."""
    remaining = iter(probabilities)
    return [rollout.signals(lambda at: scorer.bounded(next(remaining), at)) for rollout in rollouts]


def cross_fitted(folds: Folds, fits: Sequence[Fit], seed: int) -> Figures:
    """`fits` has the fit that was made without each fold."""
    unseen = [(rollout, fit) for fold, fit in zip(folds, fits, strict=True) for rollout in fold]
    rollouts = [rollout for rollout, _ in unseen]

    def figures(stops: Sequence[int | None]) -> Figures:
        outcomes = [ended_at(rollout, stop) for rollout, stop in zip(rollouts, stops, strict=True)]
        paired = paired_figures(rollouts, outcomes, [ended_at(rollout, None) for rollout in rollouts])
        return {name: value for name, value in paired.items() if not name.startswith("tokens")}

    stops = [fit.stop(rollout, fit.chosen) for rollout, fit in unseen]
    gated = list(map(ended_at, rollouts, stops))
    changes = (ours.correct - rollout.correct for ours, rollout in zip(gated, rollouts, strict=True))
    others: dict[str, Sequence[int | None]] = {
        **{name: [fit.stop(rollout, name) for rollout, fit in unseen] for name in CANDIDATE_NAMES},
        "ceiling": [rollout.ceiling for rollout in rollouts],
        "random": random_stops(rollouts, sum(outcome.calls for outcome in gated), seed)[0],
    }
    images = len({rollout.photo.digest for rollout in rollouts})
    return {
        "fitted_images": images,
        "held_out_images": images,  # each of them once
        "folds": len(folds),
        "chosen_in_folds": dict(Counter(fit.chosen or "none" for fit in fits)),
        "loss_bound": loss_bound([rollout.cluster for rollout in rollouts], changes),
        **figures(stops),
        "rules": {name: figures(own) for name, own in others.items()},
        **_quality(unseen),
    }


def expected(folds: Folds, fits: Sequence[Fit]) -> Expected:
    """For the proxy's checks of drift. `fits` are as for `cross_fitted`."""
    disagreements, confidences = [], []
    for rollout, fit in ((own, fit) for fold, fit in zip(folds, fits, strict=True) for own in fold):
        if rollout.stops and (first := rollout.stops[0].belief):
            confidences.append((rollout.cluster, first.top))
        stop = fit.stop(rollout, fit.chosen)
        if stop is not None and rollout.answer and (belief := rollout.stops[stop].belief):
            disagreements.append((rollout.cluster, not matches(belief.answer, rollout.answer)))
    return Expected.of(disagreements, confidences)


def _quality(unseen: Sequence[tuple[AuditedRollout, Fit]]) -> Figures:
    """The classifier's AUC and Brier score, and the AUC of plain confidence for predicting a right answer."""
    from sklearn.metrics import roc_auc_score

    def auc(pairs: Sequence[tuple[bool, float]]) -> float | None:
        return float(roc_auc_score(*zip(*pairs, strict=True))) if len({a for a, _ in pairs}) == 2 else None

    scored = [
        (label, scorer.classifier.probability(stop.situation.features))
        for rollout, fit in unseen
        if (scorer := fit.scorers.get("classifier")) and scorer.classifier
        for stop, label in zip(rollout.stops, rollout.labels, strict=True)
        if stop.situation and label is not None
    ]
    confidences = [(s.right, s.belief.top) for rollout, _ in unseen for s in rollout.stops if s.belief]
    return {
        "auc": auc(scored),
        "brier": fmean((label - score) ** 2 for label, score in scored) if scored else None,
        "confidence_auc": auc(confidences),
    }
