"""The audit of a model whose behaviour is planted, against figures worked out by hand."""

import json
import tempfile
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scripted import HABITS, KINDS, Habit, Planted, make_samples, small_dialect

from veg_rl import BackendError, InputError
from veg_rl.audit import AuditSettings, format_summary, report, run_audit
from veg_rl.audit.store.folder import Run, appending
from veg_rl.images import Box
from veg_rl.protocol import Generate


def audit(model, samples, out, dialect=None, max_calls=5, batch_size=None, **chosen):
    dialect = dialect or small_dialect()
    return run_audit(
        model,
        samples,
        out,
        AuditSettings(**chosen),
        dialect=dialect,
        max_calls=max_calls,
        batch_size=batch_size,
    )


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return make_samples(tmp_path_factory.mktemp("items"), KINDS)


@pytest.fixture(scope="module")
def summary(samples, tmp_path_factory):
    return audit(Planted(), samples, tmp_path_factory.mktemp("run"))


def values(figures, *names):
    return [figures[name] for name in names]


def test_policy_level(summary):
    assert values(summary, "n", "errors", "mean_calls") == approx([10, 0, 1.2])
    assert values(summary["policy"], "acc_tool", "acc_direct", "ate") == approx([0.8, 0.5, 0.3])
    # Bonett-Price with 4 gains and 1 loss in 10: 3/12 +- 1.96 * sqrt((7/12 - 1/16) / 12).
    assert summary["policy"]["ate_ci"] == approx([-0.15833, 0.65833], abs=1e-4)


@pytest.mark.parametrize("corruption", ["random_crop", "noise", "blank"])
def test_trajectory_level(summary, corruption):
    arm = summary["trajectory"][corruption]
    assert values(arm, "acc", "ate", "hit_max") == approx([0.3, -0.5, 0.2])
    assert values(arm, "acc_forced", "ate_forced") == approx([0.5, -0.3])
    assert summary["arms"][corruption]["mean_calls"] == approx((1 + 4 + 2 * 5 + 1) / 10)


def test_step_level(summary):
    step = summary["step"]
    assert values(step, "calls", "scored") == [12, 12]
    assert step["mean_veg"] == approx((4 * 1.58 + 2 * 0.78 - 1) / 12)
    assert step["mean_dm_real"] == approx((4 * 1.18 + 2 * 0.78 - 1) / 12)
    assert step["mean_dm_cf"] == approx(4 * -0.4 / 12)
    assert step["saturated"] == approx(4 / 12)
    assert step["poer"] == approx(2 * (2 / 3) / 8)
    assert step["mean_vmax"] == approx((4 * 1.58 + 2 * 0.78 - 1) / 8)


def test_positions(summary):
    columns = ("calls", "mean_veg", "saturated", "wasted", "harmful")
    table = {name: values(row, *columns) for name, row in summary["step"]["by_position"].items()}
    assert table["1"] == approx([8, 6.88 / 8, 0, 1 / 8, 1 / 8])
    assert table["2"] == table["3"] == approx([2, 0, 1, 1, 0])
    assert table["4+"] == [0, None, None, None, None]


def test_veg_by_outcome_and_by_saturation(summary):
    rows = summary["step"]["by_outcome"] | summary["step"]["by_saturation"]
    assert {name: values(row, "calls", "mean_veg") for name, row in rows.items()} == {
        "correct": approx([10, 7.88 / 10]),
        "wrong": approx([2, -0.5]),
        "saturated": approx([4, 0]),
        "unsaturated": approx([8, 6.88 / 8]),
    }


def test_the_sweep_regroups_the_saved_readings(summary):
    rows = {(row["tau_sat"], row["epsilon"]): values(row, "mode2", "calibrated") for row in summary["sweep"]}
    assert rows[0.95, 0.01] == rows[0.8, 0.05] == [0.2, 0.4] and rows[0.99, 0.01] == [0, 0.6]


def test_behaviour_checks(samples, summary, tmp_path):
    behaviour = summary["behaviour"]
    by_calls = {name: values(row, "n", "acc") for name, row in behaviour["by_calls"].items()}
    assert by_calls == {"0": [2, 1], "1": approx([6, 4 / 6]), "3": [2, 1]}
    assert values(behaviour, "answer_first", "tiny_crops", "repeated_crops") == approx([0, 0, 4 / 12])
    assert summary["groups"]["mode2"]["repeated_crops"] == approx(2 / 3)

    class Hasty(Planted):
        def generate(self, requests):
            replies = super().generate(requests)
            return [
                replace(r, text=f"It is north. {r.text}") if "tool_call" in r.text else r for r in replies
            ]

    hasty = audit(Hasty(box=(200, 200, 380, 380)), samples, tmp_path, max_calls=2, levels="policy")[
        "behaviour"
    ]
    assert list(hasty["by_calls"]) == ["0", "1", "limit"] and hasty["by_calls"]["limit"]["acc"] == 0
    assert values(hasty, "answer_first", "tiny_crops") == approx([1 / 6, 1])  # only item 4 answers A


def test_categories(samples, tmp_path):
    named = [replace(sample, category=sample.question.text.split()[0]) for sample in samples]
    rows = audit(Planted(), named, tmp_path, levels="policy")["categories"]
    assert values(rows["uses"], "n", "acc_tool", "acc_direct", "ate") == [4, 1, 0, 1]
    assert values(rows["misled"], "n", "ate") == [1, -1]


def test_groups_and_their_contributions(summary):
    groups = {name: values(g, "share", "mean_delta", "contribution") for name, g in summary["groups"].items()}
    assert groups == {
        "no_call": approx([0.2, 0, 0]),
        "mode1": approx([0.2, -0.5, -0.1]),
        "mode2": approx([0.2, 0, 0]),
        "calibrated": approx([0.4, 1, 0.4]),
        "unscored": [0, None, 0],
    }


def test_guards_of_a_clean_model(summary):
    placebo = summary["guards"]["placebo"]
    assert values(placebo, "calibrated", "calibrated_correct", "calibrated_wrong") == approx([0, 0.4, 0])
    assert summary["guards"]["readout"] == approx(
        {"mass": 1, "agreement": 1, "expected_agreement": 1, "ok": True}
        | {"readings": 10 + 12 * 4, "missing": 0, "bounded": 0, "slack": 0, "text_in_reach": None}
    )


def test_words_claim_no_more_than_the_intervals(summary):
    text = " ".join(format_summary(summary).split())
    assert "The tool has no clear effect on accuracy: 80.0% with it, 50.0% without" in text
    assert "40.0% of rollouts are Calibrated" in text
    assert "fewer than 30 images" in text


beliefs = st.lists(st.floats(0.001, 1), min_size=4, max_size=4).map(tuple)
habits = st.builds(Habit, beliefs, beliefs, beliefs, st.integers(0, 4), st.booleans())


@settings(max_examples=25)
@given(st.fixed_dictionaries(dict.fromkeys(HABITS, habits)), st.floats(0, 1), st.sets(st.integers(0, 8)))
def test_contributions_sum_to_the_policy_ate(samples, planted, jitter, failing):
    with tempfile.TemporaryDirectory() as out:
        model = Planted(planted, jitter=jitter, failing=frozenset(failing))
        summary = audit(model, samples, out, max_calls=3, levels="policy,step")
    groups = summary["groups"].values()
    assert sum(g["contribution"] for g in groups) == approx(summary["policy"]["ate"], abs=1e-12)
    assert sum(g["share"] for g in groups) == approx(1)
    for group in groups:
        assert group["contribution"] == approx(group["share"] * (group["mean_delta"] or 0), abs=1e-12)


def test_order_and_batching_change_nothing(samples, tmp_path):
    one = audit(Planted(jitter=0.5), samples, tmp_path / "one", batch_size=1)
    assert audit(Planted(jitter=0.5), samples[::-1], tmp_path / "many", batch_size=7) == one
    assert audit(Planted(jitter=0.5), samples, tmp_path / "other", seed=1)["step"] != one["step"]


def test_a_model_that_ignores_its_crop(tmp_path):
    summary = audit(Planted(), make_samples(tmp_path, ["guesses"] * 12), tmp_path / "run")
    assert summary["step"]["mean_veg"] == approx(0) and summary["groups"]["mode1"]["share"] == 1
    low, high = summary["trajectory"]["random_crop"]["ate_ci"]
    assert low < 0 < high


def test_a_whole_image_box_has_a_missing_veg(tmp_path):
    summary = audit(Planted(box=(0, 0, 1000, 1000)), make_samples(tmp_path, ["uses"] * 3), tmp_path / "run")
    assert values(summary["step"], "calls", "scored", "mean_veg", "mean_vmax") == [3, 0, None, None]
    assert summary["groups"]["unscored"]["share"] == 1
    assert summary["trajectory"]["random_crop"]["barely_changed_calls"] == 3
    assert any("3 of 3 crops" in warning for warning in summary["warnings"])


def test_gold_crops_ask_a_model_that_never_calls(tmp_path):
    model = Planted({"uses": replace(HABITS["uses"], calls=0)})
    summary = audit(model, make_samples(tmp_path, ["uses"] * 4), tmp_path / "run", crops="gold")
    assert values(summary["policy"], "acc_tool", "acc_direct") == [1, 0]
    assert summary["step"]["mean_veg"] == approx(1.58)
    assert [arm["acc"] for arm in summary["trajectory"].values()] == [0, 0, 0]
    assert all(r.conversation.messages[-1].parts == ("<answer>",) for r in model.requests)


def test_gold_crops_need_boxes(samples, tmp_path):
    with pytest.raises(InputError, match="item 'item-1': gold crops need"):
        audit(Planted(), [samples[0], replace(samples[1], boxes=())], tmp_path / "run", crops="gold")
    assert not (tmp_path / "run").exists()


def test_levels_that_did_not_run_are_missing(samples, tmp_path):
    summary = audit(Planted(), samples, tmp_path, levels="step")
    assert summary["policy"] is None and summary["trajectory"] is None
    assert values(summary["groups"]["calibrated"], "share", "mean_delta", "contribution") == [0.4, None, None]
    assert "Calibrated" in format_summary(summary)


def test_the_direct_arm_differs_only_in_its_prompt(samples, tmp_path):
    model = Planted()
    audit(model, samples[:1], tmp_path, levels="policy")
    tool, direct = (r for r in model.requests if isinstance(r, Generate))
    assert tool.conversation.tools and not direct.conversation.tools
    assert tool.conversation.messages[1:] == direct.conversation.messages[1:]
    assert tool.decoding == direct.decoding


def test_warnings_for_a_weak_readout_and_one_gold_letter(samples, tmp_path):
    first, kept = [replace(s, answer="A") for s in samples], AuditSettings(shuffle_options=False)
    summary = run_audit(Planted(mass=0.1), first, tmp_path, kept, dialect=small_dialect())
    assert not summary["guards"]["readout"]["ok"]
    text = " ".join(summary["warnings"])
    assert "Only 10% of the probability" in text and "gold answer is A in 10 of 10" in text


def test_a_failed_item_is_counted_left_out_and_tried_again(samples, summary, tmp_path):
    partial = audit(Planted(failing=frozenset({3})), samples, tmp_path)
    assert values(partial, "n", "errors") == [9, 1]
    assert values(partial["policy"], "acc_tool", "acc_direct") == approx([7 / 9, 5 / 9])
    assert "item-3: the server fell over" in partial["warnings"][0]

    model = Planted()
    assert audit(model, samples, tmp_path) == summary
    assert {r.conversation.views[0].photo for r in model.requests} == {samples[3].question.photo}


def test_a_dead_backend_is_an_error_not_a_score(samples, tmp_path):
    with pytest.raises(BackendError, match="every item failed"):
        audit(Planted(failing=frozenset(range(10))), samples, tmp_path)
    assert not (tmp_path / "summary.json").exists()


def test_an_interrupted_run_keeps_its_work_and_resumes(samples, summary, tmp_path):
    class Interrupted(Planted):
        def generate(self, requests):
            if len((tmp_path / "records.jsonl").read_bytes().splitlines()) >= 4:
                raise KeyboardInterrupt
            return super().generate(requests)

    with pytest.raises(KeyboardInterrupt):
        audit(Interrupted(), samples, tmp_path, batch_size=1)
    with (tmp_path / "records.jsonl").open("a") as file:
        file.write('{"sample": {"id": "torn')
    assert "6 of 10 items have no record yet" in report(tmp_path)["warnings"][0]
    assert audit(Planted(), samples, tmp_path) == summary
    assert len((tmp_path / "records.jsonl").read_text().splitlines()) == 10


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"settings.seed \(0, then 1\)"),
        ({"max_calls": 4}, "dialect.limits.max_calls"),
        ({"model": Planted(name="another")}, "model.name"),
    ],
)
def test_a_folder_with_another_run_is_refused_and_untouched(samples, tmp_path, change, named):
    audit(Planted(), samples[:2], tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=f"holds another run, which differs in {named}"):
        audit(**{"model": Planted(), "samples": samples[:2], "out": tmp_path} | change)
    with pytest.raises(InputError, match=r"differs in items\.digest"):
        audit(Planted(), [samples[0], replace(samples[1], boxes=(Box(0, 0, 9, 9),))], tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_two_writers_cannot_share_a_folder(samples, tmp_path):
    audit(Planted(), samples[:1], tmp_path)
    with appending(tmp_path, Run.open(tmp_path).manifest), pytest.raises(InputError, match="another run"):
        audit(Planted(), samples[:1], tmp_path)


def test_report_applies_other_thresholds_with_no_model(samples, summary, tmp_path):
    audit(Planted(), samples, tmp_path)
    lenient = report(tmp_path, tau_sat=0.99)  # nothing is saturated, so going on is no longer Mode 2
    assert lenient["groups"]["calibrated"]["share"] == approx(0.6)
    assert json.loads((tmp_path / "summary.json").read_text()) == lenient
    assert report(tmp_path, epsilon=1.0)["groups"]["mode1"]["share"] == approx(0.4)
    assert report(tmp_path) == summary


def test_damaged_and_newer_folders_are_named(samples, tmp_path):
    audit(Planted(), samples[:2], tmp_path)
    records = tmp_path / "records.jsonl"
    records.write_text(records.read_text() + "{}\n")
    with pytest.raises(InputError, match=r"records\.jsonl, line 3: sample"):
        report(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        report(tmp_path)
