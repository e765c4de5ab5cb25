"""Why crops did not help, wrong priors, and gain and harm, on planted behaviour worked out by hand."""

import json
import math
from dataclasses import replace

import pytest
from pytest import approx
from scripted import HABITS, MARK_BOX, QUESTION, SURE, WRONG, Habit, Planted, make_samples
from test_audit import audit

from veg_rl.audit import Thresholds, compare, format_comparison, format_summary, records_frame
from veg_rl.audit.figures.causes import Cause, cause_of, starts_sure_and_wrong
from veg_rl.audit.levels.probe import Counterfactual, Evidence, Guess
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.images import Box, View
from veg_rl.nouns import Call, Reading, Sample, Trajectory

FOOLED = (0.005, 0.985, 0.005, 0.005)  # g = -0.98
PLANTED = HABITS | {
    "trusts": Habit(FOOLED, FOOLED, FOOLED, calls=0),
    "rescued": Habit(FOOLED, SURE, FOOLED, calls=1),
    "stubborn": Habit(FOOLED, FOOLED, FOOLED, calls=1),
}
FAR, QUARTER = Box(120, 120, 160, 160), Box(60, 60, 100, 100)  # the crop shows none of one, and a quarter
# Each item's habit and gold boxes. Every call asks for the mark.
ITEMS = [
    ("knows", (FAR,)),  # already knew, wherever it aims
    *[("ignores", (FAR,))] * 2,
    ("ignores", (QUARTER,)),  # these three aimed elsewhere
    ("ignores", (FAR, MARK_BOX)),
    ("stubborn", (MARK_BOX,)),  # these two aimed well
    ("ignores", ()),
    ("trusts", ()),
    *[("rescued", ())] * 2,
    ("misled", ()),  # right only without the tool, and the second of unknown aim
    ("never", ()),
]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    made = make_samples(tmp_path_factory.mktemp("items"), [kind for kind, _ in ITEMS])
    return [replace(sample, boxes=boxes) for sample, (_, boxes) in zip(made, ITEMS, strict=True)]


@pytest.fixture(scope="module")
def run(samples, tmp_path_factory):
    audit(Planted(PLANTED), samples, folder := tmp_path_factory.mktemp("run"), levels="policy,step")
    return folder


@pytest.fixture
def summary(run):
    return json.loads((run / "summary.json").read_text())


def counts(summary):
    return {name: part["count"] for name, part in summary["mode1_causes"].items() if part["count"]}


def in_one_line(text):
    return " ".join(text.split())


def test_mode_1_is_split_by_cause(summary, run):
    assert counts(summary) == {"already_knew": 1, "aimed_elsewhere": 3, "unused": 2, "unknown_aim": 2}
    total = sum(part["share"] for part in summary["mode1_causes"].values())
    assert total == approx(summary["groups"]["mode1"]["share"]) == 8 / 12
    assert summary["aim"]["coverage"] == approx((0 + 0 + 0 + 0.25 + 1 + 1) / 6)
    assert records_frame(run).mode1_cause.value_counts().to_dict() == counts(summary)


def test_wrong_priors_are_counted_with_their_looks_and_rescues(summary):
    priors = summary["wrong_priors"]
    assert [priors[name] for name in ("count", "share", "looks", "rescued")] == approx(
        [4, 4 / 12, 3 / 4, 2 / 3]
    )


def test_gain_and_harm_are_told_apart(summary):
    assert [summary["policy"][name] for name in ("won", "lost", "ate")] == approx([2 / 12, 1 / 12, 1 / 12])


def test_the_report_opens_with_the_largest_cause(summary, run):
    for text in (format_summary(summary), (run / "report.html").read_text().partition("</header>")[0]):
        assert "commonest fault of a whole rollout: 25.0 [" in text
        assert "aim away from the evidence. Check the unit of the boxes" in in_one_line(text)


def test_malformed_calls_are_their_own_cause(samples, tmp_path):
    summary = audit(Planted(PLANTED, box=(5, 5, 5, 5)), samples[:2], tmp_path, max_calls=1, levels="step")
    assert counts(summary) == {"already_knew": 1, "malformed": 1}


def test_no_cause_is_named_from_readings_that_cannot_be_trusted(samples, tmp_path):
    summary = audit(Planted(PLANTED, mass=0.1), samples, tmp_path, levels="step")
    assert counts(summary) and "commonest fault" not in format_summary(summary)


def test_calls_that_we_make_are_not_the_models_looks_or_its_fault(tmp_path):
    samples = make_samples(tmp_path, ["knows", "knows", "rescued"])
    summary = audit(Planted(PLANTED), samples, tmp_path / "run", levels="step", crops="gold")
    assert (summary["wrong_priors"]["looks"], summary["wrong_priors"]["rescued"]) == (None, 1)
    assert counts(summary) == {"already_knew": 2} and "commonest fault" not in format_summary(summary)


def test_compare_says_how_much_of_a_gain_needs_no_tool(samples, run, tmp_path):
    """Five items become right with or without the tool, and one only with it."""
    better = PLANTED | {"ignores": HABITS["knows"], "stubborn": Habit(WRONG, SURE, WRONG, calls=1)}
    audit(Planted(better), samples, tmp_path / "after", levels="policy,step")
    comparison = compare(run, tmp_path / "after")
    changes = [comparison["checks"]["accuracy"], comparison["accuracy_direct"], comparison["policy_ate"]]
    assert [each["change"] for each in changes] == approx([6 / 12, 5 / 12, 1 / 12])
    assert "changed by +50.0 points. Of that, +41.7 [" in in_one_line(format_comparison(comparison))

    audit(Planted(better), samples, tmp_path / "step", levels="step")
    assert compare(run, tmp_path / "step")["policy_ate"] is None


def test_a_program_whose_region_is_unknown_has_not_aimed_elsewhere():
    view, reading = View(QUESTION.photo, FAR, FAR.size), Reading(tuple(map(math.log, WRONG)))
    evidence = Evidence((reading, reading), ((Counterfactual((view,), None, reading),),))
    sample = Sample("a", QUESTION, "A", (MARK_BOX,))
    found = [
        cause_of(Diagnosis(sample, Trajectory(calls=(Call(0, box, (view,)),)), evidence, Thresholds()))
        for box in (None, FAR)
    ]
    assert found == [Cause.UNKNOWN_AIM, Cause.AIMED_ELSEWHERE]


@pytest.mark.parametrize(
    ("guesses", "accepted", "expected"),
    [
        ((Guess("", "blue", -0.1, 2, 2),), (), True),  # 0.95 a token
        ((Guess("", "blue", -0.4, 2, 2),), (), False),  # 0.82
        ((Guess("", "Red", -0.1, 2, 2),), (), False),
        ((Guess("", "crimson", -0.1, 2, 2),), ("crimson",), False),
        ((None,), (), False),
        ((), (), None),
    ],
)
def test_a_free_text_prior_is_judged_by_the_models_own_answer(guesses, accepted, expected):
    sample = Sample("a", replace(QUESTION, options=()), "red")
    evidence = Evidence((Reading((-9.0,)),), (), guesses)
    assert (
        starts_sure_and_wrong(Diagnosis(sample, Trajectory(), evidence, Thresholds(), accepted)) is expected
    )
