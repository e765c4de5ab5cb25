"""What makes a run unsound travels with it, and no verdict can be gamed or flipped by noise."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from readers import Reader, write_pages
from scripted import HABITS, HUNCH, SURE, WRONG, Habit, Planted, call, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.audit import compare, export, format_summary, report, run_audit
from veg_rl.audit.figures.comparison import accuracy_held
from veg_rl.audit.figures.schema import Change
from veg_rl.audit.figures.stats import difference
from veg_rl.files import without_local_paths
from veg_rl.gating import train_gate
from veg_rl.protocol import Completion, Scores

KINDS = ["uses"] * 16 + ["keeps_going"] * 16 + ["never"] * 8
STOPS = HABITS | {"keeps_going": HABITS["uses"]}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return make_samples(tmp_path_factory.mktemp("items"), KINDS)


@pytest.fixture(scope="module")
def audit(samples, tmp_path_factory):
    def audit(model, items=samples, **options):
        options = {"dialect": small_dialect(), "levels": "step", "skip_check": True} | options
        run_audit(model, items, out := tmp_path_factory.mktemp("run"), **options)
        return out

    return audit


@pytest.fixture(scope="module")
def before(audit):
    return audit(Planted())


def cut_short(run, ids, to):
    path = shutil.copytree(run, to) / "records.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if json.loads(line)["sample"]["id"] not in ids))
    return to


def test_calls_that_are_sent_together_are_judged_one_by_one(audit, samples):
    class AtOnce(Planted):
        def _speak(self, conversation):
            if len(conversation.views) == 1 and conversation.messages[-1].role == "user":
                return Completion(call() + call((600, 600, 800, 800)))
            return super()._speak(conversation)

    summary = report(audit(AtOnce(), samples[:4]))
    assert summary["groups"]["mode2"]["count"] == 4 and summary["step"]["saturated"] == 0.5


def test_an_unfinished_run_gets_no_verdict_and_changes_no_others(audit, before, samples, tmp_path):
    worse = audit(Planted(STOPS | {"never": Habit(WRONG, WRONG, WRONG, 0)}))
    worst = {sample.id for sample in samples[32:]}
    alone = compare(before, worse)
    assert alone["verdict"] == "not_improved" and alone["checks"]["accuracy"]["result"] == "fail"

    partial = cut_short(worse, worst, tmp_path / "partial")
    assert compare(before, partial)["verdict"] == "inconclusive"
    assert [flaw["kind"] for flaw in report(partial)["flaws"]] == ["unfinished"]
    _, second, third = compare(before, worse, partial)["runs"]
    assert {key: second["comparison"][key] for key in alone} == alone
    assert "unfinished" in third["comparison"]["withheld"][0]


def test_an_export_repeats_a_flaw_under_every_table(before, tmp_path, caplog):
    partial = cut_short(before, {"item-0"}, tmp_path / "partial")
    for name, source in (("run", partial), ("comparison", compare(before, partial))):
        caplog.clear()
        paths = export(source, tmp_path / name)
        tables = [
            p for p in paths if p.suffix in (".md", ".tex", ".csv") and p.stem not in ("items", "calls")
        ]
        assert len(tables) > 5 and all("is unfinished" in path.read_text() for path in tables)
        assert "is unfinished" in caplog.text


def test_scores_that_ignore_the_pixels_are_refused_by_every_reader(audit, before, tmp_path):
    blind = audit(Planted(dict.fromkeys(HABITS, HABITS["knows"])))
    for read in (lambda: compare(blind, before), lambda: train_gate(blind, tmp_path, budget=0.5)):
        with pytest.raises(InputError, match="ignore the pixels"):
            read()
    assert compare(blind, before, force=True)["verdict"] == "inconclusive"
    assert "commonest fault" not in format_summary(report(blind))


@pytest.mark.parametrize("count", [191, 800])
@pytest.mark.parametrize(("loss", "mistake"), [(0.05, "pass"), (0, "fail")])
def test_the_accuracy_check_errs_at_most_one_time_in_twenty(count, loss, mistake):
    rng, names = np.random.default_rng(0), list(map(str, range(count)))
    results = []
    for _ in range(400):  # a fifth of the items change their outcome
        changes = rng.choice([-1, 0, 1], count, p=[0.1 + loss / 2, 0.8, 0.1 - loss / 2])
        change = Change(before=None, after=None, change=difference(zip(names, changes, strict=True)))
        results.append(accuracy_held(change, 0.02).result)
    assert results.count(mistake) <= 20 and results.count("unclear") < 400


def test_two_engines_in_sixteen_bits_are_not_compared(audit):
    def on(backend, dtype):
        model = Planted()
        model.describe = lambda: {"name": "planted", "backend": backend, "dtype": dtype}
        return audit(model)

    with pytest.raises(InputError, match="differ in backend"):
        compare(on("transformers", "bfloat16"), on("vllm", "bfloat16"))
    assert compare(on("transformers", "float32"), on("vllm", "float32"))["n"] == 40


def test_a_model_that_calls_too_little_is_told_so(audit, tmp_path):
    habits = HABITS | {"misses": Habit(WRONG, SURE, HUNCH, 0)}
    items = make_samples(tmp_path, ["never"] * 11 + ["misses"] * 7 + ["knows"] * 2)
    text = " ".join(format_summary(report(audit(Planted(habits), items))).split())
    assert "The model may call too little" in text and "A gate" not in text.partition("commonest fault")[2]


def test_free_text_that_is_never_likely_fails_the_readout_guard(audit, tmp_path):
    class InLetters(Reader):
        def _score(self, request):
            return Scores((math.log(1e-6) + super()._score(request).logprobs[0],), (1,))

    summary = report(audit(InLetters(lambda *_: (0, 0, 100, 100)), write_pages(tmp_path, ["marked"] * 12)))
    assert not summary["guards"]["readout"]["ok"] and "commonest fault" not in format_summary(summary)


def test_a_guessed_dialect_is_named(before, tmp_path):
    path = shutil.copytree(before, tmp_path / "run") / "run.json"
    assert not any("a guess" in warning for warning in report(before)["warnings"])
    path.write_text(path.read_text().replace('"dialect_guessed": false', '"dialect_guessed": true'))
    assert any("is a guess" in warning for warning in report(path.parent)["warnings"])


def test_gold_answers_in_one_place_are_shuffled_by_default(audit, samples):
    first = [replace(sample, answer="A") for sample in samples[:12]]
    assert "one_letter" not in [flaw["kind"] for flaw in report(audit(Planted(), first))["flaws"]]
    kept = audit(Planted(), first, shuffle_options=False)
    assert (
        "one_letter" in [flaw["kind"] for flaw in report(kept)["flaws"]] and compare(kept, kept)["withheld"]
    )


def test_a_page_holds_no_path_of_this_machine(audit, tmp_path):
    items = make_samples(tmp_path / "my items", ["uses"] * 3)
    run = audit(Planted(name=str(tmp_path / "exp/checkpoint-9")), items)
    page = (run / "report.html").read_text()
    assert "exp/checkpoint-9" in page and str(tmp_path.parent) not in page
    said = without_local_paths(
        {"error": ["cannot read /data/alice/sets/a/b.png: cut, see http://x/y/z </a>"]}
    )
    assert said == {"error": ["cannot read a/b.png: cut, see http://x/y/z </a>"]}
