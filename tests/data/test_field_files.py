"""Item files, images and checkpoints in the forms that the field publishes."""

import json
import shutil

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scripted import Planted, make_samples, small_dialect, write_items
from test_data import write  # noqa: F401

from veg_rl import InputError
from veg_rl.audit import run_audit
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.data import load_samples
from veg_rl.data.rows import listed
from veg_rl.data.wording import take_apart
from veg_rl.images import Photo, View
from veg_rl.protocol import Failure

FREE = {"image": "p.png", "question": "Who signed?", "answer": "Okafor"}


@pytest.fixture
def load(write):  # noqa: F811
    return lambda *rows: load_samples(write(*rows))


def said(*texts, keys=("from", "value"), roles=("human", "gpt")):
    return [dict(zip(keys, (roles[at % 2], text), strict=True)) for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    "gold", ["<answer> 4 </answer>", "<think>2 + 2</think>\n<answer>\\boxed{4}</answer>", "$\\boxed{4}$"]
)
def test_a_gold_answer_loses_its_tags(load, gold):
    assert load(FREE | {"answer": gold})[0].answer == "4"
    assert load(FREE | {"answer": gold, "options": ["5", "4"]})[0].answer == "B"


def test_a_name_or_a_rare_letter_is_free_text_and_a_file_of_letters_is_not(load, caplog):
    for name in ("C. R. Okafor", "E. coli"):
        assert load(FREE | {"answer": name})[0].answer == name
    assert len(load(*[FREE] * 20, FREE | {"answer": "B"})) == 21
    assert "line 21: the answer 'B' looks like an option's letter" in caplog.text
    with pytest.raises(InputError, match=r"line 1: the answer 'B. Green' is an option's letter"):
        load(FREE | {"answer": "B. Green"}, FREE | {"answer": "A. Red"})


def test_published_boxes_are_read_clipped_or_dropped_and_counted(load, caplog):
    cells = [[1.5, 2, 30, 40]], [[90, -3, 120, 40]], [[200, 0, 300, 40], [5, 5, 5, 9], [1, 2, 3, 4]]
    boxes = [sample.boxes for sample in load(*(FREE | {"bboxs": cell} for cell in cells))]
    assert boxes == [((1, 2, 30, 40),), ((90, 0, 100, 40),), ((1, 2, 3, 4),)]
    assert "1 row with a box clipped" in caplog.text and "1 row with a box dropped" in caplog.text
    for cell in ("[[1, 2, 30, 40]]", [{"name": "lid", "bbox": [1, 2, 30, 40]}]):
        assert load(FREE | {"target_instances": cell})[0].boxes == ((1, 2, 30, 40),)
    halved = FREE | {"bboxs": [[20, 20, 60, 80]], "width": 200, "height": 100}
    assert load(halved)[0].boxes == ((10, 10, 30, 40),)


@pytest.mark.parametrize(
    "cells",
    [
        {"bbox": [1, 2, 3, 4]},
        {"gt_region": "1 2 3 4"},
        {"where": [[1, 2, 3, 4]]},
        {"x1": 1, "y1": 2, "x2": 3, "y2": 4},
    ],
)
def test_a_column_that_looks_like_boxes_is_never_dropped_in_silence(load, caplog, cells):
    assert load(FREE | {"boxer": "Ali", "sizes": [1, 2]})[0].boxes == () and not caplog.text
    assert load(FREE | cells)[0].boxes == () and f"no gold boxes, as `{next(iter(cells))}`" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"image": "p.png", "conversations": said("<image>\nWho signed?", "Okafor")},
        {"images": ["p.png"], "query": "Who signed?", "response": "Okafor"},
        {"image": "p.png", "prompt": "Who signed?", "answer": "Okafor", "response": "a model's guess"},
        {
            "images": ["p.png"],
            "messages": said("Who signed?", "Okafor", keys=("role", "content"), roles=("user", "assistant")),
        },
    ],
)
def test_conversations_load_like_plain_rows(load, row):
    assert load(row) == load(FREE)


def test_visual_cots_conversations_have_boxes_and_other_long_ones_are_counted(load, caplog):
    turns = said("<image>\nWho signed? Please provide the bounding box of it.", "[0.1]", "<image>", "Okafor")
    cot = {"image": ["p.png", "p.png###[1, 2, 30, 40]"], "conversations": turns}
    assert load(cot, cot | {"image": "p.png"}) == load(FREE | {"boxes": [[1, 2, 30, 40]]})
    assert "1 row left out for a conversation of several turns" in caplog.text


def test_a_recording_is_never_its_own_gold_answer(write, tmp_path):  # noqa: F811
    messages = said("Who?", "<answer>Eze</answer>", keys=("role", "content"), roles=("user", "assistant"))
    path = write({"id": "a", "image": "p.png", "messages": messages})
    with pytest.raises(InputError, match="line 1: `answer` is missing"):
        run_audit(Planted(), None, tmp_path / "run", trajectories=path, dialect="plain")


def test_an_answer_that_may_be_an_index_names_both_readings(load):
    row = FREE | {"choices": ["2", "3", "1", "4"], "answer": 1}
    assert load(row, FREE | {"choices": ["7", "9"], "answer": 9})[0].answer == "C"
    with pytest.raises(
        InputError, match=r"C\. As an index it would be B counting from 0 and A counting from 1"
    ):
        load(row, row)


@given(st.lists(st.text("ab '\",[]", min_size=1), min_size=1, max_size=30))
def test_a_list_as_numpy_prints_it(options):
    assert listed(str(np.array(options))) == options


def test_boxes_as_numpy_prints_them(load):
    four = np.array([1, 2, 30, 40])
    for cell in (str(four), str(np.array([four], float)), str([four.astype("int32")])):
        assert load(FREE | {"boxes": cell})[0].boxes == ((1, 2, 30, 40),)
    assert isinstance(listed(str(np.arange(2000))), str)  # it prints only the ends


def test_a_gold_option_that_stands_twice_is_warned_of(load, caplog):
    load(FREE | {"options": ["red", "blue", "red"], "answer": "A"})
    assert "gold option's text stands twice" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "question"),
    [
        ("Which? A. red; B. dark blue; C. green.", "Which?"),
        ("Which? (A) red, (B) dark blue, or (C) green", "Which?"),
        ("Which? A) red | B) dark blue | C) green", "Which?"),
        ("Which?\nA.red\nB.dark blue\nC.green", "Which?"),
        ("Which?\nA\u3001red\nB\u3001dark blue\nC\u3001green", "Which?"),
        ("Which?\nA. red\nB. dark blue\nC. green\nD. \nE.", "Which?"),
        ("Which?\nA. red\nB. dark blue\nC. green\nD. nan", "Which?"),
        ("The lid is ____ (A) red (B) dark blue (C) green", "The lid is ____"),
    ],
)
def test_options_in_the_question_lose_their_separators_and_blanks(prompt, question):
    assert take_apart(prompt)[:2] == (question, ("red", "dark blue", "green"))


def test_the_gold_letter_follows_its_option_past_a_blank_one(load):
    (sample,) = load(FREE | {"question": "Which?\nA. red\nB.\nC. green", "answer": "C"})
    assert (sample.question.options, sample.answer) == (("red", "green"), "B")
    assert take_apart("When?\nA.M. or P.M.\nB.C. or not") is None


def pixels(path):
    photo = Photo.open(path)
    return np.asarray(View(photo, photo.box, photo.size).render())


@pytest.mark.parametrize("name", ["p.png", "p.webp"])
def test_an_exif_block_that_does_not_parse_is_ignored(tmp_path, name):
    Image.new("RGB", (8, 4), "white").save(tmp_path / name, exif=b"Exif\0\0not a TIFF header")
    assert pixels(tmp_path / name).shape == (4, 8, 3)


def test_twelve_bits_in_sixteen_are_not_black_and_heic_has_a_remedy(tmp_path):
    Image.fromarray(np.array([[0, 2048, 4095]], np.uint16)).save(tmp_path / "p.png")
    assert pixels(tmp_path / "p.png")[0, :, 0].tolist() == [0, 128, 255]
    (tmp_path / "p.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(InputError, match="convert HEIC"):
        Photo.open(tmp_path / "p.heic")


class Rendering(Planted):
    """As a real backend does, it fails an item whose pixels cannot be read."""

    def _speak(self, conversation):
        try:
            conversation.views[0].render()
        except InputError as error:
            return Failure(str(error))
        return super()._speak(conversation)


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_repaired_image_costs_only_its_own_item(tmp_path, with_ids):
    data = write_items(tmp_path, ["uses"] * 4)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows[1]["image"] = "1.jpg"
    data.write_text("".join(json.dumps(row | ({} if with_ids else {"id": None})) + "\n" for row in rows))
    Image.open(tmp_path / "1.png").save(tmp_path / "1.jpg")
    whole = (tmp_path / "1.jpg").read_bytes()
    (tmp_path / "1.jpg").write_bytes(whole[: len(whole) // 2])

    def audit(model):
        return run_audit(model, data, tmp_path / "run", dialect=small_dialect(), skip_check=True)

    assert audit(Rendering())["errors"] == 1
    (tmp_path / "1.jpg").write_bytes(whole)
    summary = audit(again := Rendering())
    assert (summary["n"], summary["errors"]) == (4, 0)
    assert {request.conversation.views[0].photo.path for request in again.requests} == {
        str(tmp_path / "1.jpg")
    }
    Image.new("RGB", (200, 200)).save(tmp_path / "2.png")
    with pytest.raises(InputError, match=r"its finished item '\S+' has changed"):
        audit(Rendering())


def test_verls_adapter_beside_its_base_weights_is_never_ignored(checkpoint, tmp_path):
    merged = shutil.copytree(checkpoint(), tmp_path / "merged")
    config = tiny.save_adapter(merged, merged / "lora_adapter") / "adapter_config.json"
    settings = json.loads(config.read_text()) | {"base_model_name_or_path": None}
    config.write_text(json.dumps(settings))
    with pytest.raises(InputError, match="has an adapter in lora_adapter/"):
        Checkpoint.find(merged)
    adapter = Checkpoint.find(merged / "lora_adapter")
    assert adapter.base.name == str(merged) and adapter.load_model("float32").peft_config
    config.write_text(json.dumps(settings | {"lora_alpha": 0}))
    with pytest.raises(InputError, match="`lora_alpha` is 0"):
        Checkpoint.find(merged / "lora_adapter")


def test_a_chat_template_that_only_the_tokenizer_has_is_used(checkpoint, tmp_path):
    older = shutil.copytree(checkpoint(), tmp_path / "older")
    config, template = older / "tokenizer_config.json", (older / "chat_template.jinja").read_text()
    (older / "chat_template.jinja").unlink()
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    samples, options = make_samples(tmp_path, ["uses"]), {"dialect": small_dialect(), "crops": "gold"}
    audits = [
        run_audit(own, samples, tmp_path / f"{own.name}-run", **options) for own in (older, checkpoint())
    ]
    assert audits[0]["step"] == audits[1]["step"] and audits[0]["step"]["scored"] == 1
