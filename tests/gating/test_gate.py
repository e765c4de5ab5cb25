"""The gate's features, labels, threshold, file and training, against truth known in advance."""

import json
import math
import random
import shutil
from dataclasses import is_dataclass, replace
from typing import get_args, get_type_hints

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import beta
from scouts import DIALECT, MIX, NEEDED, Scout, audited, trained
from scripted import QUESTION
from simulated_rollouts import rollout_of
from sklearn.ensemble import GradientBoostingClassifier

from veg_rl import InputError
from veg_rl.audit import Thresholds
from veg_rl.audit.levels.probe import Counterfactual, Evidence
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.store.folder import Run
from veg_rl.data import load_samples
from veg_rl.gating import Gate, smallest_budget, train_gate
from veg_rl.gating.features import Belief, Features, Situation
from veg_rl.gating.fit import boosting
from veg_rl.gating.fit.candidates import clusters_needed, loss_bound, within_budget
from veg_rl.gating.fit.stops import AuditedRollout, Sweep, by_confidence, ended_at
from veg_rl.gating.gate import Classifier, same_model
from veg_rl.gating.hook import GateHook
from veg_rl.images import Box, Size
from veg_rl.nouns import Call, Ending, Group, Reading, Sample, Trajectory, Turn


def reading(*probabilities):
    return Reading(tuple(map(math.log, probabilities)))


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("gate"))


# Features.


def test_features_by_hand():
    beliefs = [Belief.of_letters(DIALECT, each) for each in (reading(0.25, 0.15), reading(0.1, 0.4))]
    boxes = Box(0, 0, 10, 10), Box(50, 50, 60, 60), Box(5, 0, 25, 10)
    calls = [*(Call(turn, box) for turn, box in enumerate(boxes)), Call(3, error="malformed")]
    features = Situation.of(DIALECT, Size(400, 100), calls, beliefs).features
    assert features == approx(
        Features(0.8, math.log(4), 0.72193, 0.175, math.log(4 / (5 / 3)), -0.23251, 1, 4, 0.25, 64 * 16),
        abs=1e-5,
    )
    assert (beliefs[1].text, beliefs[1].mass) == ("B</answer>", approx(0.5))
    assert Situation.of(DIALECT, Size(400, 100), [], beliefs[:1]).features[3:9] == (0,) * 6
    assert Situation.of(DIALECT, Size(400, 100), calls, [None, beliefs[1]]) is None


def test_no_type_that_the_gate_sees_can_hold_a_gold_answer():
    def reachable(kind):
        inner = get_type_hints(kind).values() if is_dataclass(kind) else get_args(kind)
        return {kind}.union(*map(reachable, inner))

    assert Belief in reachable(Situation) & reachable(GateHook) and Reading in reachable(Diagnosis)
    assert not {Sample, Reading, Evidence, Diagnosis} & (reachable(Situation) | reachable(GateHook))
    with pytest.raises(TypeError, match="gold"):
        Belief.of_letters(DIALECT, reading(0.9))


@pytest.mark.parametrize("free_text", [False, True])
def test_another_gold_answer_changes_labels_and_no_feature(free_text, tmp_path):
    def cases(run):
        return [
            AuditedRollout.of(record.diagnosis(Thresholds()), DIALECT) for record in Run.open(run).records
        ]

    true = cases(audited(tmp_path / "a", MIX, free_text=free_text))
    with pytest.MonkeyPatch.context() as patch:
        other = "south" if free_text else "B"
        patch.setattr(
            "scouts.load_samples", lambda path: [replace(s, answer=other) for s in load_samples(path)]
        )
        false = cases(audited(tmp_path / "b", MIX, free_text=free_text))
    for one, other in zip(true, false, strict=True):
        assert all(stop.situation for stop in one.stops) and one.labels != other.labels
        assert [stop.situation for stop in one.stops] == [stop.situation for stop in other.stops]


# Labels.


def diagnosed(gaps, ending="A", turns=None, swapped=-0.9):
    """Two options, of which A is right. With no `swapped` gap, each counterfactual reads as the real crop."""
    at = lambda gap: reading((1 + gap) / 2, (1 - gap) / 2)  # noqa: E731
    turns = turns or range(len(gaps) - 1)
    calls = tuple(Call(turn, Box(0, 0, 9, 9)) for turn in turns)
    end = (Ending.CALL_LIMIT, None) if ending is None else (Ending.ANSWERED, ending)
    path = Trajectory((Turn(""),) * (len(set(turns)) + 1), calls, *end)
    swaps = tuple(() if swapped == "none" else (Counterfactual((), 0, at(swapped or g)),) for g in gaps[1:])
    sample = Sample("x", replace(QUESTION, options=("a", "b")), "A")
    return Diagnosis(sample, path, Evidence(tuple(map(at, gaps)), swaps), Thresholds())


@pytest.mark.parametrize(
    ("diagnosis", "group", "labels"),
    [
        (diagnosed([0.5]), Group.NO_CALL, [True]),
        (diagnosed([-0.5], "B"), Group.NO_CALL, [None]),
        (diagnosed([0.98, 0.98, 0.98]), Group.MODE1, [True, True, True]),
        (diagnosed([-0.5, -0.5], "B", swapped=None), Group.MODE1, [None, None]),
        (diagnosed([-0.5, -0.5], "A", swapped=None), Group.MODE1, [False, False]),
        (diagnosed([0.2, 0.98, 0.99, 0.99]), Group.MODE2, [False, True, True, True]),
        (diagnosed([0.1, 0.6, -0.2], None), Group.MODE2, [False, True, None]),  # the best, for none saturates
        (diagnosed([-0.6, -0.1, -0.2], None), Group.MODE2, [None, None, None]),
        (diagnosed([0.2, 0.5, 0.9]), Group.CALIBRATED, [False, False, True]),
        (diagnosed([0.2, -0.5, -0.3], "B"), Group.CALIBRATED, [True, None, None]),
        (diagnosed([-0.2, 0.98, 0.98, 0.98], turns=[0, 0, 1]), Group.MODE2, [False, True, True]),
        (diagnosed([0.2, 0.9], swapped="none"), Group.UNSCORED, [None, None]),
    ],
)
def test_labels_follow_the_group(diagnosis, group, labels):
    assert (diagnosis.group, AuditedRollout.of(diagnosis, DIALECT).labels) == (group, labels)


def test_a_checkpoint_inside_a_turn_is_no_stop_and_no_previous_reading():
    stops = AuditedRollout.of(diagnosed([-0.2, 0.98, 0.6, 0.98], turns=[0, 0, 1]), DIALECT).stops
    assert [stop.calls for stop in stops] == [0, 2, 3]
    assert stops[1].situation.features.top_change == approx(0.8 - 0.6)


# The threshold.


STOPS = st.lists(st.tuples(st.sampled_from([None, 0.3, 0.5, 0.9]), st.booleans()), min_size=1, max_size=4)


@given(st.lists(st.tuples(STOPS, st.booleans()), min_size=1, max_size=6))
def test_the_sweep_is_each_threshold_walked_through_each_rollout(rollouts):
    cases = [rollout_of(index, *rollout) for index, rollout in enumerate(rollouts)]
    sweep = Sweep.of(cases, by_confidence)
    for threshold in (2, 0.9, 0.5, 0.3):
        row = np.flatnonzero(sweep.thresholds >= threshold)[-1]
        walked = [ended_at(each, each.first(by_confidence, threshold)) for each in cases]
        assert list(zip(sweep.correct[row], sweep.calls[row], strict=True)) == [
            (o.correct, o.calls) for o in walked
        ]


@pytest.mark.parametrize("images", [70, 330, 2000])
def test_the_bound_is_no_tighter_than_the_exact_one_and_counts_images(images):
    for losses in range(0, 12):
        changes = [-1] * losses + [0] * (images - losses)
        bound = loss_bound(list(map(str, range(images))), changes)
        assert (
            beta.ppf(0.95, losses + 1, images - losses)
            <= bound
            <= beta.ppf(0.98, losses + 1, images - losses)
        )
        assert loss_bound(list(map(str, range(images))) * 4, changes * 4) == approx(bound)


@pytest.mark.parametrize("budget", [0.005, 0.01, 0.05])
def test_the_images_that_it_asks_for_are_enough_and_hardly_more(budget):
    count = clusters_needed(budget)
    enough, fewer = (loss_bound(list(map(str, range(n))), [0] * n) for n in (count, count - 3))
    assert enough <= budget < fewer


def test_the_chosen_threshold_holds_the_budget_nineteen_times_in_twenty():
    """Confidence is uniform and calibrated, so the threshold t loses (1 - t)^2 / 2."""
    rng, chosen = random.Random(0), []
    for _ in range(200):
        tops = [round(rng.uniform(0.005, 0.994), 2) for _ in range(150)]
        cases = [rollout_of(n, [(top, rng.random() < top)], True, calls=1) for n, top in enumerate(tops)]
        sweep = Sweep.of(cases, by_confidence)
        chosen.append(sweep.thresholds[within_budget(sweep, [each.cluster for each in cases], 0.08)[0]])
    losses = [(1 - threshold) ** 2 / 2 for threshold in chosen]
    assert sum(loss > 0.08 for loss in losses) <= 10 and np.median(losses) > 0.03


# The classifier.


def noisy(count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((count, len(Features._fields)))
    truth = np.where(rows[:, 7] > 0.5, rows[:, 0], 0.1)
    return [Features(*row) for row in rows], rng.random(count) < truth, truth


def boosted(rows, labels):
    names = range(len(rows))
    booster = boosting.Booster(rows, labels, list(map(str, names)), [name % 5 for name in names], 0)
    return booster.fit(frozenset(range(5)))[0]


def test_the_stored_trees_are_scikit_learns_and_are_calibrated():
    rows, labels, _ = noisy(1500, 0)
    stored = Classifier.model_validate_json(boosted(rows, labels).model_dump_json())
    fresh, _, truth = noisy(1000, 1)
    scores = np.array(list(map(stored.probability, fresh)))
    theirs = GradientBoostingClassifier(init="zero", random_state=0, **boosting._TREES).fit(rows, labels)
    assert np.corrcoef(np.log(scores / (1 - scores)), theirs.decision_function(fresh))[0, 1] > 1 - 1e-9
    for low, high in ((0, 0.2), (0.2, 0.6), (0.6, 1)):
        within = (low <= scores) & (scores < high)
        assert scores[within].mean() == approx(truth[within].mean(), abs=0.05)


def test_noise_is_not_fitted():
    rows, labels, _ = noisy(300, 0)
    with pytest.raises(InputError, match="fit noise"):
        boosted(rows, labels[::-1])


# Training.


def test_the_gate_stops_each_kind_where_it_should_and_no_plain_threshold_does(gate):
    rule = Gate.load(gate).rules["options"]
    for record in Run.open(gate.with_name("run")).records:
        own = AuditedRollout.of(record.diagnosis(Thresholds()), DIALECT)
        assert own.first(rule.score, rule.threshold) == NEEDED[record.sample.question.text.split()[0]]
    assert (rule.chosen, rule.confidence, rule.call_limit) == ("classifier", None, 2)
    figures = rule.figures
    assert (figures["held_out_images"], figures["chosen_in_folds"]) == (176, {"classifier": 5})
    assert (figures["acc_change"], figures["calls_saved"]) == approx((0, 2 / 3))
    saved = {name: own["calls_saved"] for name, own in figures["rules"].items()}
    assert saved.pop("random") == approx(2 / 3, abs=0.01) and figures["rules"]["random"]["acc_change"] < -0.2
    assert saved == approx(
        {"call_limit": 1 / 3, "confidence": 0} | dict.fromkeys(("classifier", "gain", "ceiling"), 2 / 3)
    )
    assert figures["loss_bound"] <= 0.05 and figures["auc"] == 1


def test_records_alone_are_enough_and_a_run_given_twice_counts_once(gate, tmp_path, veg_rl):
    run = shutil.copytree(gate.with_name("run"), tmp_path / "run")
    records = run / "records.jsonl"
    records.write_text(records.read_text().replace(str(gate.parent), "/gone"))
    code, out, _ = veg_rl("gate", "train", run, run, "--out", "g", "--budget", 0.05, "--json")
    assert code == 0 and json.loads(out)["rules"]["options"]["figures"]["acc_change"] == 0
    assert Gate.load("g").rules == Gate.load(gate).rules and set(Gate.load("g").images.values()) == {None}
    code, out, _ = veg_rl("gate", "train", run, "--out", "g", "--budget", 0.05)
    assert code == 0 and "Cross-fitted on 176 images" in out and "classifier in 5" in " ".join(out.split())
    code, _, said = veg_rl("gate", "train", run, "--out", "g", "--budget", 0.1)
    assert code == 2 and "holds another gate" in said and Gate.load("g").budget == 0.05


def test_too_few_images_are_told_how_many(gate, tmp_path):
    with pytest.raises(InputError, match=r"0\.01 needs 365, .* have 176, which allow --budget 0\.021 or"):
        train_gate(gate.with_name("run"), tmp_path / "out", budget=0.01)
    assert not (tmp_path / "out").exists() and smallest_budget(gate.with_name("run")) == 0.021


def test_a_model_that_never_calls_is_refused(tmp_path):
    with pytest.raises(InputError, match="never calls"):
        train_gate(audited(tmp_path, MIX, Scout(calls=0)), tmp_path / "out", budget=0.2)


def test_free_text_gets_a_rule_only_if_it_can_hold_the_budget(gate, tmp_path):
    few = audited(tmp_path / "few", MIX, free_text=True, first=900)
    mixed = train_gate([gate.with_name("run"), few], tmp_path / "mixed", budget=0.05)
    assert list(mixed.rules) == ["options"] and "too few images" in mixed.left_out["free_text"]
    rule = Gate.load(trained(tmp_path / "many", free_text=True)).rules["free_text"]
    assert rule.figures["acc_change"] == 0 and rule.figures["calls_saved"] > 0.6


def test_runs_that_cannot_teach_a_gate_are_refused(gate, tmp_path, veg_rl):
    run = gate.with_name("run")

    def changed(name, old, new):
        path = shutil.copytree(run, tmp_path / name) / "run.json"
        path.write_text(path.read_text().replace(old, new))
        return path.parent

    for words, cause in [
        ([changed("a", '"crops": "model"', '"crops": "gold"')], "gold crops"),
        ([changed("b", '"step"', '"policy"')], "no step level"),
        ([run, changed("c", '"scout"', '"other"')], "differ in their model"),
        ([run, changed("d", '"max_calls": 12', '"max_calls": 3')], "limits.max_calls"),
        (["nowhere"], "not a run folder"),
        ([run, "--budget", 1], "less than 1"),
        ([run, "--budget", "nan"], "`budget` should be"),
    ]:
        code, out, said = veg_rl("gate", "train", *words, "--out", "g")
        assert (code, out) == (2, "") and cause in said and said.count("\n") == 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version": 2', '"format_version": 3', "format version 3"),
        ('"chosen": "classifier"', '"chosen": "confidence"', "has a `classifier` if"),
        ('"feature": "', '"feature": "gold_', "there is no feature"),
        ('"threshold": 0', '"threshold": 7', "threshold"),
        ("{", "", "not valid JSON"),
    ],
)
def test_a_damaged_or_newer_gate_is_refused(gate, old, new, cause, tmp_path):
    (tmp_path / "gate.json").write_text((gate / "gate.json").read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=cause):
        Gate.load(tmp_path)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({"name": "/a/x", "weights": "1"}, {"name": "/b/y", "weights": "1"}, True),
        ({"name": "/a/x", "weights": "1"}, {"name": "/a/x", "weights": "2"}, False),
        ({"name": "/a/x", "weights": "1"}, {"name": "alias", "root": "owner/x"}, True),
        ({"name": "alias", "root": "x"}, {"name": "alias", "root": "y"}, False),
        ({"name": "x"}, {"name": "y"}, False),
    ],
)
def test_a_model_is_known_by_its_weights_or_else_its_name(one, other, same):
    assert same_model(one, other) is same_model(other, one) is same
