"""What a file leaves open gets a message that names both readings. What it settles is read."""

import json

import pandas
import pytest
from PIL import Image

from veg_rl import InputError
from veg_rl.data import load_samples
from veg_rl.data.items import as_row
from veg_rl.nouns import Trajectory


@pytest.fixture
def load(tmp_path):
    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (40, 40), colour).save(tmp_path / f"{name}.png")

    def load(*rows, name="items.jsonl", **options):
        lines = (
            json.dumps({"image": "a.png", "question": "What?"} | row) if type(row) is dict else row
            for row in rows
        )
        (tmp_path / name).write_text("\n".join(lines), options.pop("saved_as", "utf-8"))
        return load_samples(tmp_path / name, **options)

    return load


def test_every_accepted_answer_is_kept(load):
    asked = {"prompt": [{"role": "user", "content": "<image>What?"}], "images": ["a.png"]}
    samples = [
        *load("image\tquestion\tanswer", "a.png\tWhat?\t['brixa', 'brixa co']", name="items.tsv"),
        *load({"answers": ["brixa co", "brixa", "brixa"]}),
        *load({"answer": ["brixa", "brixa co"]}),
        *load(json.dumps(asked | {"reward_model": {"ground_truth": ["brixa", "brixa co"]}})),
    ]
    for sample in samples:
        assert sample.answers == ("brixa", "brixa co") and sample.solved_by(Trajectory(answer="Brixa Co"))
        assert load(json.dumps(as_row(sample)))[0].answers == sample.answers
    assert load({"answer": "[0, 1]"})[0].answers == ("[0, 1]",)
    with pytest.raises(InputError, match="one right option"):
        load({"options": ["x", "y"], "answer": ["A", "B"]})


@pytest.mark.parametrize(
    "second",
    ["Answer with the first letter of the shop's name.", "Reply with the option that the menu calls spicy."],
)
def test_a_question_loses_only_an_instruction_about_the_answers_form(load, second):
    question, choice = f"Look at the sign. {second}", {"options": ["x", "y"], "answer": "x"}
    form = " Answer with the option's letter from the given choices directly."
    samples = load(choice | {"question": question}, choice | {"question": question + form})
    assert [sample.question.text for sample in samples] == [question, question]


def test_a_letter_that_is_also_an_options_text_is_settled_by_the_other_rows(load):
    doubtful, other = {"options": list("CABD"), "answer": "A"}, {"options": ["x", "y"]}
    with pytest.raises(InputError, match=r"line 1: .* option A, or the text of option B; .*\(A\) or \(B\)"):
        load(doubtful)
    assert load(doubtful, other | {"answer": "B"})[0].answer == "A"
    assert load(doubtful, other | {"answer": "y"})[0].answer == "B"
    assert load(json.dumps(as_row(load(doubtful | {"answer": "(A)"})[0])))[0].answer == "A"


def test_an_answer_that_may_be_an_index_is_refused_until_the_file_says(load):
    row = {"choices": list("1234"), "answer": 2}
    with pytest.raises(InputError, match=r"option B\. As an index it would be C counting from 0.*answer_is"):
        load(row)
    assert [load(row | {"answer_is": how})[0].answer for how in ("text", "index0", "index1")] == list("BCB")


@pytest.mark.parametrize(
    ("header", "cells", "named"),
    [
        (
            "image,query,text,answer",
            "a.png,What?,OPEN 9-5,x",
            "`text` and `query` could each be the question",
        ),
        (
            "image,question,label,solution",
            "a.png,What?,x,y",
            "`solution` and `label` could each be the answer",
        ),
        ("image,question,answer,category", "a.png,What?,x", "line 2: 3 cells under 4 column names"),
    ],
)
def test_two_columns_for_one_field_or_a_short_row_are_refused(load, header, cells, named):
    with pytest.raises(InputError, match=named):
        load(header, cells, name="items.csv")


def test_a_legacy_code_page_is_read_only_by_its_name(load):
    lines, saved = ("image,question,answer", "a.png,Gdzie?,Łódź"), {"name": "items.csv", "saved_as": "cp1250"}
    with pytest.raises(InputError, match=r"line 2: not UTF-8 .*--encoding"):
        load(*lines, **saved)
    assert load(*lines, **saved, encoding="cp1250")[0].answer == "Łódź"
    assert load(*lines, name="items.csv", saved_as="utf-16", encoding="cp1250")[0].answer == "Łódź"
    with pytest.raises(InputError, match="no text encoding"):
        load(*lines, **saved, encoding="polish")


def test_a_stray_quote_does_not_swallow_the_next_row(load):
    with pytest.raises(InputError, match="line 2: a quote here either opens a cell of 2 lines"):
        load("image\tquestion\tanswer", 'a.png\tWhat?\t"Hello', 'b.png\tHow long?\t6"', name="items.tsv")
    assert load("image,question,answer", 'a.png,"What,\nthen?",x', name="items.csv")[0].answer == "x"


def test_a_second_image_is_shown_and_nan_is_no_option(load):
    (sample,) = load("image,image_2,question,A,B,C,answer", "a.png,b.png,What?,x,y,nan,B", name="items.csv")
    assert len(sample.question.photos) == 2 and sample.question.options == ("x", "y")


@pytest.mark.parametrize("orient", [None, "index", "split", "records"])
def test_what_pandas_writes_loads(load, orient):
    rows = [{"image": f"{name}.png", "question": "What?", "answer": f"{name}x"} for name in "ab"]
    assert load(pandas.DataFrame(rows).to_json(orient=orient), name="items.json") == load(*rows)


def test_a_png_with_a_large_colour_profile_loads(load, tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png", icc_profile=bytes(2 * 2**20))
    assert load({"answer": "x"})[0].question.photo.size == (40, 40)


def test_a_need_is_read_only_where_it_is_a_surveys(load):
    rows = [{"answer": "x"} | own for own in ({"need": "none"}, {"need": None}, {}, {"need": "urgent"})]
    assert [sample.need for sample in load(*rows)] == ["none", None, None, None]
