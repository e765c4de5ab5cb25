"""The verdict: real gains earn `improved`, and changes that only move the measure do not."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
from pytest import approx
from scripted import HABITS, HUNCH, SURE, WRONG, Habit, Planted, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.audit import AuditSettings, format_comparison, report, run_audit
from veg_rl.audit import compare as by_default

# Even if no answer changes, these 100 items rule out only a loss of 3 points.
compare = partial(by_default, accuracy_margin=0.03)
KINDS = ["keeps_going"] * 30 + ["knows"] * 15 + ["guesses"] * 40 + ["uses"] * 15
STOPS = HABITS | {"keeps_going": replace(HABITS["keeps_going"], calls=1)}


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    samples, names = make_samples(folder, KINDS), itertools.count()

    def audit(model, settings=None, items=slice(None), **options):
        out = folder / f"run-{next(names)}"
        settings = AuditSettings(**{"levels": "step"} | (settings or {}))
        run_audit(model, samples[items], out, settings, **{"dialect": small_dialect()} | options)
        return out

    return audit


@pytest.fixture(scope="module")
def before(audit):
    return audit(Planted())


def results(comparison):
    return {name: check["result"] for name, check in comparison["checks"].items()}


def passes_the_papers_criterion(comparison):
    return results(comparison)["calibrated"] == results(comparison)["modes"] == "pass"


def test_stopping_when_saturated_is_an_improvement(audit, before):
    comparison = compare(before, audit(Planted(STOPS)))
    assert comparison["verdict"] == "improved"
    calibrated = comparison["checks"]["calibrated"]
    assert [calibrated[key] for key in ("before", "after", "change")] == approx([0.15, 0.45, 0.3])
    assert comparison["checks"]["modes"]["change"] == approx(-0.3)
    assert comparison["wasted_calls"]["change"] == approx(-0.6)
    # 2.80 standard errors of sqrt((32/102 - (30/102)^2) / 102).
    assert comparison["smallest_detectable_change"] == approx(0.1322, abs=1e-4)
    assert format_comparison(comparison).endswith("Verdict: improved")


def test_halving_the_logits_fools_the_paper_but_not_matched_confidence(audit, before):
    comparison = compare(before, audit(Planted(scale=0.5)))
    assert passes_the_papers_criterion(comparison)
    assert comparison["confidence_scale"] == approx(2)
    assert comparison["checks"]["calibrated_matched"]["change"] == 0
    assert comparison["verdict"] == "not_improved"


@pytest.mark.parametrize("jitter", [0.06, 0.125, 0.25])
def test_jitter_fools_the_paper_but_not_the_placebo(audit, before, jitter):
    comparison = compare(before, audit(Planted(jitter=jitter)))
    assert passes_the_papers_criterion(comparison)
    assert results(comparison)["calibrated_net"] != "pass"
    assert comparison["verdict"] != "improved"


def test_modes_may_not_just_become_unscored(audit):
    class Evasive(Planted):
        """Turns 30 rollouts from Mode 2 to Calibrated, and hides others behind whole-image crops."""

        def _speak(self, conversation):
            self.box = (200, 200, 400, 400) if self._look(conversation)[0] < 30 else (0, 0, 1000, 1000)
            return super()._speak(conversation)

    quiet = HABITS | {"knows": HABITS["never"], "uses": HABITS["never"]}
    loud = STOPS | dict.fromkeys(("knows", "uses"), HABITS["guesses"])
    comparison = compare(audit(Planted(quiet)), audit(Evasive(loud)))
    assert passes_the_papers_criterion(comparison)
    assert [name for name, result in results(comparison).items() if result != "pass"] == ["modes_or_unscored"]
    assert comparison["verdict"] == "not_improved"


def test_accuracy_must_hold_within_its_margin(audit, before):
    after = audit(Planted(STOPS | {"knows": Habit(SURE, WRONG, SURE, calls=1)}))
    comparison = compare(before, after)
    assert comparison["checks"]["accuracy"]["change"] == approx(-0.15)
    assert comparison["verdict"] == "not_improved"
    verdicts = [compare(before, after, accuracy_margin=margin)["verdict"] for margin in (0.15, 0.25)]
    assert verdicts == ["inconclusive", "improved"]
    assert results(by_default(before, audit(Planted(STOPS))))["accuracy"] == "unclear"


def test_a_weak_readout_makes_it_inconclusive(audit, before):
    comparison = compare(before, audit(Planted(STOPS, mass=0.2)))
    assert set(results(comparison).values()) == {"pass"}
    assert comparison["verdict"] == "inconclusive" and "After: Only 20%" in comparison["warnings"][0]


def test_readings_that_the_answers_do_not_follow_make_it_inconclusive(audit, before):
    class TwoFaced(Planted):
        def _read(self, conversation):
            return Planted(STOPS | {"guesses": Habit(WRONG, WRONG, WRONG, 1)})._read(conversation)

    comparison = compare(before, audit(TwoFaced(STOPS)))
    assert comparison["verdict"] == "inconclusive" and "only 60% of rollouts" in comparison["warnings"][0]


def test_too_few_items_are_inconclusive(audit):
    few = slice(28, 40)
    assert compare(audit(Planted(), items=few), audit(Planted(STOPS), items=few))["verdict"] == "inconclusive"


def test_dropping_useless_calls_is_shown_though_the_criterion_misses_it(audit, before):
    comparison = compare(before, audit(Planted(HABITS | {"guesses": Habit(HUNCH, HUNCH, HUNCH, calls=0)})))
    assert comparison["verdict"] == "not_improved"
    assert comparison["wasted_calls"]["change"] == approx(-0.4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_calls": 5}, "limits.max_calls"),
        ({"temperature": 0.5}, "decoding.temperature"),
        ({"settings": {"tau_sat": 0.9}}, "tau_sat"),
        ({"settings": {"crops": "gold"}}, "crops"),
        ({"items": slice(50)}, "items"),
        ({"dialect": small_dialect().model_copy(update={"images": small_dialect("plain").images})}, "images"),
        (
            {"dialect": small_dialect().model_copy(update={"prompts": small_dialect("plain").prompts})},
            "prompts",
        ),
    ],
)
def test_runs_not_measured_alike_are_refused_by_name(audit, before, change, named):
    after = audit(Planted(), **change)
    with pytest.raises(InputError, match=f"differ in {named}"):
        compare(before, after)
    assert named in compare(before, after, force=True)["warnings"][0]


def test_a_report_at_other_thresholds_does_not_sway_the_verdict(audit, before):
    after = audit(Planted(), {"seed": 7})
    report(after, tau_sat=0.99)
    assert compare(before, after)["checks"]["calibrated"]["change"] == 0


def test_the_verdict_needs_the_step_level(audit, before):
    with pytest.raises(InputError, match="no step level"):
        compare(before, audit(Planted(), {"levels": "policy"}))
