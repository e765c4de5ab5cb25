"""`recipes/receipts.py` on invented receipts, laid out as the SROIE repository has them."""

import json
import random
import re
import runpy
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
import yaml
from PIL import Image, ImageDraw

from veg_rl import InputError
from veg_rl.data import load_samples

RECIPES = Path(__file__).parents[2] / "recipes"
SPLITS = ("teach", "train", "dev", "test")


@pytest.fixture(scope="module", autouse=True)
def on_the_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(RECIPES)
        yield


def write_receipt(root, name, company, date, total):
    texts = [
        company,
        f"DATE: {date}",
        f"TEA, HOT 1{total}",
        f"SUBTOTAL {total}",
        f"TOTAL RM{total}",
        "THANK YOU",
    ]
    image, rows = Image.new("RGB", (300, 400), "white"), []
    for index, text in enumerate(texts):
        y = 40 + 50 * index
        ImageDraw.Draw(image).text((50, y), text, "black")
        rows.append(f"50,{y},250,{y},250,{y + 14},50,{y + 14},{text}\r\n")
    for kind in ("img", "box", "key"):
        (root / "data" / kind).mkdir(parents=True, exist_ok=True)
    image.save(root / f"data/img/{name}.jpg")
    (root / f"data/box/{name}.csv").write_text("".join(rows))
    (root / f"data/key/{name}.json").write_text(
        json.dumps({"company": company, "date": date, "total": total})
    )


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("sroie"), random.Random(0)
    names = ["".join(rng.choices("ABCDEFGHIKLMNOPRSTUVW", k=9)) for _ in range(40)]
    chain = ["QUINCE AND FIG SDN BHD", "QUINCE AND FIG (M) SDN. BHD.", "QUINCE AND FIGS S/B"] * 3
    for index, company in enumerate([*chain, *(f"{name} TRADING" for name in names)]):
        date = f"{rng.randint(1, 28):02d}/{rng.randint(1, 12):02d}/2018"
        write_receipt(root, f"{index:03d}", company, date, f"{rng.randint(100, 9999) / 100:.2f}")
    return root


@pytest.fixture(scope="module")
def splits(clone, tmp_path_factory):
    from sroie.items import write_items

    write_items(clone, folder := tmp_path_factory.mktemp("items"), 0, dict.fromkeys(SPLITS))
    files = {split: [folder / f"{split}{form}.jsonl" for form in ("", "-choice")] for split in SPLITS}
    return {split: [sample for path in own for sample in load_samples(path)] for split, own in files.items()}


def test_a_shops_spellings_are_merged_capped_and_kept_in_one_split(splits):
    everything = [sample for own in splits.values() for sample in own]
    chain = [sample for sample in everything if sample.id < "009"]
    assert len({s.cluster for s in chain}) == 1 and len({sample.id[:3] for sample in chain}) == 6
    assert len({sample.cluster for sample in everything}) == 41
    for one, other in combinations(splits.values(), 2):
        assert not {sample.cluster for sample in one} & {sample.cluster for sample in other}


def test_every_place_of_a_total_is_recorded_and_the_labelled_one_is_called(splits, clone):
    totals = [sample for sample in splits["test"] if sample.category == "total" and "close" not in sample.id]
    assert {sample.free_text for sample in totals} == {True, False}
    for sample in totals:  # the page is cut 6 pixels outside the print; `1` before the amount is another
        assert sample.boxes == ((6, 206, 206, 220),) and sample.answer_boxes == (
            *sample.boxes,
            (6, 156, 206, 170),
        )
        gold = sample.answer if sample.free_text else sample.question.options[sample.gold]
        assert gold == json.loads((clone / f"data/key/{sample.id[:3]}.json").read_text())["total"]


def test_no_published_box_reaches_the_starter_or_training(splits):
    assert not any(sample.boxes or sample.answer_boxes for sample in splits["train"])
    pages = [sample for sample in splits["teach"] if sample.category == "total" and "close" not in sample.id]
    assert len({sample.boxes[0].y1 for sample in pages}) == 5 and not any(s.answer_boxes for s in pages)
    close = [sample for sample in splits["test"] if "close" in sample.id]
    assert close and all(s.question.photo.size.height < 60 and s.answer_boxes for s in close)


def test_the_check_of_the_options_sees_an_answer_that_stands_out(splits):
    from sroie.options import blind_accuracy

    def marked(sample):
        options = [f"{text}!" if n == sample.gold else text for n, text in enumerate(sample.question.options)]
        return replace(sample, question=replace(sample.question, options=tuple(options)))

    choices = [[sample for sample in own if not sample.free_text] for own in splits.values()]
    assert blind_accuracy(choices).ci[0] < 0.25
    assert blind_accuracy([list(map(marked, own)) for own in choices]).value > 0.95


def test_a_bad_label_is_named(tmp_path):
    from sroie.receipts import read_receipts

    with pytest.raises(InputError, match="has no data/key"):
        read_receipts(tmp_path)
    write_receipt(tmp_path, "000", "A SHOP", "01/01/2018", "1.00")
    (tmp_path / "data/box/000.csv").write_text("1,1,9,1,9,9,1,9,FINE\n1,2,3,SHORT\n")
    with pytest.raises(InputError, match=r"000\.csv, line 2: expected eight coordinates"):
        read_receipts(tmp_path)


@pytest.mark.parametrize("short", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_recipe_leaves_every_stage_and_repeats_none(clone, checkpoint, tmp_path, capsys, short):
    main, out = runpy.run_path(str(RECIPES / "receipts.py"))["main"], tmp_path / "out"
    arms = yaml.safe_load((RECIPES / "sroie/settings.yaml").read_text())["arms"]
    settings = {
        "items": dict.fromkeys(SPLITS, 2),
        "arms": {name: own | {"seeds": 0} for name, own in arms.items()}
        | {"recipe": {"seeds": 2}, "outcome_only": arms["outcome_only"] | {"seeds": 1, "max_steps": 1}},
        "teach": {"model": str(checkpoint("idefics3")), "max_steps": 3},
        "train": {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "survey_items": 4},
    }
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(settings))
    flags = ["--data", str(clone), "--out", str(out), "--config", str(tmp_path / "small.yaml")] + [
        "--short"
    ] * short
    assert main(flags) == 0
    printed = capsys.readouterr().out
    assert {"taught", "before", "survey", "trained", "after", "compare.json"} <= {
        p.name for p in out.iterdir()
    }
    assert printed == (out / "results.txt").read_text() and "items of 2 shops" in printed
    assert ("outcome_only" in printed) == (out / "needs").exists() == (not short)
    if not short:
        runs = out, out / "arms/recipe/seed-1", out / "arms/outcome_only/seed-0"
        first, second, plain = (json.loads((run / "trained/recipe.json").read_text()) for run in runs)
        assert first["model"] == second["model"] == plain["model"] and not plain["recipe"]["survey"]
        assert [name for name, value in first["training"].items() if second["training"][name] != value] == [
            "seed"
        ]
        # The second seed copies the survey, and is charged for it.
        spent = [json.loads((run / "times.json").read_text())["survey"]["cpu_seconds"] for run in runs]
        assert spent[1] >= spent[0] > spent[2]
        # An untrained model's survey finds no lesson, so the starter stands in for the lessons' model.
        for run in runs[:2]:
            shutil.copytree(out / "taught", run / "trained/lessons")
        assert main(flags) == 0
        printed = capsys.readouterr().out
        assert re.search(r"^after-lessons +2 ", printed, re.MULTILINE)  # the seeds of its comparison

    def made():
        return {path: path.read_bytes() for kind in ("*.safetensors", "*.jsonl") for path in out.rglob(kind)}

    before = made()
    assert main(flags) == 0 and made() == before and capsys.readouterr().out == printed
    assert main([*flags, "--seed", "1"]) == 2 and "differs in seed" in capsys.readouterr().err
