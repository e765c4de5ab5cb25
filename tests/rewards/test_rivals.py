"""The rival rewards in the real trainer, on scripted rollouts, against arithmetic by hand.

The four rollouts make 2, 0, 2 and 1 calls, and the last is wrong. P(gold) is (1 + 3 x gap) / 4, so the
useful crop raises it by 0.3 and the convincing one by 0.735. Random crops and second calls add nothing.
"""

from statistics import fmean, stdev

import pytest
import training
from pytest import approx
from scripted import call
from training import RIGHT, USEFUL, WRONG, by_turn, rolled_out

from veg_rl import InputError
from veg_rl.rewards.rivals import RIVALS, Sibling

TURNS, OUTCOMES = (3, 1, 3, 2), (0.5, 0.5, 0.5, -1.5)
ALONE = {"step_weight": 0, "stop_weight": 0}


def standardised(*values):
    return [(value - fmean(values)) / stdev(values) for value in values]


def on_every_turn(*values):
    return [[value] * turns for value, turns in zip(values, TURNS, strict=True)]


def with_outcomes(*terms):
    return on_every_turn(*(a + b for a, b in zip(OUTCOMES, terms, strict=True)))


def igpo():
    a, b, c, d, e, f, g, h, i = standardised(0.3, 0, 1, 1, 0.735, 0, 1, 0.3, 0)
    return [[a + b + c, b + c, c], [d], [e + f + g, f + g, g], [h + i, i]]


# CounterCredit's prices: 0.5 x (0.3 - 0.05) - 0.05, 0, 0.5 x (0.735 - 0.05) - 0.05, and -0.05.
PRICES = 0.075, 0, 0.2925, -0.05
EXPECTED = {
    "countercredit": with_outcomes(*(price - fmean(PRICES) for price in PRICES)),
    "hdpo": with_outcomes(*(0.15 * z for z in standardised(1 / 3, 1, 1 / 3)), 0),
    "deepeyes": on_every_turn(*standardised(2, 0.8, 2, 0)),
    "igpo": igpo(),
}


@pytest.mark.parametrize("rival", RIVALS)
def test_each_turn_has_the_published_advantage(build, rival):
    trainer = build(rival=rival, **ALONE)
    assert by_turn(trainer, rolled_out(trainer)) == [approx(own, abs=2e-3) for own in EXPECTED[rival]]


def test_countercredit_reads_the_answer_after_the_turns_reasoning(build, monkeypatch):
    """The reasoning alone gives a gap of 0.2, or half of what the crop gives."""
    planted = training.planted_gap

    def gap(conversation):
        return 0.2 if "hunch" in str(conversation.messages[-1].parts) else planted(conversation)

    monkeypatch.setattr(training, "planted_gap", gap)
    scripts = [["hunch " + call(USEFUL), RIGHT], [call(USEFUL), RIGHT], [WRONG], [WRONG]]
    episodes = rolled_out(build(scripts, rival="countercredit", **ALONE))["episodes"]
    assert [e.rival_gains for e in episodes] == [approx((0.15,)), approx((0.3,)), (), ()]


@pytest.mark.parametrize("rival", RIVALS)
def test_a_group_with_nothing_to_tell_apart_has_no_advantage(rival):
    wrong = [Sibling(False, 2, calls, calls, (0.0,)) for calls in (1, 2)]
    assert RIVALS[rival].advantages(wrong, 1) == [[0, 0], [0, 0]]
    assert RIVALS[rival].advantages([], 1) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rival": "igpo"}, "set `step_weight`"),
        ({"rival": "ppo", **ALONE}, "should be 'countercredit'"),
        ({"rival_weight": 1}, "needs a `rival`"),
        ({"rival": "hdpo", "reward_funcs": [len], **ALONE}, "no other reward term"),
    ],
)
def test_what_a_rival_would_ignore_is_refused(build, settings, cause):
    with pytest.raises(InputError, match=cause):
        build(**settings)
