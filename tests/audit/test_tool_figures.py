"""Figures, warnings and tables for several tools and several images, against hand arithmetic."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from PIL import Image
from pytest import approx
from scholars import AT_MARK, AT_WALL, Scholar, invert, named, ocr, search, with_search
from scripted import MARK, MARK_BOX, OPTIONS, call, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.audit import compare, export, format_summary, merge, records_frame, run_audit
from veg_rl.images import Box, Photo
from veg_rl.nouns import Question, Sample

ZOOM, DIALECT = "image_zoom_in_tool", with_search(small_dialect())
READ, SEARCH = named("ocr", bbox_2d=AT_MARK), named("search", query="it")


def broken(crop):
    raise RuntimeError("out of ink")


def only_the_mark(crop):
    return ocr(crop).replace("a wall", "")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return make_samples(tmp_path_factory.mktemp("items"), ["uses"])


@pytest.fixture
def audit(samples, tmp_path):
    def audit(lines, items=samples, out="run", **options):
        options = {"dialect": DIALECT, "tools": {"search": search}, "levels": "step"} | options
        return run_audit(Scholar(lines), items, tmp_path / out, skip_check=True, **options)

    return audit


def images(folder, *sides, marked, video=False):
    """An item with a square image of each side. The gold box is in the one that is `marked`."""
    photos = []
    for index, side in enumerate(sides):
        image = Image.new("RGB", (side, side), (20 * index, 90, 90))
        if index == marked:
            image.paste(MARK, (0, 0, side, side) if video else MARK_BOX)
        photos.append(Photo.saved(image, folder))
    question = Question(photos[0], "Which way?", OPTIONS, tuple(photos[1:]), video)
    return [Sample("0", question, "A", (MARK_BOX,), box_image=marked)]


def of(figures, *names):
    return [figures[name] for name in names]


def words(summary):
    return " ".join(format_summary(summary).split())


def causes(summary):
    return [name for name, part in summary["mode1_causes"].items() if part["count"]]


def test_each_tool_has_its_row_and_the_pooled_means_add_up(audit, tmp_path):
    """The gap goes from -0.2 to -0.6 with the wall, to +0.4 with the rumour, and to +0.98 with the mark."""
    lines = [call(AT_WALL), SEARCH, named("broken", bbox_2d=AT_MARK), READ]
    summary = audit(lines, tools={"ocr": ocr, "search": search, "broken": broken})
    step = summary["step"]
    names = "calls", "scored", "mean_veg", "mean_dm_real", "mean_dm_cf", "passed_through", "tool_errors"
    assert {tool: of(row, *names) for tool, row in step["by_tool"].items()} == {
        ZOOM: approx([1, 1, 0, -0.4, -0.4, 0, 0]),
        "search": approx([1, 0, None, 1, None, 1, 0]),
        "broken": [1, 0, None, None, None, 0, 1],
        "ocr": approx([1, 1, 0.58, 0.58, 0, 0, 0]),
    }
    assert of(step, *names) == approx([4, 2, 0.29, 0.09, -0.2, 1, 1])
    assert "search 1 0 - +1.000 - 0.0 - -" in words(summary)
    assert {"tools.csv", "tools.tex"} <= {path.name for path in export(tmp_path / "run")}
    assert records_frame(tmp_path / "run", "call").tool.tolist() == [ZOOM, "search", "broken", "ocr"]


def test_one_tool_has_no_table_of_its_own(audit):
    summary = audit([call()], dialect=small_dialect(), tools=None)
    assert summary["step"]["by_tool"][ZOOM]["mean_veg"] == approx(1.58) and ZOOM not in words(summary)


def test_tool_errors_are_counted_in_each_arm_with_no_step_level(audit):
    def chokes_on_grey(crop):
        return broken(crop) if crop.getpixel((9, 9)) == (128, 128, 128) else ocr(crop)

    summary = audit([READ], tools={"ocr": chokes_on_grey}, levels="trajectory", corruptions="blank")
    counts = {name: of(arm, "tool_errors", "malformed_calls") for name, arm in summary["arms"].items()}
    assert counts == {"tool": [0, 0], "blank": [1, 0]}
    assert "A tool failed on well-formed calls: 1 in blank." in words(summary) and "out of ink" in words(
        summary
    )


def test_a_run_of_searches_says_why_it_has_no_veg(audit):
    summary = audit([SEARCH], levels="trajectory,step", corruptions="random_crop")
    assert of(summary["step"], "mean_veg", "mean_dm_real") == [None, None]
    for sentence in (
        "The only call has no VEG: its tool takes no region.",
        "while tools that take no region work as before, has no clear effect",
        "The trajectory level leaves their results unchanged.",
    ):
        assert sentence in words(summary)


@pytest.mark.parametrize(("box", "unmatched"), [(AT_MARK, 1), ([0, 0, 1000, 1000], 0)])
def test_text_of_another_length_is_told_from_a_box_that_cannot_move(audit, box, unmatched):
    summary = audit([named("ocr", bbox_2d=box)], tools={"ocr": only_the_mark})
    assert of(summary["step"], "scored", "unmatched") == [0, unmatched]
    assert ("no text of similar length" in words(summary)) == bool(unmatched)


@pytest.mark.parametrize("function", [lambda _: "a wall", lambda _: Image.new("RGB", (16, 16))])
def test_equal_results_are_not_blamed_on_scores_that_ignore_pixels(audit, function):
    summary = audit([READ], tools={"ocr": function}, counterfactuals=10)
    assert summary["step"]["mean_veg"] == 0 and "ignore the pixels" not in words(summary)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _: "a wall", "unused"),
        (lambda _: "", "no_result"),
        (broken, "no_result"),
        (only_the_mark, "no_result"),  # it has no VEG
    ],
)
def test_a_model_is_not_said_to_ignore_what_a_tool_did_not_give(audit, function, cause):
    assert causes(audit([call(AT_WALL), READ], tools={"ocr": function})) == [cause]


def test_crops_are_measured_on_their_own_image(audit, tmp_path):
    """One box in two images and two tools, and then again. It is 4% of each image, so it is not tiny."""
    lines = [call(AT_MARK, 0), call(AT_MARK, 1), named("ocr", bbox_2d=AT_MARK, img_idx=1), call(AT_MARK, 0)]
    items = images(tmp_path, 400, 200, 200, marked=2)
    summary = audit(lines, items, tools={"ocr": ocr})
    assert of(summary["behaviour"], "tiny_crops", "repeated_crops") == [0, 1 / 4]
    assert of(summary["aim"], "crop_hits", "counterfactual_hits", "coverage") == [0, 0, 0]
    moved = [replace(items[0], box_image=1, boxes=(Box(40, 40, 80, 120),))]
    assert audit(lines, moved, "moved", tools={"ocr": ocr})["aim"]["coverage"] == (0 + 0.5 + 0.5 + 0) / 4


@pytest.mark.parametrize(
    ("chosen", "repeated", "hits", "stuck"),
    [([[1, 2], [3], [2, 4]], 0, 1 / 3, 0), ([[1, 2], [2], [1, 2, 3, 4]], 1 / 3, 1 / 3, 1)],
)
def test_frames_are_repeated_or_kept_only_if_they_are_the_same(
    audit, tmp_path, chosen, repeated, hits, stuck
):
    summary = audit(
        [named("select_frames", target_frames=frames) for frames in chosen],
        images(tmp_path, *[100] * 4, marked=2, video=True),
        dialect=small_dialect("pixel-reasoner"),
        tools=None,
        levels="trajectory",
        corruptions="random_crop",
    )
    assert of(summary["behaviour"], "tiny_crops", "repeated_crops") == [None, repeated]
    assert summary["aim"]["crop_hits"] == hits
    assert summary["trajectory"]["random_crop"]["barely_changed_calls"] == stuck


def test_runs_with_different_functions_are_not_compared(audit, tmp_path):
    audit([READ], out="a", tools={"ocr": lambda _: "a wall"})
    audit([READ], out="b", tools={"ocr": lambda _: "a mark"})
    with pytest.raises(InputError, match=r"differ in functions\.ocr"):
        compare(tmp_path / "a", tmp_path / "b")


def test_merged_shards_keep_the_images_that_functions_returned(audit, tmp_path):
    items = make_samples(tmp_path / "items", ["uses"] * 2)
    for index in range(2):
        audit([READ], items, f"shards/{index}", tools={"ocr": invert}, shard=f"{index}/2")
    shutil.move(tmp_path / "shards", tmp_path / "moved")
    merge(sorted((tmp_path / "moved").iterdir()), tmp_path / "whole")
    page = (tmp_path / "whole" / "report.html").read_text()
    pictures = json.loads(re.search('id="pictures"[^>]*>(.*?)</script>', page)[1])
    assert len(pictures) > 4 and all(pictures)
