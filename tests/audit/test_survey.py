"""The survey on a planted model, whose needs and boxes are known in advance."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from readers import QUARTERS, Reader, write_pages
from scripted import QUESTION, small_dialect

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.audit import compare, format_summary, format_survey, merge, report, run_audit, run_survey
from veg_rl.audit.levels.search import crops_inside, first_crops, stands_alone, wrong_answers
from veg_rl.data import load_samples
from veg_rl.images import Box, Grid, Photo, Size

KINDS = ["marked"] * 16 + ["known"] * 8 + ["tiny"] * 4 + ["blank"] * 2 + ["mislabelled"] * 2


def survey(items, out, model=None, **options):
    return run_survey(model or Reader(), items, out, dialect=small_dialect(), skip_check=True, **options)


def audit(items, out, aim, **options):
    options |= {"dialect": small_dialect(), "skip_check": True, "levels": "step"}
    return run_audit(Reader(aim), items, out, **options)


def counts(summary):
    return {need: part["count"] for need, part in summary["needs"].items()}


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("pages"), KINDS)


@pytest.fixture(scope="module")
def surveyed(items, tmp_path_factory):
    """The mislabelled items are left out, as a wrong answer for them may be the page's own."""
    out = tmp_path_factory.mktemp("survey")
    return out, survey(items, out, limit=30)


def test_each_item_gets_its_need_and_its_box(surveyed, items):
    out, summary = surveyed
    assert counts(summary) == {"crop": 20, "none": 8, "unknown": 2}
    assert summary["unknown"] == ["item-28", "item-29"]
    found, given = ({s.id: s for s in load_samples(path)} for path in (out / "items.jsonl", items))
    for index, kind in enumerate(KINDS[:30]):
        sample, (x, y, *_) = found[f"item-{index}"], QUARTERS[index % 4]
        assert replace(sample, need=None, boxes=()) == given[sample.id]
        assert sample.need == {"known": "none", "blank": "unknown"}.get(kind, "crop")
        if kind == "marked":
            assert sample.boxes == (QUARTERS[index % 4],)
        elif kind == "tiny":
            assert sample.boxes == ((1.5 * x, 1.5 * y, 1.5 * x + 50, 1.5 * y + 50),)
        else:
            assert not sample.boxes


def test_it_stops_early_and_reads_no_crop_where_none_is_needed(items, tmp_path):
    summary = survey(items, tmp_path, model := Reader(), limit=24)
    assert summary["crops_read"] == 16 * 9
    assert len({view for request in model.requests for view in request.conversation.views}) == 24 + 16 * 9


def test_the_accuracies_are_those_worked_by_hand(items, tmp_path):
    summary = survey(items, tmp_path, limit=24)
    accuracy = summary["accuracy"]
    assert [accuracy[name] for name in ("no_crop", "best_crop", "luck")] == approx([8 / 24, 1, 0])
    # One corner in four; choosing it on other folds can only do worse than that.
    assert 8 / 24 <= accuracy["fixed_crop"] <= 12 / 24
    assert summary["teachable"] == 1 and summary["lucky_boxes"] == 0
    assert "there is an aim to learn" in " ".join(format_survey(summary).split())


@pytest.mark.parametrize("options", [False, True])
def test_noise_alone_gets_few_boxes_and_no_headroom(tmp_path, options):
    items = write_pages(tmp_path, ["blank"] * 200, options=options)
    summary = survey(items, tmp_path / "out", Reader(noise=0.7), depth=1)
    accuracy = summary["accuracy"]
    assert summary["needs"]["crop"]["share"] <= 0.05 and summary["lucky_boxes"] <= 0.05
    assert accuracy["best_crop_raw"] > accuracy["no_crop"] + 0.2
    assert accuracy["headroom_ci"][0] < 0 < accuracy["headroom_ci"][1]


def test_given_boxes_only_score_the_search(tmp_path):
    plain, boxed = (write_pages(tmp_path / str(on), KINDS[:16], boxes=on) for on in (False, True))
    summaries = [survey(path, path.parent / "out") for path in (plain, boxed)]
    assert len({(path.parent / "out/items.jsonl").read_text() for path in (plain, boxed)}) == 1
    assert [(s["boxes_hit"], s["chance_hit"]) for s in summaries] == [(None, None), (1, approx(1 / 9))]


@pytest.mark.parametrize(
    ("scores", "options", "reading"),
    [
        ("exact", True, "likelihood"),
        ("top_logprobs", True, "gap"),
        ("top_logprobs", False, "answer"),
        ("none", False, "answer"),
    ],
)
def test_every_kind_of_server_finds_the_boxes(tmp_path, scores, options, reading):
    items = write_pages(tmp_path, ["marked"] * 8 + ["known"] * 2, options=options)
    summary = survey(items, tmp_path / "out", Reader(scores=scores))
    assert summary["readings"] == {reading: 10} and counts(summary) == {"crop": 8, "none": 2, "unknown": 0}
    assert [s.boxes[0] for s in load_samples(tmp_path / "out/items.jsonl") if s.boxes] == QUARTERS * 2
    assert any("only its answers" in warning for warning in summary["warnings"]) == (reading == "answer")


def test_a_model_that_answers_only_in_letters_is_read_by_them(tmp_path):
    class InLetters(Reader):
        def _score(self, request):
            scores = super()._score(request)
            return scores if len(request.continuations) > 1 else replace(scores, logprobs=(-12.0,))

    summary = survey(write_pages(tmp_path, ["marked"] * 8, options=True), tmp_path / "out", InLetters())
    assert summary["readings"] == {"gap": 8} and counts(summary)["crop"] == 8


def test_options_are_hidden_only_where_the_question_stands_without_them():
    assert stands_alone(QUESTION)
    assert not stands_alone(replace(QUESTION, text="Which of the following is true?"))
    assert not stands_alone(replace(QUESTION, options=("red", "blue", "None of the above")))
    assert not stands_alone(replace(QUESTION, options=("A", "B")))


def test_a_wrong_answer_is_never_the_gold_one_and_does_not_depend_on_order(items):
    samples = load_samples(items)
    wrong = wrong_answers(samples, 0)
    assert wrong == wrong_answers(samples[::-1], 0) != wrong_answers(samples, 1)
    assert all(wrong[sample.id] != sample.answer for sample in samples)
    assert wrong_answers(samples[:1], 0) == {}


def test_shards_and_a_resumed_run_give_the_same_survey(surveyed, items, tmp_path):
    _, whole = surveyed
    for index in range(2):
        survey(items, tmp_path / f"{index}", limit=30, shard=f"{index}/2")
    assert merge([tmp_path / "0", tmp_path / "1"], tmp_path / "merged") == whole
    assert survey(items, tmp_path / "again", Reader(failing={3}), limit=30)["errors"] == 1
    assert survey(items, tmp_path / "again", model := Reader(), limit=30) == whole
    assert {Path(r.conversation.views[0].photo.path).name for r in model.requests} == {"3.png"}
    with pytest.raises(InputError, match=r"differs in survey\.depth"):
        survey(items, tmp_path / "again", limit=30, depth=1)
    with pytest.raises(InputError, match="one shard of a survey"):
        audit(items, tmp_path / "audit", None, survey=tmp_path / "0")


def test_a_survey_and_an_audit_are_never_taken_for_each_other(surveyed, items, tmp_path):
    out, _ = surveyed
    with pytest.raises(InputError, match=r"differs in .*survey"):
        run_audit(Reader(), items, out, dialect=small_dialect(), limit=30, skip_check=True)
    audit(items, tmp_path, None)
    with pytest.raises(InputError, match="holds a survey"):
        compare(out, tmp_path)
    with pytest.raises(InputError, match="holds an audit"):
        audit(items, tmp_path / "other", None, survey=tmp_path)
    with pytest.raises(InputError, match="of other items"):
        audit(write_pages(tmp_path / "others", ["known"]), tmp_path / "other", None, survey=out)


def test_the_page_shows_each_box_and_lists_the_unknown_items_as_text(tmp_path):
    items = write_pages(tmp_path, ["marked"] * 5 + ["mislabelled"])
    items.write_text(items.read_text().replace("mislabelled 5 south", "mislabelled 5 south <script>"))
    survey(items, tmp_path / "out", depth=1, seed=1)
    page = (tmp_path / "out/report.html").read_text()
    unknown = page.partition('<section id="unknown">')[2].partition("</section>")[0]
    assert "item-5" in unknown and "&lt;script&gt;" in unknown and "<script" not in page
    assert 'class="box call" style="left:50.00%;top:0.00%;width:50.00%;height:50.00%"' in page
    assert str(tmp_path) not in page + (tmp_path / "out/items.jsonl").read_text()


def test_an_audit_gets_causes_aim_and_adaptiveness_from_a_survey(surveyed, items, tmp_path):
    def aim(kind, index):
        """Right on 12 of the 16 marked items, and it calls on 2 of the 8 that it knows."""
        if kind == "known":
            return QUARTERS[0] if index < 18 else None
        return QUARTERS[index % 4 if index < 12 else (index + 1) % 4]

    plain = audit(items, tmp_path, aim, limit=24)
    assert plain["mode1_causes"]["unknown_aim"]["count"] == 4 and not (plain["aim"] or plain["adaptiveness"])
    summary = audit(items, tmp_path, aim, limit=24, survey=surveyed[0])
    causes = {name: part["count"] for name, part in summary["mode1_causes"].items() if part["count"]}
    assert causes == {"aimed_elsewhere": 4, "already_knew": 2}
    fixed = summary["aim"]["fixed"]
    assert [fixed[name] for name in ("n", "first_crop_hits", "fixed_crop_hits", "lead")] == [
        16,
        0.75,
        0.25,
        0.5,
    ]
    assert summary["adaptiveness"]["score"] == (6 / 8 + 1) / 2
    assert summary["categories"]["known"]["adaptiveness"]["score"] is None
    assert report(tmp_path) == summary and "good_crops" not in (tmp_path / "records.jsonl").read_text()
    assert "one place" not in format_summary(summary)


def test_a_model_that_crops_one_place_is_named_with_no_survey(items, tmp_path):
    summary = audit(items, tmp_path, lambda _, index: (0, index % 3, 200, 60))
    assert summary["usual_place"]["share"] == 1
    assert "crops one place whatever the question" in " ".join(format_summary(summary).split())


def test_the_command_prints_its_cost_and_its_files(veg_rl, checkpoint, tmp_path):
    items = write_pages(tmp_path / "data", ["marked"] * 2, options=True)
    flags = "--model", checkpoint(), "--data", items, "--out", "s", "--depth", 2, "--max-pixels", 1024
    code, printed, said = veg_rl("survey", *flags)
    assert code == 0 and "18 crops if it knows none, and about 36" in said and "s/items.jsonl" in printed
    assert json.loads(veg_rl("report", "s", "--json")[1])["n"] == 2


@given(
    st.integers(1, 4000), st.integers(1, 4000), st.none() | st.tuples(st.integers(1, 9), st.integers(1, 9))
)
def test_the_bank_covers_the_image_and_stays_on_the_grid(width, height, cells):
    grid = cells and Grid(*cells)
    syntax = load_dialect("plain").call.model_copy(update={"grid": grid})
    question = replace(QUESTION, photo=(photo := Photo("", "", Size(width, height))))
    if not (crops := first_crops(syntax, question)):
        return
    finer = crops_inside(crops[-1], syntax, question)
    assert (
        len({crop.box for crop in crops}) == len(crops) <= 9 and len({crop.box.size for crop in crops}) == 1
    )
    for crop in (*crops, *finer):
        assert crop.box.overlap(photo.box) == 1 and (
            not grid or grid.around(crop.box, photo.size) == crop.box
        )
    around = Box(*(pick(crop.box[i] for crop in crops) for i, pick in enumerate((min, min, max, max))))
    assert around[:2] == (0, 0) and around.x2 >= width - 1 and around.y2 >= height - 1
    assert all(crop.box.size.area < crops[-1].box.size.area and crop.depth == 2 for crop in finer)


def test_a_tall_page_gets_bands():
    syntax = load_dialect("plain").call
    crops = first_crops(syntax, replace(QUESTION, photo=Photo("", "", Size(300, 900))))
    assert [crop.box for crop in crops] == [(0, top, 300, top + 300) for top in range(0, 601, 150)]
