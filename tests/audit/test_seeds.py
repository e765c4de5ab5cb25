"""A folder of seeds, compared and exported as one run."""

import csv
import json
import random

import pytest
from pytest import approx
from scripted import HABITS, Planted, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.audit import compare, export, format_spread, records_frame, run_audit, run_seeds
from veg_rl.audit.figures.stats import difference
from veg_rl.protocol import Completion

OPTIONS = {"dialect": small_dialect(), "levels": "step", "skip_check": True}


class Moody(Planted):
    """On a `uses` item, it guesses D with no call under a half of the seeds."""

    def generate(self, requests):
        def skips(request):
            first = len(request.conversation.views) == 1 and "uses" in str(request.conversation)
            return first and random.Random(request.seed).random() < 0.5

        return [
            Completion("<answer>D</answer>") if skips(r) else self._speak(r.conversation) for r in requests
        ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    samples = make_samples(folder, ["uses"] * 6 + ["never"] * 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("veg_rl.audit.render.pages.writing.write_report", lambda *_: None)
        run_seeds(Moody(), samples, folder / "moody", [0, 1, 2], **OPTIONS)
        run_seeds(Planted(HABITS), samples, folder / "steady", [5, 6], **OPTIONS)
        run_audit(Planted(HABITS), samples, folder / "one", **OPTIONS)
    return folder


def calibrated(folder):
    """Each item's share of the three seeds, from their own folders."""
    frames = [records_frame(folder / f"seed-{seed}").set_index("id") for seed in range(3)]
    return sum((frame.group == "calibrated").astype(int) for frame in frames) / 3


@pytest.mark.parametrize(("other", "seeds"), [("steady", 2), ("one", 1)])
def test_items_are_paired_by_their_means_over_the_seeds(runs, tmp_path, other, seeds):
    found, shares = (
        compare(runs / "moody", runs / other, page=tmp_path / "page.html"),
        calibrated(runs / "moody"),
    )
    expected = difference((item, (item < "item-6") - share) for item, share in shares.items())
    change = found["groups"]["calibrated"]
    assert (found["n"], found["seeds"], change["before"]) == (8, [3, seeds], approx(shares.mean()))
    assert [change["change"], *change["change_ci"]] == approx([expected.value, *expected.ci])
    assert 0 < shares.mean() < 0.75 and not [warning for warning in found["warnings"] if "Only" in warning]


def test_repeating_a_seed_that_changes_nothing_narrows_no_interval(runs):
    one, steady = (compare(runs / name, runs / name)["checks"]["accuracy"] for name in ("one", "steady"))
    assert one["change_ci"] == approx(steady["change_ci"])
    one, steady = (
        json.loads(path.read_text()) for path in (runs / "one/summary.json", runs / "steady/seeds.json")
    )
    assert steady["figures"]["groups.calibrated.share"]["ci"] == approx(
        one["groups"]["calibrated"]["share_ci"]
    )


def test_each_item_says_how_stable_its_group_is(runs, tmp_path):
    export(runs / "moody", tmp_path / "out")
    rows = {row["id"]: row for row in csv.DictReader((tmp_path / "out/stability.csv").open())}
    shares = calibrated(runs / "moody")
    assert {item: float(row["stability"]) for item, row in rows.items()} == approx(
        {i: max(s, 1 - s) for i, s in shares.items()}
    )
    assert rows["item-7"]["group"] == rows["item-7"]["seed_2"] == "no_call"
    moved = sum(0 < share < 1 for share in shares)
    assert f"{moved} of 8 items changed group" in format_spread(
        json.loads((runs / "moody/seeds.json").read_text())
    )
    assert sorted(records_frame(runs / "moody").seed) == [0] * 8 + [1] * 8 + [2] * 8
    many = compare(runs / "one", runs / "moody", runs / "steady")
    assert [(run["summary"]["n"], run["summary"]["mean_calls"]) for run in many["runs"][1:]] == [
        (24, approx(shares.mean())),
        (16, 0.75),
    ]


def test_seeds_that_shuffle_the_options_pair_up_and_those_of_two_models_do_not(tmp_path):
    samples = make_samples(tmp_path, ["never"] * 3)
    for name, seeds in (("a", [0, 1]), ("b", [2, 3])):
        run_seeds(Planted(name=name), samples, tmp_path / name, seeds, shuffle_options=True, **OPTIONS)
    assert compare(tmp_path / "a", tmp_path / "b")["n"] == 3
    (tmp_path / "a/seed-1").rename(tmp_path / "gone")
    (tmp_path / "b/seed-2").rename(tmp_path / "a/seed-1")
    with pytest.raises(InputError, match=r"not of one audit.*model\.name"):
        export(tmp_path / "a")
