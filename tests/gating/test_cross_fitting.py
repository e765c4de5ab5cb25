"""The folds, the choice among candidates, and the cross-fitted estimate, on simulated rollouts."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from simulated_rollouts import rollout_of, simulated

from veg_rl import InputError
from veg_rl.gating.features import Features
from veg_rl.gating.fit import training
from veg_rl.gating.fit.candidates import choose
from veg_rl.gating.fit.procedure import Procedure, cross_fitted
from veg_rl.gating.fit.stops import Sweep, ended_at, random_stops
from veg_rl.gating.fit.training import _rule, _split
from veg_rl.gating.gate import Rule, Split

SURE, UNSURE = (0.99, True), (0.4, False)


def alike(count, per_cluster=1):
    return [rollout_of(n, [UNSURE, SURE, SURE], True, f"shop {n // per_cluster}") for n in range(count)]


# Folds.


@pytest.mark.parametrize(("budget", "count"), [(0.1, 5), (0.066, 6), (0.061, 10)])
def test_folds_keep_clusters_whole_and_are_as_many_as_the_budget_needs(budget, count):
    folds = _split(alike(240, per_cluster=4), budget, 0)
    clusters = [{rollout.cluster for rollout in fold} for fold in folds]
    assert [len(own) for own in clusters] == [60 // count] * count and len(set().union(*clusters)) == 60
    assert sum(map(len, folds)) == 240 and folds != _split(alike(240, per_cluster=4), budget, 1)


def test_the_budget_that_it_offers_is_the_smallest_that_gives_a_gate():
    with pytest.raises(
        InputError, match=r"too few clusters: .* needs 62, .* have 60, which allow --budget 0\.061"
    ):
        _rule(alike(240, per_cluster=4), 0.06, 0)
    assert _rule(alike(240, per_cluster=4), 0.061, 0).figures["calls_saved"] == 0.5
    with pytest.raises(InputError, match="any budget needs 30, and the audits have 29"):
        _rule(alike(29), 0.9, 0)


def test_nothing_in_a_fold_reaches_the_fit_that_is_measured_on_it():
    folds = _split(simulated("hard", 250, 0), 0.1, 0)
    changed = [simulated("easy", 80, 1), *folds[1:]]
    ours, theirs = Procedure(folds, 0.1, 0), Procedure(changed, 0.1, 0)
    assert ours.fit() != theirs.fit()  # first, since the fits share trees
    assert ours.fit(without=0) == theirs.fit(without=0) and "classifier" in ours.fit(without=0).thresholds


def test_a_loss_that_only_one_fold_holds_is_in_the_estimate():
    """A fit that sees the fooled rollouts does not trust confidence. The one that does not loses them all."""
    knows = [rollout_of(f"k{n}", [SURE, SURE], True) for n in range(100)]
    fooled = [rollout_of(f"f{n}", [(0.99, False), SURE], True) for n in range(25)]
    folds = [fooled, *(knows[start::4] for start in range(4))]
    procedure = Procedure(folds, 0.05, 0)
    figures = cross_fitted(folds, [procedure.fit(without=index) for index in range(5)], 0)
    assert (figures["acc_change"], figures["calls_saved"], figures["rescues_lost"]) == approx((-0.2, 0.2, 25))
    assert figures["chosen_in_folds"] == {"call_limit": 1, "none": 4}


# Candidates.


def sweep(*rows):
    """Of 1,000 rollouts: 800 are right, and each makes 2 calls. A row is the number right, and the calls."""
    rows, names = [(800, 2000), *rows], np.arange(1000)
    correct = np.array([names < right for right, _ in rows], np.int8)
    calls = np.array([(calls + names) // 1000 for _, calls in rows])
    return Sweep(np.array([np.inf, *range(len(rows) - 1, 0, -1)]), correct, calls)


@pytest.mark.parametrize(
    ("limit", "confidence", "classifier", "chosen", "threshold"),
    [
        ([(800, 1500)], [(800, 1500)], [(800, 1499)], "call_limit", 1),
        ([(800, 1500)], [(800, 1000)], [(800, 999)], "confidence", 1),
        ([(800, 1500)], [(800, 1000)], [(800, 900)], "classifier", 1),
        ([(800, 1500)], [(800, 1000)], [(830, 999)], "classifier", 1),  # as cheap, and more accurate
        ([(700, 500)], [(800, 1900), (700, 600), (800, 500)], [(700, 0)], "confidence", 3),
        # The limit gains 5 points, which no other candidate may spend.
        ([(850, 1900)], [(800, 1000)], [(800, 2000), (845, 1500), (800, 900)], "classifier", 2),
        ([(850, 2000)], [(800, 1000)], [(810, 900)], "call_limit", 1),
        ([(800, 2000)], [(700, 1000)], [(700, 900)], None, None),
    ],
)
def test_the_simplest_candidate_that_does_as_well_is_kept(limit, confidence, classifier, chosen, threshold):
    sweeps = {"call_limit": sweep(*limit), "confidence": sweep(*confidence), "classifier": sweep(*classifier)}
    choice = choose(sweeps, list(map(str, range(1000))), 0.02)
    assert (choice.chosen, choice.thresholds.get(chosen)) == (chosen, threshold)


@pytest.mark.parametrize(("runs_out", "most_calls"), [(True, 2), (False, None)])
def test_the_classifier_keeps_a_call_limit_that_raises_accuracy(runs_out, most_calls):
    """All need two calls or one. A sure prior is wrong, which defeats a threshold on confidence."""
    quick = [rollout_of(f"q{n}", [(0.99, False), SURE, SURE, SURE], True) for n in range(100)]
    slow = [rollout_of(f"s{n}", [UNSURE, UNSURE, SURE, SURE], n < 50 or not runs_out) for n in range(100)]
    rule = _rule(quick + slow, 0.05, 0)
    assert (rule.chosen, rule.call_limit, rule.most_calls) == ("classifier", 2, most_calls)
    assert (rule.figures["calls_saved"], rule.figures["acc_change"]) == approx((0.5, runs_out / 4))
    assert (rule.score(slow[0].stops[3].situation) == 1) == runs_out


def test_a_model_that_is_unsure_and_would_gain_nothing_from_a_crop_answers_too():
    """Those that a crop helps are more confident than the hopeless, and less than those that know."""
    kinds = [([SURE, SURE], True), ([(0.6, False), SURE], True), ([(0.3, False), (0.3, False)], False)]
    rule = _rule([rollout_of(n, *kinds[n % 3]) for n in range(300)], 0.02, 0)
    saved = {
        name: rule.figures["rules"][name]["calls_saved"] for name in ("confidence", "classifier", "gain")
    }
    assert saved == approx({"confidence": 1 / 3, "classifier": 1 / 3, "gain": 2 / 3})
    assert (rule.chosen, rule.figures["calls_saved"], rule.figures["acc_change"]) == (
        "gain",
        approx(2 / 3),
        0,
    )
    assert Rule.model_validate_json(rule.model_dump_json()) == rule


def test_with_no_useful_candidate_it_says_why_there_is_no_classifier():
    needy = [rollout_of(n, [(0.9, False)], True, calls=1) for n in range(40)]
    with pytest.raises(InputError, match=r"no candidate saves a call .* 0 images or clusters .* `answer`"):
        _rule(needy, 0.2, 0)


# The ceiling and the floor.


def test_the_ceiling_counts_no_lucky_guess_and_the_floor_knows_nothing():
    lucky = rollout_of("x", [(0.3, True), (0.99, False), SURE, SURE], True)
    assert (lucky.ceiling, lucky.oracle, replace(lucky, stops=lucky.stops[:2]).ceiling) == (2, 0, None)
    # With probability p at each turn, it makes (1 - p) + (1 - p)^2 calls and is wrong with probability p.
    rollouts = alike(2000)
    outcomes = list(map(ended_at, rollouts, random_stops(rollouts, 1500, 0)[0]))
    assert np.mean([(o.calls, o.correct) for o in outcomes], axis=0) == approx((0.75, 0.5), abs=0.025)


# Coverage.


class Population:
    """Rollouts from which audits are drawn, so that any rule's true change in accuracy is known."""

    def __init__(self, world):
        self.rollouts = simulated(world, 10_000, 0)
        stops = [(row, stop) for row, rollout in enumerate(self.rollouts) for stop in rollout.stops]
        self.rows = np.array([row for row, _ in stops])
        self.changes = np.array([stop.right - self.rollouts[row].correct for row, stop in stops])
        columns = np.array([stop.situation.features for _, stop in stops]).T
        self.features = dict(zip(Features._fields, columns, strict=True))

    def audit(self, images, rng):
        drawn = enumerate(rng.choices(self.rollouts, k=images))
        return [replace(r, photo=replace(r.photo, digest=str(n)), cluster=str(n)) for n, r in drawn]

    def change(self, fit):
        if fit.chosen is None:
            return 0
        if classifier := fit.scorers[fit.chosen].classifier:
            scores = 1 / (1 + np.exp(-classifier.intercept - sum(map(self._leaves, classifier.trees))))
        else:
            scores = self.features["calls" if fit.chosen == "call_limit" else "top"]
        if (most := fit.scorers[fit.chosen].most_calls) is not None:
            scores = np.where(self.features["calls"] >= most, 1, scores)
        stopped = np.flatnonzero(scores >= fit.thresholds[fit.chosen])
        _, first = np.unique(self.rows[stopped], return_index=True)
        return self.changes[stopped[first]].sum() / len(self.rollouts)

    def _leaves(self, node):
        if not isinstance(node, Split):
            return node
        return np.where(
            self.features[node.feature] <= node.at, self._leaves(node.low), self._leaves(node.high)
        )


@pytest.mark.slow
def test_with_191_images_the_cross_fitted_interval_covers_the_true_loss(monkeypatch):
    def spy(folds, fits, seed):
        seen[:] = folds, fits
        return cross_fitted(folds, fits, seed)

    monkeypatch.setattr(training, "cross_fitted", spy)
    monkeypatch.setattr("veg_rl.audit.figures.stats._DRAWS", 100)  # the interval of accuracy is no bootstrap
    seen, covered, trials, budget = [], 0, 100, 0.05
    for world in ("easy", "hard"):
        population, rng, counts, rows = Population(world), random.Random(0), Counter(), []
        for trial in range(trials):
            rule = _rule(population.audit(191, rng), budget, trial)
            folds, fits = seen
            truth = np.average([population.change(fit) for fit in fits], weights=list(map(len, folds)))
            own = {"scorers": {rule.chosen: rule}, "thresholds": {rule.chosen: rule.threshold}}
            final = population.change(replace(fits[0], chosen=rule.chosen, **own))
            low, high = rule.figures["acc_change_ci"]
            counts.update({"covered": int(low <= truth <= high), "final covered": int(low <= final <= high)})
            counts.update({"over budget": int(final < -budget), rule.chosen: 1})
            rows.append((rule.figures["acc_change"], truth, final, high - low, rule.figures["calls_saved"]))
        print(
            world, dict(counts), "mean estimate, truth, final, width, saved:", np.mean(rows, axis=0).round(4)
        )
        assert counts["over budget"] <= 0.05 * trials
        covered += counts["covered"]
    assert covered >= 0.92 * 2 * trials
