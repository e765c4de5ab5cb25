"""Our parsers on damaged input: each gives a result or its own kind of refusal, and never another error.

`make test` runs a few seeded cases. `make fuzz` runs many fresh ones, and also fails a case that is slow.
"""

import copy
import json
import os
import signal
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from scripted import OPTIONS, QUESTION, call, execute

from veg_rl import InputError
from veg_rl.agent import load_dialect, loading, tasks
from veg_rl.agent.answers import names_answer, parse_answer, states_answer
from veg_rl.agent.calls import MalformedCall, find_calls, read_program, write_call, write_named
from veg_rl.agent.dialect import NamedTool, Video
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tools import locate
from veg_rl.agent.tools.tool import Attempt
from veg_rl.data import load_samples
from veg_rl.gating.proxy.apis import Chat, Unjudged
from veg_rl.gating.proxy.history import History
from veg_rl.images import Box

CASES = int(os.environ.get("FUZZ_CASES", 0))
FILES = sorted((Path(loading.__file__).parent / "dialects").glob("*.yaml"))
DIALECTS = [load_dialect(path.stem) for path in FILES]
PIECES = [
    *"\0\r\n\t \"'\\{}[](),:.*$%&!#|-0A\ufeff\u2028\u0663\xb2\u0130",
    *(
        "<answer>",
        "</answer>",
        "<think>",
        "</think>",
        "\\boxed{",
        "\\text{",
        "answer is ",
        "option ",
        "(A) ",
        "A. ",
        "```",
    ),
    *(
        "NaN",
        "1e999",
        "9" * 5000,
        "null",
        "\\ud800",
        "${",
        "$image",
        "!!int ",
        "!!binary ",
        "&a ",
        "*a ",
        "2024-13-01",
        "<<: ",
    ),
]
ODD = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        10**30,
        0.5,
        1e308,
        "",
        "\ud800",
        "$x",
        "\0",
        "x" * 5000,
        [],
        {},
        [[]],
        [None],
        [{}],
        {"": None},
        [1, 2, 3, 4],
    ]
)


class Slow(Exception):
    pass


def fuzz(*strategies):
    def give_up(*_):
        raise Slow("a case took over 3 seconds")

    def decorate(test):
        @wraps(test)
        def limited(*arguments, **keywords):
            signal.signal(signal.SIGALRM, give_up)
            signal.alarm(3)
            try:
                test(*arguments, **keywords)
            finally:
                signal.alarm(0)

        if not CASES:
            return settings(max_examples=40)(given(*strategies)(test))
        # Shrinking a slow case would take that long at every step.
        return settings(max_examples=CASES, derandomize=False, phases=[Phase.generate])(
            given(*strategies)(limited)
        )

    return decorate


@st.composite
def damaged(draw, text):
    """With pieces put in, cut out or repeated."""
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(text)))
        end = min(len(text), start + draw(st.integers(0, 12)))
        piece = draw(st.sampled_from([*PIECES, "", text[start:end]]))
        times = draw(st.sampled_from([1, 1, 1, 2, 70, 20_000 if CASES else 200]))
        text = text[:start] + (piece * times)[:160_000] + text[draw(st.sampled_from([start, end])) :]
    return text


@st.composite
def altered(draw, content):
    """With a value or two, at any depth, replaced or removed."""
    content = copy.deepcopy(content)
    for _ in range(draw(st.integers(1, 2))):
        holders, places = [content], []
        for holder in holders:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            places += [(holder, key) for key in keys]
            holders += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
        holder, key = draw(st.sampled_from(places))
        if draw(st.integers(0, 5)) == 0:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(
                draw(ODD | damaged(holder[key]) if isinstance(holder[key], str) else ODD)
            )
    return content


def broken(content, write=json.dumps):
    return altered(content).map(write) | damaged(write(content))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    Image.new("RGB", (64, 48)).save((folder := tmp_path_factory.mktemp("fuzz")) / "a.png")
    return folder


@fuzz(st.sampled_from(DIALECTS), st.data())
def test_calls(dialect, data):
    syntax = dialect.call
    texts = damaged(write_call(syntax, (0, 0, 1, 1)))
    if syntax.function and not syntax.function.xml:
        content = json.loads(write_call(syntax, (0, 0, 1, 1))[len(syntax.open) : -len(syntax.close)])
        texts |= altered(content).map(lambda body: syntax.open + json.dumps(body) + syntax.close)
    for attempt in find_calls(dialect, data.draw(texts))[:12]:
        if syntax.program:
            with suppress(MalformedCall):
                assert read_program(syntax, attempt) in attempt
        elif not (made := execute(dialect, QUESTION.photo, [], attempt, 0)).malformed:
            assert made.box.overlap(QUESTION.photo.box) == 1 and min(made.views[0].size) > 0


@fuzz(st.sampled_from(DIALECTS), st.data())
def test_calls_of_named_tools(dialect, data):
    tools = NamedTool(name="ocr"), NamedTool(name="look_up", takes="arguments")
    dialect, syntax = dialect.model_copy(update={"tools": tools, "video": Video()}), dialect.call
    video = replace(QUESTION, more_photos=(QUESTION.photo,) * 3, video=True)
    texts = damaged(write_call(syntax, (0, 0, 1, 1), "ocr"))
    texts |= damaged(write_named(syntax, "look_up", {"query": "a"}))
    texts |= altered({"frames": [1, 4]}).map(lambda own: write_named(syntax, "select_frames", own))
    for attempt in find_calls(dialect, data.draw(texts))[:12]:
        made = tasks.run(None, locate(Attempt(dialect, video, [], attempt, 0, 0), run_code=False))
        assert made.malformed or made.views or made.passed_through or (syntax.program and not made.tool)
        assert all(view.box.overlap(view.photo.box) == 1 for view in made.views)


@fuzz(
    st.sampled_from(DIALECTS),
    st.sampled_from(
        ["<think>So.</think><answer>B. south</answer>", "\\boxed{\\text{B}}", "The answer is (B), not A."]
    ).flatmap(damaged),
)
def test_answers(dialect, text):
    for question in (QUESTION, replace(QUESTION, options=())):
        answer = parse_answer(dialect, text, question)
        assert answer is None or (answer in question.letters if question.options else answer.strip())
        assert {
            states_answer(dialect, text, question),
            names_answer(text, question, answer or "A"),
        } <= {True, False}


ROWS = [
    {
        "id": "a",
        "image": "a.png",
        "question": "Which?",
        "options": list(OPTIONS),
        "answer": "B",
        "boxes": [[1, 2, 30, 40]],
        "category": "c",
    },
    {
        "image": "a.png",
        "text": "Which?\n(A) north\n(B) south\nAnswer with the letter.",
        "label": "A",
        "bbox": [[1, 2, 3, 4]],
        "target_object": ["x"],
    },
    {
        "images": [{"path": "a.png", "bytes": None}],
        "prompt": [{"role": "user", "content": "<image>Which?"}],
        "reward_model": {"ground_truth": "north"},
        "extra_info": {"question": "Which?"},
    },
]
TABLE = 'id,image,question,A,B,answer,boxes\n1,a.png,"Which, then?",north,south,B,"[[1, 2, 30, 40]]"\n'


@fuzz(
    st.tuples(st.just("a.jsonl"), st.sampled_from(ROWS).flatmap(broken))
    | st.tuples(st.just("a.csv"), damaged(TABLE)),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_data_files(folder, file, encoding):
    (path := folder / file[0]).write_bytes(file[1].encode(encoding, "surrogatepass"))
    try:
        samples = load_samples(path)
    except InputError as error:
        assert file[0] in str(error)
        return
    for sample in samples:
        assert sample.free_text or sample.answer in sample.question.letters
        assert all(box.overlap(sample.question.photo.box) == 1 for box in sample.boxes)
        json.dumps(
            [sample.id, sample.question.text, sample.question.options, sample.answer, sample.category],
            ensure_ascii=False,
        ).encode()


@fuzz(
    st.sampled_from([yaml.safe_load(path.read_text()) for path in FILES]).flatmap(
        lambda content: broken(content, yaml.safe_dump)
    )
)
def test_dialect_files(folder, text):
    (path := folder / "a.yaml").write_bytes(text.encode(errors="surrogatepass"))
    try:
        dialect = load_dialect(path)
    except InputError:
        return
    # One that loads must work.
    slot = answer_slot(
        dialect, conversation(dialect, QUESTION, calls_at(dialect, QUESTION, [Box(10, 10, 200, 200)]))
    )
    assert len(slot.views) == 2 and len(set(as_answers(dialect, "A", "B"))) == 2 and dialect.model_dump_json()


IMAGE = {
    "type": "image_url",
    "image_url": {"url": "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="},
}
TOOL_CALL = {
    "id": "1",
    "function": {
        "name": "image_zoom_in_tool",
        "arguments": '{"bbox_2d": [1, 2, 300, 400], "label": "", "img_idx": 0}',
    },
}
REQUEST = {
    "model": "m",
    "stream": False,
    "stop": ["x"],
    "messages": [
        {"role": "user", "content": [IMAGE, {"type": "text", "text": "Which?\nA. north\nB. south"}]},
        {"role": "assistant", "content": call()},
        {"role": "user", "content": [IMAGE]},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        {"role": "tool", "content": "done"},
    ],
}


@fuzz(st.sampled_from(DIALECTS), broken(REQUEST))
def test_proxy_requests(dialect, text):
    with suppress(Unjudged):
        history = History.of(text.encode(errors="surrogatepass"), dialect, Chat())
        question = history.question((640, 480))
        assert len(history.calls(dialect, question)) == sum(map(len, history.turns))
        assert len(question.letters) == len(question.options) and min(question.photo.size) > 0
