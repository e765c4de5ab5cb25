"""Trained models: those from the hub, on print that is too small for their overview, and the demo's."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from served_model import Served
from servers import serving
from transformers import AutoModelForImageTextToText, AutoProcessor

from veg_rl.audit import AuditSettings, Thresholds, measure, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.data import load_samples
from veg_rl.demo.pipeline import prepare

WORDS = ["HARBOR", "VIOLIN", "PEPPER", "CANDLE"]
RECEIPTS_DIALECT = Path(__file__).parents[2] / "recipes" / "sroie" / "dialect.yaml"
RESULT = {"role": "user", "content": [{"type": "image"}]}


def small_print(folder):
    rng, rows = random.Random(0), []
    for index, word in enumerate(WORDS):
        x, y = rng.randrange(3800), rng.randrange(3800)
        image = Image.new("RGB", (4000, 4000), "white")
        ImageDraw.Draw(image).text((x + 10, y + 40), word, "black", font_size=22)
        image.save(folder / f"{index}.png")
        item = {"question": "Which word is written?", "options": WORDS, "answer": word}
        rows.append({"id": index, "image": f"{index}.png", **item, "boxes": [[x, y, x + 110, y + 110]]})
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "items.jsonl"


@pytest.mark.slow
def test_smolvlm_uses_a_gold_crop_of_small_print(tmp_path):
    settings = AuditSettings(crops="gold", corruptions="blank")
    summary = run_audit(
        "HuggingFaceTB/SmolVLM-500M-Instruct", small_print(tmp_path), tmp_path / "run", settings
    )
    # The model is torn over one of the four words.
    assert summary["policy"]["acc_tool"] >= 0.75 and summary["trajectory"]["blank"]["acc"] <= 0.25
    assert summary["step"]["mean_veg"] > 0.5 and summary["guards"]["readout"]["ok"]


def demo_starter(folder):
    prepare(folder, 0)
    return folder / "starter", load_samples(folder / "test.jsonl")[:20], None


def smolvlm(folder):
    return "HuggingFaceTB/SmolVLM-256M-Instruct", load_samples(small_print(folder))[:2], RECEIPTS_DIALECT


@pytest.mark.slow
@pytest.mark.parametrize(("set_up", "crops"), [(demo_starter, "model"), (smolvlm, "gold")])
def test_measure_agrees_with_the_audit_loaded_and_served(set_up, crops, tmp_path):
    name, samples, dialect = set_up(tmp_path)
    settings = AuditSettings(levels="step", crops=crops, counterfactuals=2, seed=5)
    run_audit(name, samples, tmp_path / "run", settings, dialect=dialect, dtype="float32")
    run = Run.open(tmp_path / "run")
    dialect = run.manifest.dialect
    pair = (
        AutoModelForImageTextToText.from_pretrained(name, dtype="float32"),
        AutoProcessor.from_pretrained(name),
    )

    differences = {"loaded": [], "served": []}
    with serving(Served(*pair, dialect.images.processor)) as server:
        for record in run.records:
            audited, question = record.diagnosis(Thresholds()), record.sample.question
            if not audited.steps or len(audited.trajectory.turns) == len(audited.steps):
                continue  # it never called, or never answered
            messages = [{"role": "user", "content": question.text}]
            for turn in audited.trajectory.turns:
                messages += [{"role": "assistant", "content": turn.text}, RESULT]
            known = {"image": question.photo.path, "question": question.text, "id": record.sample.id}
            known |= {"dialect": dialect, "counterfactuals": 2, "seed": 5, "skip_check": True}
            expected = [*audited.gaps, *(step.veg for step in audited.steps)]
            for how, model, url in [("loaded", pair, None), ("served", str(name), server.url)]:
                more = {"base_url": url} if url else {}
                m = measure(model, messages[:-1], record.sample.answer, question.options, **known, **more)
                assert m.group == audited.group.value
                both = zip([*m.gaps, *m.vegs], expected, strict=True)
                differences[how] += [
                    abs(ours - theirs) for ours, theirs in both if (ours, theirs) != (None, None)
                ]
    print({how: (len(own), max(own)) for how, own in differences.items()})
    assert all(len(own) >= 6 and max(own) < 1e-4 for own in differences.values())
