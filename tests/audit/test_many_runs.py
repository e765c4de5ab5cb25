"""Many runs in one table, by category and over steps, against planted behaviour and hand arithmetic."""

import csv
import json
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from manual import blocks
from pytest import approx
from scripted import HABITS, Planted, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.audit import compare, export, format_comparison, format_summary, records_frame, run_audit
from veg_rl.audit.figures.schema import ManyRuns
from veg_rl.audit.figures.stats import MISSING, Estimate, change_of_mean
from veg_rl.audit.render.named_figures import levels
from veg_rl.audit.render.plots import curves
from veg_rl.audit.render.table_formats import escaped
from veg_rl.audit.render.tables import GAP, POINTS

#                   category  VEG of its calls  group at first  once it stops  once it never calls
#  4 keeps_going    hard      0.78, 0, 0        Mode 2          Calibrated     No call, right
#  2 uses           hard      1.58              Calibrated      Calibrated     No call, wrong
#  4 knows          easy      0                 Mode 1          Mode 1         No call, right
KINDS = ["keeps_going"] * 4 + ["uses"] * 2 + ["knows"] * 4
STOPS = HABITS | {"keeps_going": replace(HABITS["keeps_going"], calls=1)}
SILENT = {kind: replace(habit, calls=0, searches=False) for kind, habit in HABITS.items()}
AWKWARD = ["[base]_7B 100% #1 & co", r"$\input{x}$ --lr=1e-5 ~^ <a|b>", "*τ≥0.9 Müller 模型"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    samples = [
        replace(sample, category="easy" if kind == "knows" else "hard")
        for kind, sample in zip(KINDS, make_samples(folder, KINDS), strict=True)
    ]
    models = {"before": HABITS, "veg/after": STOPS, "outcome/after": SILENT}
    for name, habits in models.items():
        run_audit(Planted(habits), samples, folder / name, dialect=small_dialect(), corruptions="random_crop")
    return [folder / name for name in models]


@pytest.fixture(scope="module")
def many(runs):
    return compare(*runs)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("veg_rl.audit.render.plots.comparison_plots", lambda _: {})


def copies(runs, folder, *names):
    return [shutil.copytree(run, folder / name) for run, name in zip(runs, names, strict=True)]


def edit(run, part, **changes):
    manifest = json.loads((run / "run.json").read_text())
    manifest[part] |= changes
    (run / "run.json").write_text(json.dumps(manifest))


def rows(path, *labels):
    with path.open() as file:
        return {tuple(row[label] for label in labels): row for row in csv.DictReader(file)}


def test_each_run_has_its_own_summary_and_the_comparison_of_two(runs, many):
    assert [run["name"] for run in many["runs"]] == ["before", "veg/after", "outcome/after"]
    assert [run["folder"] for run in many["runs"]] == list(map(str, runs))
    assert [run["summary"] for run in many["runs"]] == [
        json.loads((r / "summary.json").read_text()) for r in runs
    ]
    assert [run["comparison"] for run in many["runs"]] == [None, *(compare(runs[0], run) for run in runs[1:])]
    assert [run["training_step"] for run in many["runs"]] == [None] * 3


def test_mean_veg_is_over_each_runs_own_calls(many):
    stops, silent = (run["comparison"]["mean_veg"]["gap"] for run in many["runs"][1:])
    total = 4 * 0.78 + 2 * 1.58
    assert [stops[key] for key in ("before", "after", "change")] == approx(
        [total / 18, total / 10, total / 10 - total / 18]
    )
    assert (silent["after"], silent["change"], silent["change_ci"]) == (None, None, None)


def test_groups_and_veg_by_category_in_a_run(many):
    summary = many["runs"][0]["summary"]
    easy, hard = summary["categories"].values()
    assert {name: group["count"] for name, group in hard["groups"].items() if group["count"]} == {
        "mode2": 4,
        "calibrated": 2,
    }
    assert (easy["groups"]["mode1"]["share"], hard["mean_calls"]) == approx((1, 14 / 6))
    assert [own["by_reading"]["gap"]["mean_veg"] for own in (easy, hard)] == approx([0, 6.28 / 14])
    assert re.search(r"Groups by category\n.*\n.*\neasy .*\nhard +6 +0\.0 .* 66\.7 ", format_summary(summary))


def test_groups_and_veg_by_category_in_a_comparison(many):
    stops, silent = (run["comparison"]["categories"] for run in many["runs"][1:])
    assert [own["groups"]["calibrated"]["change"] for own in stops.values()] == approx([0, 4 / 6])
    assert stops["hard"]["mean_veg"]["gap"]["change"] == approx(6.28 / 6 - 6.28 / 14)
    assert [own["accuracy"]["change"] for own in silent.values()] == approx([0, -2 / 6])
    assert re.search(r"hard +Change +6 .* \+66\.7 \[", format_comparison(many["runs"][1]["comparison"]))


def test_gaps_and_likelihoods_are_never_pooled(runs, tmp_path):
    """The `knows` items become free text, with the gold answer's likelihood as their only reading."""
    (run,) = copies(runs[1:2], tmp_path, "mixed")
    records = list(map(json.loads, (run / "records.jsonl").read_text().splitlines()))
    for record in records:
        record["sample"]["category"] = "all"
        if record["sample"]["question"]["text"].startswith("knows"):
            record["sample"]["question"]["options"] = []
            evidence = record["arms"]["tool"]["evidence"]
            evidence["readings"] = [{"logprobs": [np.log(p)]} for p in (0.1, 0.6)]
            for swap in evidence["counterfactuals"][0]:
                swap["reading"] = {"logprobs": [np.log(0.2)]}
    (run / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    last = compare(run, run, run)["runs"][-1]
    expected = approx({"gap": 6.28 / 6, "likelihood": 0.4})
    assert {
        k: v["mean_veg"] for k, v in last["summary"]["categories"]["all"]["by_reading"].items()
    } == expected
    assert {k: v["after"] for k, v in last["comparison"]["categories"]["all"]["mean_veg"].items()} == expected
    assert last["name"] == "mixed (3)"


@pytest.mark.slow
def test_the_interval_of_a_change_of_mean_covers_and_uses_the_pairing():
    rng, covered, widths = np.random.default_rng(0), [], []
    for trial in range(150):
        level = rng.normal(0, 1, 60)  # shared by a cluster's calls in both runs
        before = [
            (str(c), level[c] + rng.normal(0, 0.1)) for c in range(60) for _ in range(rng.integers(2, 4))
        ]
        after = [(str(c), level[c] + rng.normal(0.3, 0.1)) for c in range(60)]
        low, high = change_of_mean(before, after, trial).ci
        covered.append(low <= 0.3 <= high)
        widths.append(high - low)
    assert 0.88 <= np.mean(covered) < 1 and np.mean(widths) < 0.2  # unpaired, it would be 0.7


def test_a_change_of_mean_resamples_both_runs_together():
    before = [(str(cluster), cluster) for cluster in range(9) for _ in range(2)]
    assert change_of_mean(before, [(str(c), c + 1) for c in range(9)], 0).ci == approx((1, 1))
    assert change_of_mean([("a", 1), ("b", 3)], [("a", 5)], 0) == Estimate(3, None)
    assert change_of_mean([("a", 1), ("b", 3)], [("a", None)], 0) == MISSING


def test_each_run_is_paired_with_the_first_alone(runs, tmp_path):
    (cut,) = copies(runs[2:], tmp_path, "cut")
    lines = (cut / "records.jsonl").read_text().splitlines(keepends=True)
    (cut / "records.jsonl").write_text("".join(line for line in lines if '"knows ' not in line))
    result = compare(*runs[:2], cut)
    assert [run["summary"]["n"] for run in result["runs"]] == [10, 10, 6]
    assert result["runs"][1]["comparison"]["groups"] == compare(*runs[:2])["groups"]
    assert "is unfinished" in result["warnings"][0] and "Only the 6 of 10 items" in result["warnings"][1]
    unfinished = ["unfinished" in " ".join(run["summary"]["warnings"]) for run in result["runs"]]
    assert unfinished == [False, False, True]


def test_a_run_that_was_measured_otherwise_is_named(runs, tmp_path):
    (other,) = copies(runs[:1], tmp_path, "other")
    edit(other, "settings", tau_sat=0.99)
    with pytest.raises(InputError, match="other differ in tau_sat"):
        compare(*runs[:2], other)
    forced = compare(*runs[:2], other, force=True)
    assert forced["warnings"][0].startswith("before and other differ in tau_sat")
    assert forced["runs"][2]["summary"]["groups"] == forced["runs"][0]["summary"]["groups"]


def test_the_command_exits_0_and_keeps_the_order(veg_rl, runs):
    code, out, _ = veg_rl("compare", *runs[::-1], "--json")
    assert (code, [run["folder"] for run in json.loads(out)["runs"]]) == (0, list(map(str, runs[::-1])))
    code, out, _ = veg_rl("compare", *runs, "--name", "A", "--name", "B", "--name", "C")
    assert code == 0 and re.search(r"\nCalibrated, change in points +\+40\.0 \[.*\] +-20\.0 \[", out)
    assert re.search(r"\nRandom crop ATE, change in points +0\.0 \[.*\] +\+60\.0 \[", out)
    code, out, _ = veg_rl("compare", *runs, *runs[:2])  # too many for a column each
    assert code == 0 and re.search(
        r"\nveg/after \(2\) +100\.0 +1\.00 +\+0\.628 +0\.0 +40\.0 +0\.0 +60\.0\n", out
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("compare A B C --name x", "once for each of the 3 runs"),
        ("compare A B C --name x --name x --name y", "two runs are called 'x'"),
        ("compare A B C --steps 0,10", "for each of the 3 runs"),
        ("compare A B C --page x.html", "more runs have no page"),
        ("compare A B --name x --name y", "called Before and After"),
        ("compare A B nowhere", "nowhere is not a run folder"),
        ("export A B", "give --out"),
        ("export A B --out x --tau-sat 0.5", "first run's thresholds"),
        ("export A --force", "two or more run folders"),
        ("export SUMMARY", "no `verdict` and no `runs`"),
    ],
)
def test_bad_input_is_named(veg_rl, runs, words, said):
    places = dict(zip("ABC", runs, strict=True)) | {"SUMMARY": runs[0] / "summary.json"}
    code, _, error = veg_rl(*(places.get(word, word) for word in words.split()))
    assert code == 2 and said in error


def test_steps_are_found_only_for_runs_of_one_training(runs, tmp_path):
    def steps(folders):
        return [run["training_step"] for run in compare(*folders)["runs"]]

    (training := tmp_path / "trained").mkdir()
    (training / "recipe.json").write_text(json.dumps({"model": {"weights": "abc"}}))
    (training / "trainer_state.json").write_text(json.dumps({"global_step": 120}))
    starter, final, middle = own = copies(runs, tmp_path, "a", "b", "c")
    edit(starter, "model", name="hub/starter", weights="abc")
    edit(final, "model", name=str(training))
    edit(middle, "model", name=str(training / "checkpoint-50"))
    assert steps(own) == [0, 120, 50]
    assert steps([starter, *copies(runs[:1], training, "audits/step-7"), final]) == [0, 7, 120]
    edit(starter, "model", weights="another")
    assert steps(own) == [None] * 3
    edit(starter, "model", name=str(tmp_path / "other" / "checkpoint-10"))
    assert steps(own) == [None] * 3
    assert steps(copies(runs, tmp_path / "moved", "step-0", "step-100", "step-20")) == [0, 100, 20]


def test_a_curve_is_drawn_in_the_order_of_its_steps_with_gaps_for_what_is_missing(many):
    figures = [levels(run.summary) for run in ManyRuns.model_validate(many).runs]
    accuracy, _, veg, groups = curves(list(zip([0, 100, 20], figures, strict=True))).axes
    assert accuracy.lines[0].get_xydata().tolist() == [[0, 100], [20, 80], [100, 100]]
    assert veg.lines[0].get_ydata() == approx([6.28 / 18, np.nan, 0.628], nan_ok=True)
    assert (groups.lines[3].get_label(), list(groups.lines[3].get_ydata())) == ("Calibrated", [20, 0, 60])
    band = sorted({y for x, y in groups.collections[3].get_paths()[0].vertices if x == 100})
    assert band == approx([100 * end for end in figures[1]["calibrated"].ci])


@pytest.mark.filterwarnings("ignore:Glyph")
def test_an_export_holds_the_comparisons_figures(runs, many, tmp_path):
    files = {path.name for path in export(runs, tmp_path, names=AWKWARD, steps=[0, 10, 20])}
    tables = ("comparison", "runs", "changes", "verdicts", "veg-by-category", "groups-by-category")
    assert files == {f"{name}.{kind}" for name in tables for kind in ("csv", "md", "tex")} | {
        f"{name}.{kind}" for name in ("curves", "runs", "changes") for kind in ("svg", "pdf")
    }
    change = many["runs"][1]["comparison"]["groups"]["calibrated"]
    row = rows(tmp_path / "comparison.csv", "name")["Calibrated, change in points",]
    assert [float(row[AWKWARD[1] + end]) for end in ("", ", low", ", high")] == approx(
        [40, *(100 * end for end in change["change_ci"])], abs=0.05
    )
    by_category = rows(tmp_path / "veg-by-category.csv", "Category", "Run")
    assert [by_category["hard", name]["Mean VEG"] for name in AWKWARD] == ["+0.449", "+1.047", ""]
    assert set(AWKWARD) <= set(ET.parse(tmp_path / "runs.svg").getroot().itertext())
    pdf = (tmp_path / "curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_a_stored_comparison_is_exported_without_its_runs(runs, many, tmp_path, no_plots):
    (tmp_path / "compare.json").write_text(json.dumps(many))
    stored, direct = export(tmp_path), export(runs, tmp_path / "direct")
    assert stored[0].parent == tmp_path / "export"
    assert [path.read_bytes() for path in stored] == [path.read_bytes() for path in direct]
    assert {"comparison.tex", "checks.tex"} <= {path.name for path in export(runs[:2], tmp_path / "two")}


def test_a_comparison_of_an_earlier_release_still_opens(many, tmp_path):
    added = ("mean_veg", "categories", "trajectory_ate")
    old = {key: value for key, value in many["runs"][1]["comparison"].items() if key not in added}
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert {"changes.pdf", "changes.svg"} <= {path.name for path in export(tmp_path / "old.json")}
    assert rows(tmp_path / "export" / "behaviour.csv", "name")["Calibrated, %",]["After"] == "60.0"
    assert "category" not in format_comparison(old)


def compiled(folder, body):
    page = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (folder / "paper.tex").write_text(page)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_the_latex_compiles_whatever_the_runs_are_called(runs, tmp_path, no_plots):
    tables = [path for path in export(runs, tmp_path, names=AWKWARD) if path.suffix == ".tex"]
    letters = [escaped(chr(code)) for code in range(0x20, 0x2300) if chr(code).isprintable()]
    compiled(tmp_path, "\n\n".join([*(rf"\input{{{path.name}}}" for path in tables), "\n".join(letters)]))


def test_latex_keeps_what_it_can_of_other_alphabets():
    assert escaped("λ=1 --x Mu\u0308ller") == r"$\lambda$=1 -{}-x Müller"
    assert escaped("模") == r"\ifdefined\Umathcode 模\else[U+6A21]\fi{}"


def test_what_rounds_to_zero_has_no_sign():
    assert (str(GAP(-0.0004)), str(POINTS(Estimate(0.01, (-0.0003, 0.02))))) == ("0.000", "+1.0 [0.0, +2.0]")


@pytest.mark.filterwarnings("error")
def test_whole_vegs_stay_floats_in_a_frame(runs, tmp_path):
    (easy,) = copies(runs[:1], tmp_path, "easy")
    lines = (easy / "records.jsonl").read_text().splitlines(keepends=True)
    (easy / "records.jsonl").write_text("".join(line for line in lines if '"knows ' in line))
    calls = records_frame(easy, "call")
    assert set(calls.veg) == {0}
    assert [str(calls[name].dtype) for name in ("veg", "position", "saturated")] == [
        "Float64",
        "int64",
        "boolean",
    ]
    assert records_frame(runs[2], "call").empty


def test_the_page_finds_images_that_have_moved(veg_rl, tmp_path, caplog):
    run_audit(
        Planted(), make_samples(tmp_path / "here", ["uses"]), "run", dialect=small_dialect(), levels="step"
    )
    Path("here").rename("there")
    veg_rl("compare", "run", "run", "--image-root", "there")
    assert Path("run/compare.html").exists() and "--image-root" not in caplog.text
    veg_rl("compare", "run", "run")
    assert "--image-root" in caplog.text


def test_help_lists_every_dialect():
    said = subprocess.check_output([Path(sys.executable).with_name("veg-rl"), "audit", "--help"], text=True)
    assert "deepeyes-v2-search," in "".join(said.split())


def test_the_manuals_python_runs(runs, tmp_path, monkeypatch, capsys, no_plots):
    (snippet,) = blocks("reports.md", "python", "Exporting a comparison")
    copies(runs, tmp_path / "runs", "before", "after", "other")
    monkeypatch.chdir(tmp_path)
    exec(snippet, {})
    assert (
        "'not_improved']" in capsys.readouterr().out and "Outcome only" in Path("paper/runs.md").read_text()
    )
