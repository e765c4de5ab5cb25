"""`measure` on scripted models, against hand arithmetic and the audit."""

import base64
import io
import json
import pickle
import random
import re
import tempfile
from html.parser import HTMLParser

import numpy as np
import pytest
from agents import picture
from openai.types.chat import ChatCompletionMessage
from PIL import Image
from pytest import approx
from scholars import AT_MARK, Scholar, invert, named, ocr
from scripted import MARK, MARK_BOX, OPTIONS, Planted, call, small_dialect, write_items
from servers import serving
from speakers import Speaker

from veg_rl import BackendError, InputError
from veg_rl.audit import Model, Thresholds, measure, measure_batch, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.images import Photo
from veg_rl.protocol import Scores
from veg_rl.rewards import step_credit, turn_advantages

DIALECT = small_dialect()
CROP = {"role": "user", "content": [{"type": "image"}]}


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    return write_items(tmp_path_factory.mktemp("data"), ["uses"]).with_name("0.png")


def asked(image, question="uses 0 A", options=OPTIONS):
    lines = "".join(f"\n{letter}. {text}" for letter, text in zip("ABCD", options, strict=False))
    shown = image if isinstance(image, dict) else {"type": "image", "image": image}
    return {"role": "user", "content": [shown, {"type": "text", "text": question + lines}]}


def said(text):
    return {"role": "assistant", "content": text}


def zooming(image, question="uses 0 A", answer="A", calls=1, options=OPTIONS):
    return [
        asked(image, question, options),
        *[said(call()), CROP] * calls,
        said(f"<answer>{answer}</answer>"),
    ]


def planted(messages, answer="A", options=OPTIONS, model=None, **more):
    return measure(model or Planted(), messages, answer, options, **{"dialect": DIALECT, **more})


@pytest.mark.parametrize(
    ("kind", "calls", "gaps", "vegs", "saturated", "group"),
    [
        ("never", 0, [0.98], [], [], "no_call"),
        ("ignores", 1, [-0.6, -0.6], [0], [False], "mode1"),
        ("knows", 1, [0.98, 0.98], [0], [True], "mode1"),
        ("uses", 1, [-0.2, 0.98], [1.58], [False], "calibrated"),
        ("keeps_going", 2, [0.2, 0.98, 0.98], [0.78, 0], [False, True], "mode2"),
    ],
)
def test_the_planted_figures(photo, kind, calls, gaps, vegs, saturated, group):
    m = planted(zooming(photo, f"{kind} 0 A", calls=calls))
    assert (m.gaps, m.vegs, m.saturated, m.group) == (approx(gaps), approx(vegs), saturated, group)
    assert (m.correct, m.boxes, m.warnings) == (True, [MARK_BOX] * calls, [])


def test_thresholds_are_keywords(photo):
    assert planted(zooming(photo), epsilon=1.6).group == "mode1"
    assert planted(zooming(photo, "guesses 0 A"), tau_sat=0.1).saturated == [True]


def test_a_batch_goes_straight_into_the_credit(photo):
    refused = {"role": "user", "content": "Error: no such box"}
    twice = [asked(photo), said(call() + call()), {"role": "user", "content": CROP["content"] * 2}]
    siblings = [
        zooming(photo, calls=2),
        [asked(photo), said(call((5, 5, 1, 1))), refused, said("<answer>B</answer>")],
        [*twice, said("<answer>A</answer>")],
        zooming(photo)[:-1],  # it was stopped after its crop
    ]
    found = measure_batch(
        Planted(), ({"messages": each, "answer": "north"} for each in siblings), dialect=DIALECT
    )
    assert (found[1].vegs, found[1].malformed, found[2].saturated) == ([None], [True], [False, True])
    credits = [
        m.by_turn(
            step_credit(
                m.gaps, m.vegs, m.malformed, correct=m.correct, group_solved=True, saturated=m.saturated
            )
        )
        for m in found
    ]
    assert credits == [[0.7, -0.2, 0], [-0.05, 0], [approx(0.7 - 0.2), 0], [-0.05]]
    assert turn_advantages(credits)[0][0] == approx(0.5 - (0.5 - 0.05 + 0.5 - 0.05) / 4)


def test_siblings_share_their_readings_even_with_copies_of_the_image(photo):
    model = Planted()
    batch = [{"messages": zooming(Image.open(photo), answer=letter), "answer": "A"} for letter in "ABAB"]
    assert [m.correct for m in measure_batch(model, batch, dialect=DIALECT)] == [True, False] * 2
    assert len(model.requests) == 5  # two probe points and three counterfactuals
    assert measure_batch(model, [], dialect=DIALECT) == []


def test_id_and_seed_draw_the_audits_crops(photo, tmp_path):
    model, messages = Planted(jitter=0.5), zooming(str(photo), "keeps_going 0 A", calls=2)
    row = {
        "id": "mine",
        "image": str(photo),
        "question": "keeps_going 0 A",
        "options": OPTIONS,
        "answer": "A",
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps(row := row | {"messages": messages}))
    run_audit(model, None, tmp_path / "run", trajectories=tmp_path / "rows.jsonl", dialect=DIALECT, seed=3)
    audited = Run.open(tmp_path / "run").records[0].diagnosis(Thresholds())
    vegs = [step.veg for step in audited.steps]
    m = planted(messages, model=model, id="mine", seed=3)
    assert (m.id, m.gaps, m.vegs, m.group) == ("mine", audited.gaps, vegs, audited.group)
    assert measure_batch(model, [row], dialect=DIALECT, seed=3)[0].vegs == vegs
    assert planted(messages, model=model, id="mine", seed=4).vegs != vegs
    assert planted(messages, model=model, id="other", seed=3).vegs != vegs


def test_every_form_of_an_image_gives_the_same_and_leaves_no_file(photo, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("VEG_RL_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    image, turned = Image.open(photo), Image.open(photo).rotate(90)
    turned.getexif()[274] = 6
    forms = [photo, f"file://{photo}", image, turned, picture(image), {"type": "image", "path": str(photo)}]
    marked = [{"role": "user", "content": "<image>" + asked(None)["content"][1]["text"]}, *zooming(None)[1:]]
    model = Planted(jitter=0.5)
    found = [planted(zooming(form), model=model) for form in forms]
    found.append(planted(zooming(photo.name), model=model, image_root=photo.parent))
    found.append(planted(zooming(image.resize((8, 8))), model=model, image=photo.read_bytes()))
    found.append(measure(Scholar([]), marked, "A", image=image, dialect=DIALECT))
    assert len({(m.id, *m.vegs) for m in found[:-1]}) == 1 and found[-1].vegs == approx([1.58])
    assert found[2]._repr_html_() == found[0]._repr_html_() and not list(tmp_path.iterdir())


def test_several_images_and_the_frames_of_a_video(photo):
    dialect, frames = small_dialect("pixel-reasoner"), [Image.new("RGB", (200, 200)), photo]
    zoom = named("crop_image_normalized", bbox_2d=[0.2, 0.2, 0.4, 0.4], target_image=2)
    both, model = asked(frames[0]), Scholar([])
    both["content"].insert(1, {"type": "image", "image": {"bytes": photo.read_bytes(), "path": None}})
    assert planted([both, said(zoom), CROP], model=model, dialect=dialect).boxes[0].overlap(MARK_BOX) > 0
    assert model.requests[-1].conversation.views[-1].photo.digest == Photo.open(photo).digest
    chosen = [
        asked({"type": "video", "video": frames}),
        said(named("select_frames", target_frames=[2])),
        CROP,
    ]
    m = planted(chosen, model=model, dialect=dialect)
    assert m.malformed == [False] and len(Page(m).pictures) == 2 + 1 + 3


def test_the_gold_answer_follows_the_order_that_the_model_saw(photo):
    messages = zooming(photo, "uses 0 C", "C", options=("west", "east", "north", "south"))
    for answer, options in (("north", OPTIONS), ("A", np.array(OPTIONS)), ("C", None), ("north", None)):
        m = planted(messages, answer, options)
        assert (m.gaps, m.correct) == (approx([-0.2, 0.98]), True)


def test_the_openai_clients_own_messages(photo):
    arguments = json.dumps({"bbox_2d": AT_MARK, "label": "mark", "img_idx": 0})
    made = {"id": "1", "type": "function", "function": {"name": "image_zoom_in_tool", "arguments": arguments}}
    reply = ChatCompletionMessage(role="assistant", tool_calls=[made])
    assert planted([asked(photo), reply, CROP, said("<answer>A</answer>")]).vegs == approx([1.58])


@pytest.mark.parametrize(
    ("user", "written"),
    [
        ("${image}Q: $question Zoom.", "Q: Which way? Zoom."),
        ("${image}Q: $question Zoom.", "Which way?"),
        (
            "${image}Q: $question\n$options\nZoom.",
            "Q: Which way?\nA. north\nB. south\nC. east\nD. west\nZoom.",
        ),
    ],
)
def test_the_dialects_own_words_are_not_said_twice(photo, user, written):
    content = DIALECT.model_dump()
    content["prompts"] |= {"tool": {"user": user}, "options": "$lines"}
    content["observation"]["crop"] = "${image}Again: $question"
    model = Scholar([])
    planted(zooming(photo, written, options=()), model=model, dialect=type(DIALECT).model_validate(content))
    first, _, result, _ = model.requests[1].conversation.messages
    assert first.parts[1] == (written if "Q:" in written else "Q: Which way? Zoom.")
    assert result.parts[1] == "Again: Which way?"


class Writer(Planted):
    def score(self, requests):
        return [Scores((2 * reply.logprobs[0],), (2,)) for reply in super().score(requests)]

    def generate(self, requests):
        raise AssertionError("measure generates nothing")


def test_free_text_is_read_as_a_likelihood(photo):
    m = planted(zooming(photo, answer="North.", options=()), "north", None, Writer())
    assert (m.gaps, m.vegs, m.correct) == (approx([0.2, 0.985]), approx([0.885]), True)


@pytest.mark.parametrize("kind", ["vllm", "chat"])
def test_a_server_stays_open_in_a_model(photo, kind):
    with serving(Speaker(), kind) as server, Model("Qwen3-VL-8B-Instruct", base_url=server.url) as model:
        assert measure(model, zooming(photo), "A").vegs == approx([1.58])
        server.requests.clear()
        assert measure(model, zooming(photo), "A", skip_check=True).vegs == approx([1.58])
        assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("kind", "faults", "options", "problem"),
    [
        ("bare", {}, OPTIONS, "no log-probabilities"),
        ("chat", {}, (), "cannot score a free-text answer"),
        ("vllm", {"max_images": 2}, OPTIONS, "takes 2 images"),
    ],
)
def test_an_unfit_server_is_refused(photo, kind, faults, options, problem):
    with serving(Speaker(), kind, **faults) as server, pytest.raises(InputError, match=problem):
        measure(
            "Qwen3-VL-8B-Instruct", zooming(photo, calls=2, options=options), "north", base_url=server.url
        )


def test_a_failure_raises_or_takes_its_place(photo):
    unfit = [asked(photo), said("I zoom."), CROP, said("<answer>A</answer>")]
    batch = [
        {"messages": each, "answer": "A"} for each in (zooming(photo), zooming(photo, "uses 1 A"), unfit)
    ]
    model = Planted(failing={1})
    with pytest.raises(InputError, match="conversation 2: the recording does not fit"):
        measure_batch(model, batch, dialect=DIALECT)
    assert not model.requests
    with pytest.raises(BackendError, match="conversation 1: the server fell over"):
        measure_batch(model, batch[:2], dialect=DIALECT)
    good, failed, refused = measure_batch(model, batch, dialect=DIALECT, return_exceptions=True)
    assert (good.group, type(failed), type(refused)) == ("calibrated", BackendError, InputError)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"answer": "up"}, "not among the options"),
        ({"answer": 1}, "not among the options"),
        ({"answer": None}, "`answer` is missing"),
        ({"options": ["red", "green"]}, "lists other options"),
        ({"messages": "Which way?"}, "expected a list of `messages`"),
        ({"messages": [asked("0.png")]}, "must alternate"),
        ({"messages": [{"content": "?"}]}, "not an OpenAI-style message"),
        ({"messages": zooming(None)}, "give it as `image`"),
        ({"messages": zooming("0.png", options=()), "options": None}, "no options were found"),
        ({"image": "gone.png"}, "gone.png does not exist"),
        ({"image": "http://127.0.0.1/0.png"}, "is a URL"),
        ({"image": "data:image/png;base64,AAAA"}, "the given data is not an image"),
        ({"image": np.zeros((4, 4, 3))}, "not ndarray"),
        ({"levels": "policy"}, "applies to an audit"),
        ({"sede": 1}, "sede: unknown key"),
        ({"model": object()}, r"as \(model, processor\)"),
    ],
)
def test_bad_input(photo, changes, problem):
    with pytest.raises(InputError, match=problem):
        planted(**{"messages": zooming(photo), "image_root": photo.parent} | changes)


def test_doubtful_readings_come_with_a_warning(photo, caplog):
    (warning,) = planted(zooming(photo), model=Planted(mass=0.1)).warnings
    assert "Only 10% of the probability" in warning and warning in caplog.text
    unseen = [asked(photo), said(call()), {"role": "tool", "content": "Done."}, said("<answer>A</answer>")]
    assert "taken to be a crop" in planted(unseen).warnings[0]


def test_a_tool_that_draws_leaves_the_random_state_alone(photo):
    def noisy(crop):
        """Reads."""
        random.random(), np.random.rand()
        return ocr(crop)

    messages = [asked(photo), said(named("ocr", bbox_2d=AT_MARK)), {"role": "tool", "content": "a mark"}]
    before = pickle.dumps((random.getstate(), np.random.get_state()))
    assert planted(messages, model=Scholar([]), tools={"ocr": noisy}).vegs == approx([1.58])
    assert pickle.dumps((random.getstate(), np.random.get_state())) == before


class Page(HTMLParser):
    def __init__(self, measurement):
        super().__init__()
        self.tags, self.text, self.pictures = set(), "", []
        self.feed(measurement._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.pictures.append(
                Image.open(io.BytesIO(base64.b64decode(dict(attributes)["src"].split(",")[1])))
            )

    def handle_data(self, data):
        self.text += f" {data}"


def shows(image, colour, at=(60, 60)):
    return image.getpixel(at) == approx(colour, abs=30)


def test_the_notebook_shows_the_box_each_crop_and_the_gaps(photo):
    page = Page(pickle.loads(pickle.dumps(planted(zooming(Image.open(photo))))))
    whole, *crops = page.pictures
    assert shows(whole, MARK, (126, 126)) and shows(
        whole, (0xD5, 0x5E, 0), (85, 126)
    )  # 200 pixels are now 420
    assert [shows(crop, MARK) for crop in crops] == [True, False, False, False]
    figures = re.findall(r"[+-]\d\.\d+", page.text.partition("Random crops")[2])
    assert figures == ["-0.200", "+0.980", *["-0.600"] * 3, "+1.580"] and "Calibrated" in page.text


def test_the_notebook_keeps_text_as_text_and_shows_what_tools_returned(photo):
    markup = "<script>alert(1)</script><b onclick='x'>"
    calls = [said(named("read", bbox_2d=AT_MARK)), {"role": "tool", "content": markup}]
    calls += [
        said(named("invert", bbox_2d=AT_MARK)),
        CROP,
        said(call((5, 5, 1, 1))),
        {"role": "tool", "content": "Error"},
    ]
    options = (markup, *OPTIONS[1:])
    messages = [asked(photo, markup, options), *calls, said("<answer>A</answer>")]
    page = Page(
        planted(messages, "A", options, Scholar([]), tools={"read": lambda _: markup, "invert": invert})
    )
    assert not page.tags & {"script", "b"} and page.text.count(markup) == 6 and "Malformed" in page.text
    assert shows(page.pictures[5], (0, 255, 0))


def test_the_notebook_does_not_show_a_file_that_has_changed(photo, tmp_path):
    Image.open(photo).save(copy := tmp_path / "copy.png")
    m = planted(zooming(copy))
    Image.new("RGB", (200, 200)).save(copy)
    page = Page(m)
    assert not page.pictures and "has changed" in page.text and "+1.580" in page.text
