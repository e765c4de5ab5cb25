"""DocVQA's, TextVQA's and ChartQA's scores. `benchmarks/metrics.py` holds them against the reference code."""

import base64
import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scripted import make_samples, small_dialect, write_items

from veg_rl import InputError
from veg_rl.audit import compare, records_frame, run_audit
from veg_rl.data import benchmark_of, load_samples
from veg_rl.data.items import as_row, with_metric
from veg_rl.metrics import METRICS
from veg_rl.nouns import Trajectory
from veg_rl.protocol import Completion, Scores

VOTES = ["dakota"] * 4 + ["dakota digital"] * 3 + ["nous"] * 2 + ["unanswerable"]


@pytest.mark.parametrize(
    ("metric", "answer", "golds", "score"),
    [
        ("anls", "Coca  Cola", ["pepsi", "coca cola"], 1),
        ("anls", "12.5", ["12.50"], 0.8),
        ("anls", "ab", ["abcd"], 0.5),
        ("anls", "ab", ["abcde"], 0),
        *(
            ("vqa", answer, VOTES, score)
            for answer, score in zip(dict.fromkeys(VOTES), [1, 0.9, 0.6, 0.3], strict=True)
        ),
        ("vqa", "The Two, dont!", ["2 don't"] * 4, 1),
        ("relaxed", "105", ["100"], 1),
        ("relaxed", "105.1", ["100"], 0),
        ("relaxed", "50%", ["0.5"], 1),
        ("relaxed", "50%", ["50"], 0),
        ("relaxed", "0.0", ["0"], 0),
        ("relaxed", "YES", ["Yes"], 1),
    ],
)
def test_scores_worked_by_hand(metric, answer, golds, score):
    assert METRICS[metric](answer, golds) == approx(score)


@given(st.sampled_from(["anls", "vqa"]), st.text(min_size=1), st.text(min_size=1))
def test_a_score_is_a_share_and_the_gold_answer_gets_all(metric, answer, gold):
    assert 0 <= METRICS[metric](answer, [gold] * 4) <= 1 == METRICS[metric](gold, [gold] * 4)


class Parrot:
    """A question is `WITH THE TOOL|WITHOUT IT|`, and those are its answers."""

    def describe(self):
        return {"name": "parrot"}

    def generate(self, requests):
        asked = (next(m for m in r.conversation.messages if m.role == "user") for r in requests)
        texts = (message.parts[1].removeprefix("Question:").split("|") for message in asked)
        said = (own[not r.conversation.tools].strip() for r, own in zip(requests, texts, strict=True))
        return [Completion(f"<answer>{answer}</answer>") for answer in said]

    def score(self, requests):
        return [Scores((-1.0,) * len(r.continuations), (1,) * len(r.continuations)) for r in requests]


def items(folder, rows):
    path = write_items(folder, ["uses"] * len(rows))
    lines = ({"image": f"{n}.png", "question": q, "answer": a} for n, (q, a) in enumerate(rows))
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def audit(data, out, **options):
    return run_audit(Parrot(), data, out, dialect=small_dialect(), skip_check=True, **options)


@pytest.mark.parametrize(
    ("metric", "rows", "scores", "accuracies"),
    [
        ("anls", [("12.60|x|", "12.50"), ("shop|sh|", "shop")], (0.9, 0.25), (0.5, 0)),
        ("vqa", [("nous|unanswerable|", VOTES), ("Dakota.|x|", VOTES)], (0.8, 0.15), (1, 0)),
        ("relaxed", [("103|110|", "100"), ("two|2|", "2")], (0.5, 0.5), (1, 0.5)),
    ],
)
def test_the_score_stands_beside_accuracy(tmp_path, metric, rows, scores, accuracies):
    summary = audit(items(tmp_path, rows), out := tmp_path / "run", metric=metric, levels="policy,step")
    policy = summary["policy"]
    assert (policy["score_tool"], policy["score_direct"]) == approx(scores) and summary["metric"] == metric
    assert (policy["acc_tool"], policy["acc_direct"]) == accuracies
    assert records_frame(out).tool_score.mean() == approx(scores[0]) == compare(out, out)["score"]["after"]
    with pytest.raises(InputError, match="another run"):
        audit(tmp_path / "items.jsonl", out, levels="policy,step")


def test_a_metric_that_cannot_score_the_items_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"items\.jsonl, item .*every annotator's answer"):
        audit(items(tmp_path, [("a|b|", "cola")]), tmp_path / "run", metric="vqa")
    with pytest.raises(InputError, match="has options"):
        audit(make_samples(tmp_path, ["uses"]), tmp_path / "run", metric="anls")


def test_an_items_file_keeps_the_metric_and_the_votes_for_training(tmp_path):
    (sample,) = load_samples(items(tmp_path, [("q", VOTES)]))
    (tmp_path / "again.jsonl").write_text(json.dumps(as_row(scored := with_metric(sample, "vqa"))))
    assert load_samples(tmp_path / "again.jsonl") == [scored]
    stray = Trajectory(answer="unanswerable")
    assert sample.solved_by(stray) and not scored.solved_by(stray)
    assert replace(scored, metric="relaxed", answer="100").solved_by(Trajectory(answer="96"))


COPIES = {
    "docvqa": {
        "questionId": "7",
        "docId": 1,
        "ucsf_document_id": "x",
        "question_types": ["form"],
        "answers": ["B", "b."],
    },
    "textvqa": {"image_id": "0a", "question_id": 7, "question_tokens": ["what"], "image_width": 200}
    | {
        "flickr_original_url": "u",
        "image_classes": ["Box"],
        "ocr_tokens": ["dakota", "nous"],
        "answers": VOTES,
    },
    "chartqa": {"type": "human_test", "answer": "[2014, 2015]"},
}


@pytest.mark.parametrize(("name", "metric"), list(zip(COPIES, METRICS, strict=True)))
def test_the_benchmarks_load_from_both_toolkits_tables(tmp_path, name, metric):
    picture = (write_items(tmp_path, ["uses"]).parent / "0.png").read_bytes()
    row = COPIES[name] | {"question": "What?", "image": {"bytes": picture, "path": None}}
    pq.write_table(pa.Table.from_pylist([row]), hub := tmp_path / "validation.parquet")
    with (kit := tmp_path / f"{name.title()}_VAL.tsv").open("w", newline="") as file:
        answer, split = row.get("answer") or repr(row["answers"]), "test_human" * (name == "chartqa")
        cells = [0, base64.b64encode(picture).decode(), "What?", answer, split]
        csv.writer(file, delimiter="\t").writerows([["index", "image", "question", "answer", "split"], cells])
    (first,), (second,) = load_samples(hub), load_samples(kit)
    assert (
        benchmark_of(hub) == benchmark_of(kit) == name
        and replace(second, id=first.id).annotations == first.annotations
    )
    assert (first.metric, second.metric, first.free_text) == (metric, metric, True)
    assert list(first.annotations) == row.get("answers", [row.get("answer")])
    assert first.category == second.category == ("human" if name == "chartqa" else None)
