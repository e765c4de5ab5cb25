"""Items that name a cluster, every place of their answer, and crops on a grid."""

import json
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scripted import MARK_BOX, Planted, make_samples, small_dialect, write_items

from veg_rl.agent.tools.tool import elsewhere
from veg_rl.audit import AuditSettings, compare, format_summary, report, run_audit
from veg_rl.audit.figures.stats import difference, share
from veg_rl.data import fingerprint, load_samples, split_by_image
from veg_rl.images import Box, Grid, Size

STEP = AuditSettings(levels=("policy", "step"))


def audit(samples, folder, model=None, dialect=None):
    return run_audit(
        model or Planted(), samples, folder, STEP, dialect=dialect or small_dialect(), skip_check=True
    )


def test_intervals_are_over_the_clusters_that_the_items_name(tmp_path):
    kinds = ["uses"] * 12 + ["ignores"] * 12
    alone = make_samples(tmp_path, kinds)
    shops = [replace(sample, cluster=f"shop {index // 6}") for index, sample in enumerate(alone)]
    wide, narrow = audit(shops, tmp_path / "shops"), audit(alone, tmp_path / "alone")
    expected = share((sample.cluster, kind == "uses") for sample, kind in zip(shops, kinds, strict=True))
    assert wide["policy"]["acc_tool_ci"] == approx(expected.ci) == wide["groups"]["calibrated"]["share_ci"]
    assert expected.ci[0] < narrow["policy"]["acc_tool_ci"][0] - 0.1
    assert (wide["images"], wide["clusters"], narrow["clusters"]) == (24, 4, 24)
    assert "fewer than 30 clusters" in format_summary(wide) and report(tmp_path / "shops") == wide
    change = compare(tmp_path / "shops", tmp_path / "shops")["checks"]["accuracy"]["change_ci"]
    assert change == approx(difference((sample.cluster, 0) for sample in shops).ci)
    assert fingerprint(shops) != fingerprint(alone)


def test_a_split_keeps_clusters_whole_and_joins_those_that_share_an_image(tmp_path):
    path = write_items(tmp_path, ["uses"] * 8)
    rows = [json.loads(line) | {"cluster": n // 2} for n, line in enumerate(path.read_text().splitlines())]
    rows += [rows[0] | {"id": "bridge", "cluster": 3}, rows[2] | {"id": "bare", "cluster": None}]
    path.write_text("\n".join(map(json.dumps, rows)))
    sides = {frozenset(s.id for s in split_by_image(load_samples(path), 0.3, seed)[1]) for seed in range(20)}
    assert sides == {
        frozenset({"item-0", "item-1", "item-6", "item-7", "bridge"}),
        frozenset({"item-2", "item-3", "bare"}),
        frozenset({"item-4", "item-5"}),
    }


def test_any_place_of_the_answer_is_a_hit_for_crops_and_counterfactuals(tmp_path):
    content = small_dialect().model_dump()
    content["call"]["grid"] = 1, 2
    halves, (sample,) = type(small_dialect()).model_validate(content), make_samples(tmp_path, ["uses"])
    below = Box(40, 140, 80, 180)
    for name, places, hits in (("a", (), (1, 0)), ("b", (below,), (0, 1)), ("c", (MARK_BOX, below), (1, 1))):
        aim = audit([replace(sample, answer_boxes=places)], tmp_path / name, dialect=halves)["aim"]
        assert (aim["crop_hits"], aim["counterfactual_hits"]) == hits
    assert audit([replace(sample, boxes=())], tmp_path / "none")["aim"] is None


@given(st.data())
def test_on_a_grid_crops_and_their_counterfactuals_are_whole_cells_of_one_size(data):
    size = Size(data.draw(st.integers(60, 3000)), data.draw(st.integers(60, 3000)))
    grid = Grid(data.draw(st.integers(1, 8)), data.draw(st.integers(1, 8)))
    (x1, x2), (y1, y2) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size
    )
    crop = grid.around(Box(x1, y1, x2, y2), size)
    assert (
        crop.x1 <= x1 + 1
        and crop.y1 <= y1 + 1
        and x2 - 2 <= crop.x2 <= size.width
        and y2 - 2 <= crop.y2 <= size.height
    )
    other = elsewhere(crop, size, data.draw(st.integers(0, 99)), grid)
    assert other.size == crop.size and [grid.around(box, size) for box in (crop, other)] == [crop, other]
    assert crop.overlap(other) <= min(map(crop.overlap, grid.placements(crop.size, size))) + 1 / min(
        crop.size
    )


def test_an_audit_says_what_to_do_about_no_calls_and_quotes_a_malformed_one(tmp_path):
    silent = format_summary(audit(make_samples(tmp_path, ["never"] * 2), tmp_path / "silent"))
    assert "veg-rl teach" in " ".join(silent.split()) and "--crops gold" in " ".join(silent.split())
    warnings = audit(make_samples(tmp_path, ["uses"] * 2), tmp_path / "odd", Planted(box=(1, 2, 3)))[
        "warnings"
    ]
    (warning,) = (text for text in warnings if "malformed" in text)
    assert '"bbox_2d": [1, 2, 3]' in warning and "was told: a box is four numbers." in warning
