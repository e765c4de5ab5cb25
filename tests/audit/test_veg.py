import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scripted import QUESTION, Recital, call, small_dialect

from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import run
from veg_rl.agent.tools.tool import elsewhere
from veg_rl.audit import Thresholds
from veg_rl.audit.figures.readout import Readout
from veg_rl.audit.levels.probe import Counterfactual, Evidence, Probe
from veg_rl.audit.levels.veg import Diagnosis, Step
from veg_rl.images import Box, Size
from veg_rl.nouns import Call, Ending, Group, Reading, Sample, Trajectory, Turn


def reading(gap):
    return Reading((math.log((1 + gap) / 2), math.log((1 - gap) / 2)))


def diagnose(g0, *steps, ending=Ending.ANSWERED, answer="A"):
    """Each step is (gap after, gaps after its counterfactuals); no counterfactuals at all is `None`."""
    calls = tuple(Call(i, error="bad" if swaps is None else None) for i, (_, swaps) in enumerate(steps))
    evidence = Evidence(
        tuple(map(reading, [g0, *(after for after, _ in steps)])),
        tuple(tuple(Counterfactual((), 0, reading(g)) for g in swaps or ()) for _, swaps in steps),
    )
    return Diagnosis(
        Sample("x", QUESTION, "A"), Trajectory((), calls, ending, answer), evidence, Thresholds()
    )


def test_a_reading_is_normalised_over_the_options_alone():
    scores = Reading(tuple(math.log(p) for p in (0.05, 0.25, 0.15, 0.05)))
    assert scores.mass == approx(0.5) and scores.leader == 1
    assert [scores.gap(1), scores.gap(2)] == approx([0.2, -0.2])
    assert Reading((-2000.0, -2001.0)).gap(0) == approx(math.tanh(0.5))


USEFUL, USELESS, NO_SWAP, MALFORMED = (0.9, [0, 0, 0]), (0.0, [0, 0, 0]), (0.9, []), (0.0, None)


@pytest.mark.parametrize(
    ("diagnosis", "group"),
    [
        (diagnose(0.99), Group.NO_CALL),
        (diagnose(0.96, (0.99, [-0.9] * 3)), Group.MODE1),  # it knew, however much a random crop confuses it
        (diagnose(0.96, NO_SWAP), Group.MODE1),
        (diagnose(0, MALFORMED, MALFORMED), Group.MODE1),
        (diagnose(0, USELESS, ending=Ending.CALL_LIMIT), Group.MODE1),
        (diagnose(0, (0.009, [0, 0, 0])), Group.MODE1),
        (diagnose(0, NO_SWAP, MALFORMED, ending=Ending.CALL_LIMIT), Group.UNSCORED),
        (diagnose(0, USEFUL, ending=Ending.CALL_LIMIT), Group.MODE2),
        (diagnose(0, USEFUL, ending=Ending.TOKEN_LIMIT), Group.MODE2),
        (diagnose(0, USEFUL, ending=Ending.NO_ANSWER), Group.MODE2),
        (diagnose(0, (0.96, [0, 0, 0]), MALFORMED), Group.MODE2),
        (diagnose(0, (0.011, [0, 0, 0])), Group.CALIBRATED),
        (diagnose(0, MALFORMED, USELESS, USEFUL, USEFUL, answer="B"), Group.CALIBRATED),
    ],
)
def test_the_first_matching_rule_gives_the_group(diagnosis, group):
    assert diagnosis.group is group


def test_veg_and_its_placebo_by_hand():
    step = Step(1, False, before=0.1, after=0.9, swapped=(0.4, 0.1, -0.2), epsilon=0.01)
    assert [step.dm_real, step.dm_cf, step.veg] == approx([0.8, 0, 0.8])
    assert [step.placebo(draw) for draw in range(3)] == approx(
        [v * math.sqrt(8 / 9) for v in (0.45, 0, -0.45)]
    )
    assert diagnose(0.1, (0.9, [0.4, 0.1, -0.2])).placebo == approx(1 / 3)


def test_the_readout_allows_for_sampling():
    coin_flips = [diagnose(0.2, answer=letter) for letter in "AAABB"]
    sampled = Readout.of(coin_flips, temperature=1)
    assert [sampled.agreement, sampled.expected_agreement] == approx([0.6, 0.6]) and not sampled.problems
    assert Readout.of(coin_flips, temperature=0).problems


@st.composite
def placements(draw):
    size = Size(draw(st.integers(1, 14)), draw(st.integers(1, 14)))
    x1, y1 = (draw(st.integers(0, side - 1)) for side in size)
    return Box(x1, y1, draw(st.integers(x1 + 1, size.width)), draw(st.integers(y1 + 1, size.height))), size


def least_overlapping(box, size):
    width, height = box.size
    every = [
        Box(x, y, x + width, y + height)
        for x in range(size.width - width + 1)
        for y in range(size.height - height + 1)
    ]
    least = min(map(box.overlap, every))
    return {other for other in every if box.overlap(other) == least}


@given(placements(), st.integers())
def test_a_counterfactual_overlaps_as_little_as_any_placement(placement, seed):
    assert elsewhere(*placement, seed) in least_overlapping(*placement)


def test_counterfactuals_are_drawn_evenly():
    box, size = Box(2, 3, 4, 5), Size(7, 8)
    draws = [elsewhere(box, size, seed) for seed in range(6600)]
    counts = [draws.count(other) for other in least_overlapping(box, size)]
    assert len(counts) == 33 and min(counts) > 150 and max(counts) < 250


def test_branches_differ_in_the_last_observation_alone_and_hold_nothing_later():
    dialect = small_dialect()
    model = Recital(
        call((0, 0, 45, 70)) + call((500, 500, 700, 600)), "<tool_call>?</tool_call>", "<answer>B</answer>"
    )
    trajectory = run(model, rollout(dialect, QUESTION, 0))
    model.requests.clear()
    evidence = run(model, Probe(dialect, QUESTION, trajectory).everything(3, seed=0))

    assert [len(swaps) for swaps in evidence.counterfactuals] == [3, 3, 0]
    real, swapped = [r.conversation for r in model.requests[:4]], [r.conversation for r in model.requests[4:]]
    assert [len(context.views) for context in real] == [1, 2, 3, 3]
    for context in real + swapped:
        assert context.messages[-1].parts == ("<answer>",)
        assert Turn("<answer>B</answer>") not in [part for m in context.messages for part in m.parts]
    for branch, context in zip(swapped, [real[1]] * 3 + [real[2]] * 3, strict=True):
        assert branch.messages[:-2] == context.messages[:-2]
        crop, other = context.views[-1], branch.views[-1]
        assert (other.size, other.box.size, crop.box.overlap(other.box)) == (crop.size, crop.box.size, 0)
