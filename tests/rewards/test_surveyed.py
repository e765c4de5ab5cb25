"""Teaching and training from a survey."""

import json
import random
from dataclasses import replace

import pytest
from pupils import build, pupil, recipe_flags
from pytest import approx
from scripted import make_samples, small_dialect

from veg_rl import InputError
from veg_rl.agent.tasks import run
from veg_rl.audit import AuditSettings
from veg_rl.audit.store.workload import Workload
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.cli.recipe import main as recipe
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Need
from veg_rl.rewards import step_credit
from veg_rl.rewards.recipe.stages import parse_settings
from veg_rl.rewards.recipe.surveying import chosen, items_to_survey
from veg_rl.rewards.teaching.lessons import act_out, passages
from veg_rl.rewards.teaching.teachers import Teacher
from veg_rl.settings.training import LessonConfig

FOUND = Box(0, 100, 100, 200)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    plain = make_samples(tmp_path_factory.mktemp("items"), ["uses"] * 9)
    return [
        replace(s, need=need, boxes=(FOUND,) * (need is Need.CROP))
        for s, need in zip(plain, [*Need] * 3, strict=True)
    ]


def teacher(samples):
    work = Workload.load(samples, AuditSettings(), None, None)
    return Teacher(small_dialect(), work, LessonConfig(miss_share=0, direct_share=0))


def test_lessons_call_at_the_found_box_just_where_a_crop_is_needed(samples):
    own = teacher(samples)
    assert [sample.need for sample in own.samples] == [Need.NONE, Need.CROP] * 3
    for seed, sample in enumerate(own.samples * 4):
        (lesson,) = run(None, own.lessons(sample, random.Random(seed)))
        calls = run(None, act_out(own.dialect, lesson)).calls
        assert [call.box for call in calls] == [FOUND] * (sample.need is Need.CROP) and not lesson.readings


@pytest.mark.parametrize("boxed", [0, 1])
def test_items_with_few_boxes_or_none_get_a_message_that_names_the_survey(samples, boxed):
    items = [replace(s, need=None, boxes=(FOUND,) * (index < boxed)) for index, s in enumerate(samples)]
    with pytest.raises(InputError, match="`veg-rl survey` finds"):
        teacher(items)


def test_a_models_reasoning_is_left_alone_by_teaching_only_coordinates_and_answers(samples, checkpoint):
    own = teacher(samples)
    encoder = make_encoder(Checkpoint.find(checkpoint()).load_processor(), own.dialect)
    (lesson,) = run(None, own.lessons(samples[1], random.Random(0)))

    def taught(**options):
        trajectory = run(None, act_out(own.dialect, lesson))
        (passage,) = passages(own.dialect, encoder, lesson, trajectory, 1, **options)
        return encoder.decode([passage.row.ids[at] for at in sorted(passage.weights)])

    assert taught().startswith("<tool_call>") and "label" in taught()
    kept = taught(keep_reasoning=True)
    assert "05005001000" in "".join(filter(str.isdigit, kept)) and kept.endswith(samples[1].answer)
    assert "<" not in kept and "label" not in kept


def test_a_miss_is_free_until_the_needed_crop_is_found():
    gaps, vegs = [0, 0, 0.6, 0.6], [0, 0.6, 0]
    facts = {"correct": True, "group_solved": True}
    assert step_credit(gaps, vegs, [False] * 3, **facts) == approx([-0.05, 0.6, -0.05])
    assert step_credit(gaps, vegs, [False] * 3, **facts, needs_crop=True) == approx([0, 0.6, -0.05])


@pytest.mark.parametrize("need", list(Need))
def test_answering_at_once_is_a_look_branch_only_where_a_crop_was_found(tmp_path, need):
    trainer = build(pupil(), tmp_path, tau_sat=1.0, missed_call_weight=2)  # so no belief is sure
    episodes = trainer._make_episodes(
        [replace(trainer._samples[0], need=need, boxes=(Box(0, 0, 67, 67),))] * 8
    )
    branches = [episode.branch for episode in episodes if episode.branch]
    assert len(branches) == 8 * (need is Need.CROP)
    for branch in branches:
        worse = trainer._encoder.decode([branch.worse.row.ids[at] for at in branch.worse.targets])
        assert (branch.weight, branch.look, worse) == (2, True, "<answer>")
        aim = trainer._encoder.decode([branch.aim.row.ids[at] for at in branch.aim.targets])
        assert "".join(filter(str.isdigit, aim)) == "0011"  # the cell that holds the item's box


def test_only_the_items_that_training_draws_are_surveyed_and_unknown_ones_are_dropped(samples):
    flags = "--max_steps 2 --num_generations 4 --per_device_train_batch_size 8 --report_to none"
    own, training, _ = parse_settings(flags.split(), {})
    assert len(drawn := items_to_survey(samples, own, training, 0)) == 4
    assert {s.id for s in items_to_survey(samples[::-1], own, training, 0)} == {s.id for s in drawn}
    assert len(items_to_survey(samples, replace(own, survey_items=7), training, 0)) == 7
    assert [sample.need for sample in chosen(samples, training)] == [Need.NONE, Need.CROP] * 3
    # Without their crops, only the items that teach never to call would remain.
    assert chosen(few := [samples[1], *(s for s in samples if s.need is not Need.CROP)], training) == few


@pytest.mark.parametrize(
    ("more", "stages"),
    [("", {"survey", "lessons"}), ("--lesson_epochs 0", {"survey"}), ("--survey false", set())],
)
def test_the_recipe_surveys_and_teaches_unless_told_not_to(tmp_path, monkeypatch, more, stages):
    """The pupil guesses, so the survey's findings are planted."""
    monkeypatch.setattr("veg_rl.audit.figures.survey._helping", lambda search, _: [(search.looks[1].crop, 0)])
    monkeypatch.setattr("veg_rl.rewards.teaching.lessons._as_sampled", _unlimited)
    flags = recipe_flags(
        pupil(), tmp_path, f"--max_steps 2 --per_device_train_batch_size 8 --tau_sat 1 {more}"
    )
    assert recipe(flags) == 0
    assert {name for name in ("survey", "lessons") if (tmp_path / name).exists()} == stages
    if stages:
        assert json.loads((tmp_path / "survey/summary.json").read_text())["n"] == 4
    assert not list(tmp_path.glob("lessons/checkpoint-*")) and recipe(flags) == 0


def _unlimited(dialect, encoder, text, index):
    """The pupil has one token for each of its two calls, and would spell any other out."""
    return encoder.as_sampled(text, opens=True, closes=True)
