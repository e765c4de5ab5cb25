"""Items with several images, and video as a list of frames."""

import base64
import hashlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import scouts
from layouts import table
from PIL import Image
from scripted import Planted, small_dialect, write_items

from veg_rl import InputError
from veg_rl.audit import AuditSettings, run_audit
from veg_rl.audit.figures.comparison import _content
from veg_rl.audit.store.folder import Run
from veg_rl.data import fingerprint, load_samples, shuffle_options, split_by_image
from veg_rl.data.items import check_held_out, with_joined_clusters
from veg_rl.gating import train_gate
from veg_rl.gating.fit.training import digests, refuse_seen
from veg_rl.images import View
from veg_rl.protocol import Failure
from veg_rl.seeds import seed_for

ASKED = {"question": "What moved?", "answer": "the van"}
PAIR = ["1.png", "2.png"]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Image N is 100 N pixels wide."""
    monkeypatch.setenv("VEG_RL_CACHE", str(tmp_path / "cache"))
    for number in range(1, 7):
        Image.new("RGB", (100 * number, 50)).save(tmp_path / f"{number}.png")
    return lambda *rows, name="items.jsonl": load_samples(table(tmp_path / name, list(rows)))


def shown(sample):
    return [photo.size.width // 100 for photo in sample.question.photos]


def on(*numbers, **cells):
    return ASKED | {"images": [f"{number}.png" for number in numbers]} | cells


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "van"}]}


@pytest.mark.parametrize("name", ["items.jsonl", "items.csv", "items.parquet"])
@pytest.mark.parametrize(
    ("cells", "video"),
    [
        ({"image": PAIR}, False),
        ({"image_2": "2.png", "image_1": "1.png", "image_3": None}, False),
        ({"images": PAIR, "is_video": True}, True),
        ({"frames": PAIR, "video": "source.mp4"}, True),
        ({"frames": 2, "video": PAIR}, True),
        ({"videos": [PAIR]}, True),
        ({"videos": [{"video": PAIR}]}, True),
    ],
)
def test_each_layout_gives_the_images_in_order(load, name, cells, video):
    (sample,) = load(ASKED | cells, name=name)
    assert (shown(sample), sample.question.video) == ([1, 2], video)


def test_a_row_may_point_to_the_embedded_images_of_another(load, tmp_path):
    both = [base64.b64encode((tmp_path / name).read_bytes() + bytes(999)).decode() for name in PAIR]
    rows = [ASKED | {"index": index, "image": image} for index, image in enumerate([1, both, 1])]
    assert list(map(shown, load(*rows, name="kit.tsv"))) == [[1, 2]] * 3


def test_a_conversation_gives_the_images_in_its_parts(load, caplog):
    first, second = {"type": "image", "image": "1.png"}, {"type": "image_url", "image_url": {"url": "2.png"}}
    pair, clip = load(
        chat({"text": "Before: "}, first, {"text": " After: "}, second, {"text": " What moved?"}),
        chat({"type": "video", "video": PAIR}, {"text": "What moved?"}),
        chat({"type": "video", "video": "clip.mp4"}, {"text": "What moved?"}),
    )
    assert (shown(pair), pair.question.text) == ([1, 2], "Before: [image 1] After: [image 2] What moved?")
    assert (shown(clip), clip.question.text, clip.question.video) == ([1, 2], "What moved?", True)
    assert "1 row left out for a video file" in caplog.text


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        ({"question": "<image>\n<image>\nWhat moved?"}, "What moved?"),
        ({"question": "What is in <image 2> but not <image 1>?"}, "What is in [image 2] but not [image 1]?"),
        ({"question": "Is <image> older than <image>?"}, "Is [image 1] older than [image 2]?"),
        ({"question": "<video>\nWhat is in <image 2>?", "is_video": True}, "What is in [frame 2]?"),
        ({"hint": "See <image>.", "question": "Is <image> it?"}, "See [image 1].\nIs [image 2] it?"),
    ],
)
def test_a_marker_is_dropped_or_names_its_image(load, cells, text):
    assert load(on(1, 2, **cells))[0].question.text == text


@pytest.mark.parametrize(
    "cells",
    [
        {"question": "Which is like <image>?", "options": ["<image>", "<image>"]},
        {"question": "Which is like <image 1>?", "options": "['<image 2>', '<image 3>']"},
        {"question": "Which is like <image>?", "A": "<image>", "B": "<image>"},
        {"question": "Which is like <image>?\nA. <image>\nB. <image>"},
    ],
)
def test_an_option_keeps_its_image_when_shuffled(load, cells):
    (sample,) = load(on(1, 2, 3, answer="B", **cells))
    assert sample.question.text == "Which is like [image 1]?"
    shuffled = [shuffle_options(sample, seed) for seed in range(12)]
    assert {(s.question.options, s.answer, *shown(s)) for s in shuffled} == {
        (("[image 2]", "[image 3]"), "B", 1, 2, 3),
        (("[image 3]", "[image 2]"), "A", 1, 2, 3),
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ASKED | {"video": "clip.mp4"}, "extract the video's frames"),
        (ASKED | {"image": "clip.MP4"}, "is a video file"),
        (ASKED | {"videos": [PAIR, PAIR]}, "holds 2 videos"),
        (ASKED | {"image_1": "1.png", "image_3": "2.png"}, "is empty, and a later one is not"),
        (ASKED | {"image_0": "1.png", "image_1": "2.png"}, "from `image_1`"),
        (on(1, 9), r"9\.png does not exist"),
        (on(1, 2, question="What is in <image 3>?"), "numbered 1 to 2"),
        (on(1, 2, question="Is <image> the older?"), "1 `<image>` markers for 2 images"),
        (on(1, 2, boxes=[[1, 2, 30, 40]]), "give `box_image`"),
        (on(1, 2, answer_boxes=[[1, 2, 30, 40]]), "give `box_image`"),
        (on(1, 2, target_instances=[[1, 2, 30, 40]]), "give `box_image`"),
        (on(1, 2, box_image=2), "from 0 to 1, not '2'"),
        (on(1, 2, box_image=-1), "from 0 to 1"),
        (on(1, box_image=1), "from 0 to 0"),
        (on(1, 2, boxes=[[110, 2, 130, 40]], box_image=0), "inside the 100x50 image"),
    ],
)
def test_a_bad_row_is_named(load, row, cause):
    with pytest.raises(InputError, match=rf"items\.jsonl, line 1: .*{cause}"):
        load(row)


def test_boxes_lie_in_the_image_that_the_row_names(load):
    (sample,) = load(on(1, 2, boxes=[[110, 2, 130, 40]], answer_boxes=[[150, 0, 200, 9]], box_image=1))
    assert (sample.boxes, sample.answer_boxes) == (((110, 2, 130, 40),), ((150, 0, 200, 9),))
    assert sample.boxed_photo.size.width == 200


def test_an_item_of_one_image_is_identified_by_that_image_alone(load, tmp_path, caplog):
    digest = hashlib.sha256((tmp_path / "1.png").read_bytes()).hexdigest()[:32]
    name = f"{seed_for(digest, 'What moved?'):016x}"
    content = json.dumps([[name, digest, "What moved?", [], "the van", []]])
    for cells in ({}, {"is_video": True}, {"video": "a.mp4"}, {"box_image": "drawn.png"}, {"frames": PAIR}):
        assert fingerprint(load(on(1, **cells))) == hashlib.sha256(content.encode()).hexdigest()[:32]
    (warning,) = caplog.messages
    assert "`frames` is not shown" in warning


def test_every_image_the_video_flag_and_box_image_identify_an_item(load):
    rows = on(1), on(1, 2), on(1, 3), on(1, 2, 3), on(1, 3, 2), on(1, 2, is_video=True), on(1, 2, box_image=1)
    samples = [load(row)[0] for row in rows]
    alike = [replace(sample, id="a") for sample in samples]
    assert len({s.id for s in samples}) == len({fingerprint([s]) for s in alike}) == 7
    assert len(set(map(_content, alike))) == 6  # boxes do not make it another question


def test_items_that_share_any_image_are_one_cluster_and_are_never_split(load):
    samples = load(on(1, 2), on(3, 2), on(3), on(4, 5), on(6, 5, cluster="shop"))
    units = [sample.unit for sample in with_joined_clusters(samples)]
    assert units[:3] == [units[0]] * 3 and units[3:] == ["cluster shop"] * 2 != units[:2]
    assert with_joined_clusters(samples[::-1])[::-1] == with_joined_clusters(samples)
    for seed in range(5):
        assert sorted(map(len, split_by_image(samples[:4], 0.5, seed))) == [1, 3]


def test_a_later_image_counts_as_seen_in_training_and_by_a_gate(load):
    trained, shared, fresh = load(on(1, 2), on(3, 2), on(3, 4))
    with pytest.raises(InputError, match=f"1 of the 2 audit items, such as '{shared.id}'"):
        check_held_out([trained], [shared, fresh])
    gate = SimpleNamespace(images=digests(trained.question.photos), clusters=[])
    with pytest.raises(InputError, match="1 of the 2 items"):
        refuse_seen(gate, [shared, fresh], "items")


class FirstImage:
    """Decodes every image of a question, and shows the first to a scripted model that expects one."""

    def __init__(self, model):
        self.model, self.describe = model, model.describe

    def generate(self, requests):
        return [self._reply(request, self.model.generate) for request in requests]

    def score(self, requests):
        return [self._reply(request, self.model.score) for request in requests]

    def _reply(self, request, serve):
        system, user, *rest = request.conversation.messages
        later = [part for part in user.parts if isinstance(part, View)][1:]
        try:
            for view in later:
                view.render()
        except InputError as error:
            return Failure(str(error))
        user = replace(user, parts=tuple(part for part in user.parts if part not in later))
        conversation = replace(request.conversation, messages=(system, user, *rest))
        return serve([replace(request, conversation=conversation)])[0]


def test_an_audit_goes_on_once_a_failed_items_later_image_is_replaced(tmp_path):
    rows = [
        json.loads(line) | {"id": None, "boxes": None}
        for line in write_items(tmp_path, ["uses"] * 3).read_text().splitlines()
    ]
    path = table(tmp_path / "pairs.jsonl", [rows[0] | {"image": ["0.png", "2.jpg"]}, rows[1]])
    Image.open(tmp_path / "2.png").save(tmp_path / "2.jpg")
    whole = (tmp_path / "2.jpg").read_bytes()
    (tmp_path / "2.jpg").write_bytes(whole[: len(whole) // 2])

    def audit():
        return run_audit(
            FirstImage(Planted()), path, tmp_path / "run", dialect=small_dialect(), skip_check=True
        )

    assert audit()["errors"] == 1
    (tmp_path / "2.jpg").write_bytes(whole)
    assert audit()["errors"] == 0
    assert {record.sample for record in Run.open(tmp_path / "run").records} == set(load_samples(path))


def test_a_gate_remembers_every_image_of_its_audits(tmp_path):
    *samples, extra = load_samples(scouts.write_items(tmp_path, [*scouts.MIX * 44, scouts.MIX[0]]))
    samples[0] = replace(samples[0], question=replace(samples[0].question, more_photos=extra.question.photos))
    settings = AuditSettings(levels="step", counterfactuals=2)
    model = FirstImage(scouts.Scout())
    run_audit(model, samples, tmp_path / "run", settings, dialect=scouts.DIALECT, skip_check=True)
    assert extra.question.photo.digest in train_gate(tmp_path / "run", tmp_path / "gate", budget=0.05).images
