"""Grading is right both ways: other spellings of an answer pass, and other answers do not."""

from dataclasses import replace
from decimal import Decimal
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import QUESTION

from veg_rl.agent import load_dialect
from veg_rl.agent.answers import parse_answer
from veg_rl.agent.turns import read_turn
from veg_rl.matching import matches

SAME = [
    *[("12", "12.0"), ("12", "twelve"), ("21", "twenty-one"), ("0.5", ".50"), ("0.5", "1/2"), ("0.5", "½")],
    *[("1000", "1,000.00"), ("1000", "1e3"), ("5", "+5"), ("1,500,000", "1.5 million"), ("-3", "\u22123.0")],
    *[("12 kg", "12kg"), ("12 kg", "12.0 kilograms"), ("50%", "50 percent"), ("$12", "12 dollars")],
    *[
        ("O-", "o-."),
        ("6'", "6\u2032"),
        ('6"', "6''"),
        ("[0,1]", "[0, 1]"),
        ("red", '"Red"'),
        ("red", "(red)"),
    ],
    *[("coca-cola", "Coca Cola"), ("2nd", "second"), ("12", '"12"')],
]
DIFFERENT = [
    *[("2.5", "25"), ("O-", "O"), ("AB-", "AB+"), ("(12.50)", "12.50"), ("6'", '6"'), ("6'", "6")],
    *[("[0,1]", "(0,1)"), ("[0,1)", "[0,1]"), ("-3", "3"), ("007", "7"), ("50%", "50"), ("12 kg", "12 g")],
    *[("01.10.2020", "01.1.2020"), ("1/2", "2/4"), ("100", "1"), ("10.0", "1"), ("C#", "C"), ("$12", "€12")],
]


@pytest.mark.parametrize(("gold", "reply"), SAME)
def test_another_spelling_is_right(gold, reply):
    assert matches(reply, gold) and matches(gold, reply)


@pytest.mark.parametrize(("gold", "reply"), DIFFERENT)
def test_another_meaning_is_wrong(gold, reply):
    assert not matches(reply, gold) and not matches(gold, reply)


@given(*[st.decimals(-(10**7), 10**7, places=2)] * 2)
def test_numbers_match_just_where_they_are_equal(one, other):
    assert matches(f"{one:,.4f}", f"{one.normalize():f}")
    assert matches(f"{one:f}", f"{other:f}") == (Decimal(one) == Decimal(other))


@pytest.mark.parametrize(
    ("conclusion", "letter"),
    [
        ("The closest option is B. 14.", "B"),
        ("The best match is (B).", "B"),
        ("So I would choose B.", "B"),
        ("This corresponds to option B.", "B"),
        ("Therefore, option B is correct.", "B"),
        ("Final choice: B", "B"),
        ("The closest option is B or C.", None),
        ("I would choose a ruler.", None),
    ],
)
def test_a_choice_is_read_in_any_usual_wording(conclusion, letter):
    question = replace(QUESTION, options=("12", "14", "16", "18"))
    assert parse_answer(load_dialect("plain"), f"7 + 6.8 is 13.8.\n{conclusion}", question) == letter


def test_a_closing_tag_that_the_dialect_lacks_is_no_part_of_the_answer():
    dialect = load_dialect(str(files("veg_rl.demo") / "dialect.yaml"))
    assert parse_answer(dialect, "<answer>red</answer>", replace(QUESTION, options=())) == "red"


@pytest.mark.parametrize("end", ["", "\n</tool_call>"])
def test_a_call_with_no_opening_tag_is_still_a_call(end):
    body = f"<function=image_zoom_in_tool>\n<parameter=bbox_2d>\n[1, 2, 3, 4]\n</parameter>\n</function>{end}"
    act = read_turn(load_dialect("qwen3.5"), QUESTION, f"Look.\n{body}\nIt is B.", finished=True, tool=True)
    assert act.text == f"Look.\n{body}" and len(act.attempts) == 1 and act.attempts[0].startswith(body)
