"""Items with several images, and videos, against hand arithmetic on a scripted model."""

import random
from dataclasses import replace

import pytest
from PIL import Image
from pytest import approx
from scholars import AT_MARK, Scholar, named
from scripted import MARK, MARK_BOX, OPTIONS, QUESTION, call, small_dialect

from veg_rl.agent import load_dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import reciting, rollout
from veg_rl.agent.tasks import run
from veg_rl.audit import run_audit
from veg_rl.audit.levels.counterfactuals import corrupt
from veg_rl.audit.store.folder import Run
from veg_rl.images import Photo, Size
from veg_rl.nouns import Question, Sample, Trajectory

REASONER = small_dialect("pixel-reasoner")
FRAMES = [Photo(f"{index}.png", str(index), Size(640, 360)) for index in range(16)]
VIDEO = Question(FRAMES[0], "Which way?", OPTIONS, tuple(FRAMES[1:]), video=True)


def item(folder, count, marked, box, **more):
    """The mark is in the image of the index `marked`, and in no other."""
    photos = []
    for index in range(count):
        image = Image.new("RGB", (200, 200), (index, 90, 90))
        if index == marked:
            image.paste(MARK, box)
        photos.append(Photo.saved(image, folder))
    question = Question(photos[0], "Which way?", OPTIONS, tuple(photos[1:]), **more)
    return Sample("0", question, "A", (MARK_BOX,), box_image=marked)


def audit(sample, lines, out, dialect, **options):
    summary = run_audit(Scholar(lines), [sample], out, dialect=dialect, skip_check=True, **options)
    (record,) = Run.open(out).records
    return summary, record


def selecting(*frames):
    return named("select_frames", target_frames=list(frames))


def cropping(image):
    return named("crop_image_normalized", bbox_2d=[0.2, 0.2, 0.4, 0.4], target_image=image)


def calls(question, *lines):
    return run(None, reciting(rollout(REASONER, question, 0), lines)).calls


@pytest.mark.parametrize(("source", "veg", "cause"), [(2, 1.58, None), (0, 0, "aimed_elsewhere")])
def test_a_zoom_goes_into_the_image_that_it_names(tmp_path, source, veg, cause):
    sample = item(tmp_path, 3, 2, MARK_BOX)
    summary, record = audit(sample, [call(AT_MARK, source)], tmp_path / "run", small_dialect())
    assert summary["step"]["mean_veg"] == approx(veg)
    assert [name for name, part in summary["mode1_causes"].items() if part["count"]] == [cause] * bool(cause)
    (swaps,) = record.arms["tool"].evidence.counterfactuals
    assert {swap.views[0].photo for swap in swaps} == {sample.question.photos[source]}


def test_a_gold_crop_names_its_image(tmp_path):
    summary, record = audit(
        item(tmp_path, 3, 2, MARK_BOX), [], tmp_path / "run", small_dialect(), crops="gold"
    )
    assert '"img_idx": 2' in record.arms["tool"].trajectory.turns[0].text
    assert summary["step"]["mean_veg"] == approx(1.58)


def test_chosen_frames_are_audited_against_as_many_others(tmp_path):
    sample = item(tmp_path, 8, 4, (0, 0, 200, 200), video=True)
    summary, record = audit(sample, [selecting(4, 5)], tmp_path / "run", REASONER)
    assert [summary["policy"]["ate"], *(arm["ate"] for arm in summary["trajectory"].values())] == [
        1,
        -1,
        -1,
        -1,
    ]
    assert summary["step"]["by_tool"]["select_frames"]["mean_veg"] == approx(0.98 - -0.6)
    (swaps,) = record.arms["tool"].evidence.counterfactuals
    assert [len(swap.views) for swap in swaps] == [2, 2, 2]


def test_other_frames_are_never_the_chosen_ones_and_repeat_only_if_they_must():
    rng = random.Random(0)
    for seed in range(200):
        question = replace(VIDEO, more_photos=VIDEO.more_photos[: rng.randrange(1, 16)])
        count = len(question.photos)
        chosen = rng.sample(range(1, count + 1), rng.randint(1, min(8, count - 1)))
        (made,) = calls(question, selecting(*chosen))
        others = corrupt(made, "random_crop", seed, REASONER, question)
        numbers = [FRAMES.index(view.photo) + 1 for view in others]
        assert [view.size for view in others] == [view.size for view in made.views]
        assert not {*numbers} & {*chosen} and numbers == sorted(numbers)
        assert len({*numbers}) == len(chosen) or 2 * len(chosen) > count


def test_with_every_frame_chosen_there_is_no_veg(tmp_path):
    sample = item(tmp_path, 2, 1, (0, 0, 200, 200), video=True)
    summary, _ = audit(sample, [selecting(1, 2)], tmp_path / "run", REASONER)
    assert (summary["step"]["calls"], summary["step"]["mean_veg"]) == (1, None)


@pytest.mark.parametrize("frames", [[], [0], [17], [1.5], [True], list(range(1, 10))])
def test_a_bad_choice_is_malformed(frames):
    (made,) = calls(VIDEO, selecting(*frames))
    assert made.malformed and not made.shown


def test_images_are_numbered_as_in_pixel_reasoner():
    assert calls(VIDEO, cropping(7))[0].photos == (6,)
    _, *later = calls(VIDEO, selecting(5, 9), cropping(3), cropping(1))
    assert later[0].views[0].photo == FRAMES[8] and later[1].malformed


def test_only_a_video_is_offered_the_tool():
    dialect = load_dialect("pixel-reasoner")
    assert "select_frames" in repr(conversation(dialect, VIDEO, Trajectory()))
    assert "select_frames" not in repr(conversation(dialect, VIDEO, Trajectory(), tool=False))
    assert conversation(dialect, QUESTION, Trajectory()) == conversation(
        dialect.without_video(), QUESTION, Trajectory()
    )
    assert calls(QUESTION, selecting(1))[0].error == "the only tool is crop_image_normalized"
