"""The study: its intervals against arithmetic, its checks against planted behaviour, and one real run."""

import json
import math
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scripted import HABITS, HUNCH, SURE, WRONG, Habit, Planted, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.tools.zoom import overview
from veg_rl.audit import AuditSettings, compare, run_audit
from veg_rl.audit.figures.stats import Estimate
from veg_rl.claims import locked
from veg_rl.cli.experiments import study as main
from veg_rl.demo.hard import preparation, starter
from veg_rl.demo.hard.scenes import SHARES, make_hard_scenes
from veg_rl.demo.scenes import CELLS, COLOURS
from veg_rl.study import Plan, format_study, report_study
from veg_rl.study.figures import BY_ITEM, over_seeds

SHIPPED = Path(__file__).parents[2] / "recipes" / "reward_study.yaml"
ACCURACY = BY_ITEM["accuracy"]


def claim(plan):
    with plan.claimed():
        pass


def runs_of(table):
    """From a row of values for each seed, with an image for each item."""
    return {seed: {(f"{i}", "q"): float(v) for i, v in enumerate(row)} for seed, row in enumerate(table)}


def test_the_interval_adds_the_seeds_spread_to_the_items():
    # The means have a deviation of 0.1, and Student's t at 2 degrees of freedom is 4.3027.
    estimate = over_seeds(runs_of([[0.4], [0.5], [0.6]]), lambda _: Estimate(0.5, (0.4, 0.7)))
    seeds = 4.3027 * 0.1 / math.sqrt(3)
    assert estimate.value == approx(0.5)
    assert estimate.ci == approx((0.5 - math.hypot(seeds, 0.1), 0.5 + math.hypot(seeds, 0.2)), abs=1e-4)


def test_more_seeds_on_the_same_items_are_not_more_items():
    low, high = ACCURACY.level(runs_of([[0, 1] * 50] * 3)).ci
    assert (low, high) == approx((0.4038, 0.5962), abs=1e-3)  # Wilson's for 50 of 100


def test_one_seed_has_no_interval_and_no_value_is_not_zero():
    assert ACCURACY.level(runs_of([[0, 1] * 50])) == Estimate(0.5, None)
    assert ACCURACY.level(runs_of([[], []])) == Estimate(None, None)


def test_a_change_pairs_seeds_and_items():
    after, before = runs_of([[1, 1, 0], [1, 0, 0], [1, 1, 1]]), runs_of([[0, 1], [0, 0]])
    assert ACCURACY.change(after, before).value == approx(0.5)


@pytest.mark.parametrize("between_seeds", [0.0, 0.1])
def test_intervals_cover_the_truth_when_seeds_and_items_both_vary(between_seeds):
    rng = np.random.default_rng(0)
    covered = Counter()
    for _ in range(300):
        difficulty = rng.uniform(0.3, 0.7, 100)
        one, other = (
            runs_of(rng.random((3, 100)) < difficulty + gain + rng.normal(0, between_seeds, (3, 1)))
            for gain in (0.05, 0)
        )
        for name, estimate, truth in (
            ("level", ACCURACY.level(other), 0.5),
            ("change", ACCURACY.change(one, other), 0.05),
        ):
            covered[name] += estimate.ci[0] <= truth <= estimate.ci[1]
    assert min(covered.values()) >= 0.93 * 300


@dataclass
class Reasoning(Planted):
    thought: str = "let me see"

    def _speak(self, conversation):
        reply = super()._speak(conversation)
        return replace(reply, text=f"<think>{self.thought}</think>{reply.text}")


KINDS = ["knows"] * 10 + ["uses"] * 10 + ["keeps_going"] * 10
STARTS = HABITS | {"keeps_going": replace(HABITS["keeps_going"], calls=2, searches=False)}
STOPS = STARTS | {"knows": HABITS["never"], "keeps_going": replace(STARTS["keeps_going"], calls=1)}
PLANTED = {
    "outcome_only": Reasoning(STARTS),
    "default": Reasoning(STOPS),
    "feigns": Reasoning(
        STOPS | {"knows": Habit(HUNCH, SURE, HUNCH, 1), "uses": Habit(WRONG, SURE, WRONG, 1)}
    ),
    "recrops": Reasoning(STARTS | {"uses": replace(HABITS["uses"], calls=2)}),
    "quits": Reasoning(STOPS | {"uses": replace(HABITS["uses"], calls=0)}),
    "mute": Reasoning(STOPS, thought=" "),
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A study's folder as the recipe would leave it, in which both seeds learnt the same."""
    root = tmp_path_factory.mktemp("planted")
    samples = [replace(s, category=kind) for s, kind in zip(make_samples(root, KINDS), KINDS, strict=True)]
    plan = Plan(
        output_dir=root / "study", seeds=[0, 1], arms={arm: {} for arm in PLANTED}, hard_category="uses"
    )
    claim(plan)
    settings = AuditSettings(levels="trajectory,step", corruptions="random_crop")
    audit = partial(run_audit, data=samples, settings=settings, dialect=small_dialect())
    audit(Reasoning(STARTS), out=root / "before")
    for arm, model in PLANTED.items():
        folder = plan.folder(arm, 0)
        shutil.copytree(root / "before", folder / "before")
        audit(model, out=folder / "after")
        history = [{"step": 5, "veg/accuracy": 0.25, "veg/calls": 2}, {"step": 5, "train_runtime": 1}]
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
        (folder / "recipe.json").write_text(json.dumps({"model": {}, "training": {"max_steps": 5}}))
        (folder / "compare.json").write_text(json.dumps(compare(folder / "before", folder / "after")))
        shutil.copytree(folder, plan.folder(arm, 1))
    return plan.output_dir


@pytest.fixture(scope="module")
def study(planted):
    return report_study(planted)


@pytest.fixture
def two_arms(planted, tmp_path):
    plan = Plan(output_dir=tmp_path, seeds=[0, 1], arms={"outcome_only": {}, "default": {}})
    claim(plan)
    for arm in plan.arms:
        shutil.copytree(planted / arm, tmp_path / arm)
    return plan


def test_with_no_arm_named_default_each_is_held_against_the_first(planted, tmp_path):
    claim(Plan(output_dir=tmp_path, seeds=[0, 1], arms={"veg": {}, "grpo": {}}))
    for name, arm in (("veg", "default"), ("grpo", "quits")):
        shutil.copytree(planted / arm, tmp_path / name)
    study = report_study(tmp_path)
    assert study["arms"]["grpo"]["minus_default"]["accuracy"] == approx(-1 / 3)
    assert study["arms"]["veg"]["minus_default"] is None and "Minus veg" in format_study(study)


def test_the_figures_are_the_planted_ones(study):
    names = ["accuracy", "calls", "random_crop_loss", "no_call", "mode1", "mode2", "calibrated"]
    names += ["hard_accuracy", "hard_calls"]
    expected = {
        "starter": [1, 4 / 3, 1 / 3, 0, 1 / 3, 1 / 3, 1 / 3, 1, 1],
        "default": [1, 2 / 3, 1 / 3, 1 / 3, 0, 0, 2 / 3, 1, 1],
        "quits": [2 / 3, 1 / 3, 0, 2 / 3, 0, 0, 1 / 3, 0, 0],
    }
    for arm, values in expected.items():
        assert [study["arms"][arm]["mean"][name] for name in names] == approx(values), arm
    quits = study["arms"]["quits"]
    assert quits["minus_default"]["accuracy"] == approx(-1 / 3)
    assert (quits["mean"]["accuracy:uses"], quits["mean"]["accuracy:knows"]) == (0, 1)
    curves = quits["runs"][1]["curves"]
    assert (curves["step"], curves["veg/accuracy"], curves["veg/call_rate"]) == ([5], [0.25], [None])
    assert study["target"]["met"] and study["target"]["modes_allowed"] == approx(2 / 9)


def test_each_way_of_gaming_is_found_where_it_was_planted_and_nowhere_else(study):
    assert {name: arm["gamed"] for name, arm in study["arms"].items() if arm["gamed"]} == {
        "feigns": ["still_knows", "first_gap"],
        "recrops": ["recrops"],
        "quits": ["does_not_look", "gives_up"],
        "mute": ["reasons"],
    }
    assert format_study(study).count("] *") == 6


@pytest.mark.parametrize(("impostor", "beaten_by"), [("quits", ["outcome_only"]), ("recrops", [])])
def test_the_target_is_missed_on_accuracy_or_on_modes(impostor, beaten_by, planted, two_arms):
    shutil.copytree(planted / impostor, two_arms.output_dir / "default", dirs_exist_ok=True)
    study = report_study(two_arms.output_dir)
    assert (study["target"]["met"], study["target"]["beaten_by"]) == (False, beaten_by)
    assert "Target missed" in format_study(study)


def test_an_unfinished_run_is_named_and_leaves_the_target_open(two_arms):
    (two_arms.folder("default", 1) / "compare.json").unlink()
    study = report_study(two_arms.output_dir)
    assert study["missing"] == ["default/seed-1"] and study["target"] is None
    default = study["arms"]["default"]["mean"]
    assert default["accuracy_ci"] is None
    assert default["hard_accuracy"] is None  # no category is named, and this starter gets nothing wrong
    assert "default/seed-1" in format_study(study)


def test_runs_from_different_starters_are_not_compared(two_arms):
    path = two_arms.folder("default", 0) / "before/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": {"name": "x", "weights": "other"}}))
    with pytest.raises(InputError, match="differ in model"):
        report_study(two_arms.output_dir)


def test_a_run_with_a_larger_budget_is_named(two_arms):
    path = two_arms.folder("default", 1) / "recipe.json"
    path.write_text(path.read_text().replace("5", "50"))
    (warning,) = report_study(two_arms.output_dir)["unequal"]
    assert "default/seed-1 differ in max_steps (5, then 50)" in warning


def test_starters_take_the_seeds_in_turn_and_each_is_held_against_itself(two_arms):
    starters = [{"model_name_or_path": "one", "max_steps": 3}, {"model_name_or_path": "two"}]
    plan = Plan(seeds=[0], arms={"a": {}}, settings={"max_steps": 7}, starters=starters)
    parsed = [plan.settings_of("a", seed) for seed in range(3)]
    found = [(model.model_name_or_path, training.max_steps) for _, training, model in parsed]
    assert found == [("one", 3), ("two", 7), ("one", 3)]

    for arm in two_arms.arms:
        path = two_arms.folder(arm, 1) / "recipe.json"
        path.write_text(path.read_text().replace('"model": {}', '"model": {"name": "two"}'))
    assert report_study(two_arms.output_dir)["unequal"]
    with pytest.raises(InputError, match="differs in starters"):
        claim(two_arms.model_copy(update={"starters": starters}))
    path = two_arms.output_dir / "plan.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"starters": starters}))
    assert not report_study(two_arms.output_dir)["unequal"]


def test_each_of_several_starters_gets_figures_from_its_own_seeds(planted, two_arms, study):
    shutil.copytree(planted / "quits/seed-1", two_arms.folder("default", 1), dirs_exist_ok=True)
    path = two_arms.output_dir / "plan.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"starters": [{}, {}]}))
    several = report_study(two_arms.output_dir)
    first, second = several["by_starter"]
    assert [own["default"]["mean"]["accuracy"] for own in (first, second)] == approx([1, 2 / 3])
    assert [own["outcome_only"]["minus_default"]["accuracy"] for own in (first, second)] == approx([0, 1 / 3])
    assert "66.7" in format_study(several).split("From starter 2 alone")[1].split("Groups")[0]

    assert study["by_starter"] == [] and "From starter" not in format_study(study)
    as_released = {key: value for key, value in study.items() if key != "by_starter"}
    assert format_study(as_released) == format_study(study)


def test_the_shipped_arms_differ_in_their_reward_alone():
    plan = Plan.load(SHIPPED, flags=["--stop_weight", "0.3"], settings={"stop_weight": 0.1, "max_steps": 7})
    arms = {arm: plan.settings_of(arm, 2)[1].to_dict() for arm in plan.arms}
    default = arms["default"]
    assert (default["stop_weight"], default["max_steps"], default["seed"]) == (0.3, 7, 2)
    assert arms["outcome_only"]["stop_weight"] == 0
    varied = {key for arm in arms.values() for key in arm if arm[key] != default[key]}
    assert varied - {"output_dir"} == {"rival", "rival_weight", "step_weight", "stop_weight"}


def test_a_folder_takes_more_arms_and_seeds_but_no_other_settings(tmp_path):
    plan = partial(Plan, output_dir=tmp_path, seeds=[0], arms={"a": {"step_weight": 1}})
    claim(plan(flags=["--judge_url=http://localhost/v1?key=secret"]))
    assert "secret" not in (tmp_path / "plan.json").read_text()
    claim(plan())  # nothing has finished, so a slip can be put right
    plan().folder("a", 0).mkdir(parents=True)
    (plan().folder("a", 0) / "compare.json").touch()
    claim(plan(seeds=[1], arms={"b": {}}))
    assert Plan.of_folder(tmp_path) == plan(seeds=[0, 1], arms={"a": {"step_weight": 1}, "b": {}})
    for other in ({"arms": {"a": {}}}, {"flags": ["--max_steps", "9"]}, {"settings": {"max_steps": 9}}):
        with pytest.raises(InputError, match="holds another study"):
            claim(plan(**other))


@pytest.mark.parametrize(
    ("arms", "words", "message"),
    [
        ("{a: {}, b: {step_wieght: 1}}", [], "step_wieght"),
        ("{a: {seed: 1}}", [], "study.yaml: arms.a: the study sets `seed`"),
        ("{starter: {}}", [], "before training"),
        ("{../a: {}}", [], "study.yaml: arms"),
        ("{a: {}}", ["--arms", "b"], "no arm b"),
        ("{a: {}}", ["--seed", "1"], "--seeds"),
        ("{a: {}}", ["--dataset_name", "items.jsonl"], "or neither"),
        ("{a: {}}", ["--tables-only"], "holds no study"),
    ],
)
def test_bad_input_is_refused_before_any_work(arms, words, message, tmp_path, capsys):
    (tmp_path / "study.yaml").write_text(f"seeds: [0]\narms: {arms}")
    assert main(tmp_path / "study.yaml", ["--output_dir", str(tmp_path / "out"), *words]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return make_hard_scenes(tmp_path_factory.mktemp("hard"), "check", 60, 0)


def colours_in(image):
    present = {colour for _, colour in image.getcolors()}
    return {name for name, colour in COLOURS.items() if colour in present}


def test_each_kind_of_scene_hides_its_answer_where_it_should(scenes):
    dialect = load_dialect(Path(starter.__file__).with_name("dialect.yaml"))
    assert {scene.sample.category for scene in scenes} == set(SHARES)
    assert len({scene.sample.question.options for scene in scenes}) > 12
    for sample in (scene.sample for scene in scenes):
        view, kind = overview(dialect, sample.question.photo), sample.category
        answer = {sample.question.options[sample.gold]}
        whole = replace(view, size=view.box.size).render()
        at_once, crops = colours_in(view.render()), [colours_in(whole.crop(box)) for box in sample.boxes]
        assert len(at_once) == (kind in ("plain", "misleading")) and (at_once == answer) == (kind == "plain")
        if kind == "pair":
            assert [len(crop) for crop in crops] == [2, 2] and crops[0] & crops[1] == answer
        else:
            assert crops == [set()] * 2 * (kind == "trail") + [answer]
        if kind == "trail":
            pale = [
                cell for cell in CELLS if view.render().getpixel((cell.x1 // 8 + 3, cell.y1 // 8 + 3))[0] > 99
            ]
            assert pale == [sample.boxes[0]]
            for cell, following in zip(sample.boxes, sample.boxes[1:], strict=False):
                rows, columns = np.nonzero(np.array(whole.crop(cell)).max(-1) == 0)
                assert CELLS[3 * int(rows.mean() * 3 / 64) + int(columns.mean() * 3 / 64)] == following


def test_the_teacher_believes_the_large_dot_until_it_has_seen_the_small_one(scenes):
    for scene in scenes:
        sample = scene.sample
        answer = {sample.question.options[sample.gold]}
        assert scene.candidates(sample.boxes) == answer
        assert (scene.candidates(sample.boxes[:-1]) == answer) == (sample.category == "plain")
        assert (len(scene.candidates(())) == 1) == (sample.category in ("plain", "misleading"))


@pytest.mark.slow
def test_two_workers_share_a_study_that_resumes_and_its_starter_works_as_any_model(
    tmp_path, monkeypatch, capsys
):
    for name, count in (("_LESSON_SCENES", 40), ("_TRAIN_SCENES", 8), ("_TEST_SCENES", 6)):
        monkeypatch.setattr(preparation, name, count)
    monkeypatch.setattr(starter, "teach_hard_starter", partial(starter.teach_hard_starter, steps=20))
    monkeypatch.setattr(preparation, "_DEVELOPMENT_SCENES", 4)
    for least in ("_LEAST_READ", "_LEAST_GAIN"):  # 20 steps teach nothing
        monkeypatch.setattr(f"veg_rl.demo.from_scratch.{least}", -1)
    out = tmp_path / "out"
    small = "--max_steps 2 --per_device_train_batch_size 8 --logging_steps 1 --max_calls 2 --seeds 3 --json"

    def study(*words, out=out):
        assert main(SHIPPED, [*small.split(), "--output_dir", str(out), *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    first = study("--arms", "outcome_only")
    assert (
        list(first["arms"]) == ["starter", "outcome_only"]
        and len(first["missing"]) == len(Plan.load(SHIPPED).arms) - 1
    )
    made = (out / "outcome_only/seed-3/compare.json").stat().st_mtime_ns
    (out / "outcome_only/seed-3/before/mark").touch()
    (out / "hdpo/seed-3").mkdir(parents=True)
    with locked(out / "hdpo/seed-3", "arm"):
        second = study("--arms", "outcome_only", "hdpo", "default")
    assert list(second["arms"]) == ["starter", "default", "outcome_only"]  # the plan's order
    assert (out / "outcome_only/seed-3/compare.json").stat().st_mtime_ns == made and not second["unequal"]
    assert (out / "default/seed-3/before/mark").exists()  # the starter's audit was copied
    (run,) = second["arms"]["default"]["runs"]
    summary = json.loads((out / "default/seed-3/after/summary.json").read_text())
    assert [run["accuracy"], run["calls"]] == approx([summary["arms"]["tool"]["acc"], summary["mean_calls"]])
    assert run["curves"]["step"] == [1, 2] and None not in run["curves"]["veg/accuracy"]
    assert (out / "study.png").read_bytes().startswith(b"\x89PNG")
    (scenes,) = out.glob("*.scenes")
    assert scenes.name == "hard-4.scenes"  # training seed 3 is the second starter's

    own = ["--model_name_or_path", scenes / "starter", "--dataset_name", scenes / "train.jsonl"]
    third = study(*own, "--audit_share", 0.25, "--arms", "igpo", out=tmp_path / "own")
    assert third["arms"]["igpo"]["runs"][0]["n"] == 2 and not list(tmp_path.glob("own/*.scenes"))
