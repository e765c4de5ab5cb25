"""Models that run on, repeat themselves, get cut off, explain their answer or write in Chinese."""

from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import QUESTION, Planted, Recital, call, execute, make_samples, small_dialect
from training import RIGHT, USEFUL, WRONG, rolled_out, runs

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.answers import parse_answer
from veg_rl.agent.calls import write_call
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import run
from veg_rl.audit import report, run_audit
from veg_rl.images import Box, Photo, Size
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Ending
from veg_rl.protocol import Completion

DEEPEYES = load_dialect("deepeyes")
ZOOM = write_call(DEEPEYES.call, (100, 100, 300, 300))
BODY = ZOOM.removeprefix("<tool_call>")
ANSWER = "<answer>B</answer>"
OPEN = replace(QUESTION, options=())


def cut(text):
    return Completion(text, finished=False)


def play(*lines, dialect=DEEPEYES, question=QUESTION):
    return run(Recital(*lines), rollout(dialect, question, 0))


@pytest.mark.parametrize(
    "turn",
    [
        cut(ZOOM + BODY * 30),
        cut(ZOOM + "\n" * 999),
        cut(ZOOM * 20 + ZOOM[:30]),
        ZOOM + "\n\n\n<answer>C</answer>",
        ZOOM + "<think>It is surely C.</think><answer>C</answer>" + call(),
    ],
)
@pytest.mark.parametrize("per_turn", ["first", "all", "last"])
def test_a_call_runs_once_and_what_follows_it_is_dropped(turn, per_turn):
    dialect = DEEPEYES.model_copy(update={"call": DEEPEYES.call.model_copy(update={"per_turn": per_turn})})
    path = play(turn, ANSWER, dialect=dialect)
    assert [c.box for c in path.calls] == [Box(100, 100, 300, 300)] and path.answer == "B"
    assert path.turns[0].text == ZOOM and path.turns[0].ran_on


def test_a_closed_answer_counts_though_the_turn_runs_into_the_limit():
    assert play(cut(ANSWER + "\n" * 999)).answer == "B"
    assert play(cut("<answer>B")).ending is Ending.TOKEN_LIMIT
    plain = load_dialect("plain")
    assert play(cut("Answer: 12\n\n\n"), dialect=plain, question=OPEN).answer == "12"
    assert play(cut("Answer: 12"), dialect=plain, question=OPEN).ending is Ending.TOKEN_LIMIT


def test_a_call_that_is_cut_off_is_a_malformed_attempt():
    path = play(cut("<think>Too small.</think>" + ZOOM[:50]))
    assert [c.error for c in path.calls] == ["the call was cut off"] and path.ending is Ending.TOKEN_LIMIT


def test_reasoning_that_mentions_the_answer_tag_does_not_answer():
    path = play(
        f"I must end with an <answer> tag, after a look. {ZOOM}", "<answer>gate 4</answer>", question=OPEN
    )
    assert len(path.calls) == 1 and path.answer == "gate 4"
    assert play("<answer>gate 4</answer> That was the <answer> tag.", question=OPEN).answer == "gate 4"


JUNK = ["\n", " ", "addendum", "B", "{", "}", '"bbox_2d"', "[1, 2]", "</tool_call>", "</answer>", "</zoom>"]
JUNK += ["<think>", "</think>", "<tool_response>", "\N{CJK UNIFIED IDEOGRAPH-56FE}"]


@given(
    st.sampled_from(["deepeyes", "qwen3-vl", "mini-o3", "pixel-reasoner", "plain"]),
    st.booleans(),
    st.lists(st.sampled_from(JUNK)).map("".join),
    st.integers(0, 200),
    st.booleans(),
)
def test_what_runs_on_after_a_call_or_a_closed_answer_changes_nothing(name, calls, junk, length, finished):
    dialect = load_dialect(name)
    answer = f"{dialect.answer.prefix}B{dialect.answer.suffix}"
    box = (0.1, 0.1, 0.4, 0.4) if name == "mini-o3" else (100, 100, 400, 400)
    first = "<think>Hm.</think>" + (write_call(dialect.call, box) if calls else answer)
    if not (calls or dialect.answer.suffix):  # such an answer ends with its line
        first += "\n"
    clean = play(first, answer, dialect=dialect)
    untidy = play(Completion(first + junk[:length], finished), answer, dialect=dialect)
    assert (untidy.calls, untidy.answer, untidy.ending) == (clean.calls, "B", Ending.ANSWERED)
    assert len(clean.calls) == calls and (not calls or untidy.turns[0].text.rstrip() == first)


def test_tokens_that_ran_on_are_in_no_context_and_no_loss(checkpoint, sample, build):
    dialect = small_dialect()
    encoder = make_encoder(tiny.load(checkpoint())[1], dialect)
    said = call() + " 🙂 So: <answer>C</answer>"
    reply = Completion(said, True, tuple(encoder.tokenizer.encode(said + "<|im_end|>")))
    path = play(reply, ANSWER, dialect=dialect, question=sample.question)
    context = encoder.decode(encoder.encode(conversation(dialect, sample.question, path.until(1))).ids)
    assert call() + "<|im_end|>" in context and "So:" not in context

    trainer = build([[f"{call(USEFUL)} So: {WRONG}", RIGHT], [RIGHT], [RIGHT], [WRONG]])
    taught = [text for text, in_loss, _ in runs(trainer, rolled_out(trainer), 0) if in_loss]
    assert taught == [call(USEFUL), RIGHT + "<|im_end|>"]


@pytest.mark.parametrize("name", ["deepeyes", "plain", "pixel-reasoner"])
@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The answer is B since the lid is green.", "B"),
        ("The answer is B as the lid is green.", "B"),
        ("The correct answer is B.\nThis answer is based on the tint.", "B"),
        ("The answer is A or B.", None),
        ("The answer is A as well as B.", None),
        ("<answer>B\u3002</answer>", "B"),
        ("<answer>\uff08B\uff09</answer>", "B"),
        ("<answer>B\uff0c\u56e0\u4e3a\u76d6\u5b50\u662f\u7eff\u8272\u7684</answer>", "B"),
        ("<answer>\u7b54\u6848\u662fB</answer>", "B"),
        ("\u6240\u4ee5\u7b54\u6848\u4e3a\uff1a\u9009\u9879B\u3002", "B"),
        ("<answer>A\u3001C</answer>", None),
        ("<answer>\u7b54\u6848\u662fA\u6216C</answer>", None),
        ("<answer>A\u4e0d\u5bf9</answer>", None),
        ("Answer: $B$", "B"),
        ('{"why": "green", "answer": "B"}', "B"),
        ('The answer is "B".', "B"),
        ("`B`", "B"),
        ("There are \\boxed{3} lids. So the answer is B.", "B"),
        ("Answer: B\nfor there are \\boxed{3} lids.", "B"),
    ],
)
def test_answers_as_models_write_them(name, reply, letter):
    assert parse_answer(load_dialect(name), reply, QUESTION) == letter


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Each side is \\boxed{3}, so the answer is 12", "12"),
        ("Answer: 12\nas each side is \\boxed{3}.", "12"),
        ("The answer is therefore \\boxed{12}.", "12"),
    ],
)
def test_a_stated_free_text_answer_wins_over_working(reply, answer):
    assert parse_answer(load_dialect("plain"), reply, OPEN) == answer


def test_deepeyes_boxes_are_scaled_only_where_a_cap_has_shrunk_the_photo():
    photo = Photo("nowhere.png", "0", Size(2250, 1500))
    attempt = write_call(DEEPEYES.call, (2000, 1300, 2030, 1330)).removeprefix("<tool_call>")
    assert execute(DEEPEYES, photo, (), attempt, 0).box == (2000, 1300, 2030, 1330)
    halved, attempt = DEEPEYES.with_settings(max_pixels=1120 * 756), BODY
    assert execute(halved, Photo("nowhere.png", "0", Size(2240, 1512)), (), attempt, 0).box == (
        200,
        200,
        600,
        600,
    )


def test_a_run_under_the_earlier_deepeyes_opens_and_is_not_resumed(tmp_path):
    samples, now = make_samples(tmp_path, ["uses"] * 2), small_dialect("deepeyes")
    then = now.model_copy(
        update={"call": now.call.model_copy(update={"stop": False, "coordinates": "shown_pixels"})}
    )
    whole = run_audit(Planted(), samples, tmp_path / "run", dialect=then, skip_check=True)
    with pytest.raises(InputError, match=r"holds another run, which differs in dialect\.call"):
        run_audit(Planted(), samples, tmp_path / "run", dialect=now, skip_check=True)
    assert report(tmp_path / "run") == whole
