"""Fits the classifier on some of the folds, with a score for each stop from trees that never saw it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veg_rl.errors import InputError
from veg_rl.gating.features import Features
from veg_rl.gating.gate import Classifier, Split

_TREES = {"n_estimators": 30, "max_depth": 3, "learning_rate": 0.3, "min_samples_leaf": 20}
_LEAST_OF_A_LABEL = 20  # clusters
_LEAST_Z = 3  # standard errors by which its ranking must beat chance


class Booster:
    """Each argument has a value for each stop. A stop with no label is scored, and is not learnt from."""

    def __init__(
        self,
        features: Sequence[Features],
        labels: Sequence[bool | None],
        clusters: Sequence[str],
        folds: Sequence[int],
        seed: int,
    ) -> None:
        self._x, self._y = np.array(features, float), np.array([bool(label) for label in labels])
        self._labelled = np.array([label is not None for label in labels])
        self._clusters, self._folds, self._seed = np.array(clusters), np.array(folds), seed
        # The trees without folds i and j score j for the fit without i, and i for the fit without j.
        self._fitted: dict[frozenset[int], Any] = {}

    def fit(self, folds: frozenset[int]) -> tuple[Classifier, list[float]]:
        """A classifier from these folds alone, and the out-of-fold probability of each of their stops.

        Raises `InputError` if they cannot support one.
        """
        from sklearn.linear_model import LogisticRegression
        from sklearn.metrics import roc_auc_score

        inside = np.isin(self._folds, list(folds))
        taught = inside & self._labelled
        yes, no = (self._count(taught, label) for label in (True, False))
        unseen = np.zeros((len(self._x), 1))
        for fold in folds.intersection(self._folds.tolist()):
            own = self._folds == fold
            unseen[own, 0] = self._trees(folds - {fold}).decision_function(self._x[own])
        # The Mann-Whitney standard error counts clusters, not stops.
        auc = roc_auc_score(self._y[taught], unseen[taught, 0])
        if auc < 0.5 + _LEAST_Z * math.sqrt((yes + no + 1) / (12 * yes * no)):
            raise InputError(
                f"its features do not tell when to answer (AUC {auc:.2f}), so it would fit noise"
            )
        platt, boosted = LogisticRegression().fit(unseen[taught], self._y[taught]), self._trees(folds)
        scale = boosted.learning_rate * platt.coef_.item()
        trees = tuple(_exported(tree.tree_, 0, scale) for (tree,) in boosted.estimators_)
        classifier = Classifier(intercept=platt.intercept_.item(), trees=trees)
        return classifier, platt.predict_proba(unseen[inside])[:, 1].tolist()

    def _count(self, taught: Any, label: bool) -> int:
        if (count := len(set(self._clusters[taught & (self._y == label)]))) < _LEAST_OF_A_LABEL:
            raise InputError(
                f"{count} images or clusters have a point labelled `{'answer' if label else 'go on'}`, "
                f"and it needs at least {_LEAST_OF_A_LABEL}"
            )
        return count

    def _trees(self, folds: frozenset[int]) -> Any:
        from sklearn.ensemble import GradientBoostingClassifier

        if folds not in self._fitted:
            taught = np.isin(self._folds, list(folds)) & self._labelled
            if len(set(self._y[taught])) < 2:
                raise InputError("one of its two labels occurs in a single fold")
            boosted = GradientBoostingClassifier(init="zero", random_state=self._seed % 2**32, **_TREES)
            self._fitted[folds] = boosted.fit(self._x[taught], self._y[taught])
        return self._fitted[folds]


def _exported(tree: Any, node: int, scale: float) -> float | Split:
    low, high = tree.children_left[node], tree.children_right[node]
    if low == high:
        return float(scale * tree.value[node].item())
    feature, at = Features._fields[tree.feature[node]], float(tree.threshold[node])
    return Split(feature=feature, at=at, low=_exported(tree, low, scale), high=_exported(tree, high, scale))
