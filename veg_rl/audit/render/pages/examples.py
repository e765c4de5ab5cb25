"""What the viewer shows of each item, and the selections of items that figures lead to."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any
from urllib.parse import urlencode

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.causes import cause_of
from veg_rl.audit.figures.schema import Summary
from veg_rl.audit.figures.steps import right_within, swept
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.probe import Counterfactual
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.render.pages.calls import tags
from veg_rl.audit.render.tables import CAUSE_NAMES, counted
from veg_rl.images import Photo, Size, View
from veg_rl.nouns import Call, Ending, Group, Reading, Sample
from veg_rl.settings.audit import Cutoffs, Thresholds

Json = dict[str, Any]
_LONGEST_TURN = 6000  # characters
_FRAME = 224  # pixels on the longer side of a video's frame


def link(**filters: object) -> str:
    """A link to the viewer, with filters that viewer.js knows. `only` is one of the selections below."""
    return f"#examples?{urlencode(filters)}"


def wrong_in(arm: str) -> str:
    return f"wrong in the {arm.replace('_', ' ')} arm"


def changed_by(arm: str) -> str:
    return f"right in just one of the tool arm and the {arm.replace('_', ' ')} arm"


def ended_after(calls: int | str) -> str:
    """`calls` is a number, or `limit`."""
    return f"ended after {counted(calls, 'call')}" if isinstance(calls, int) else "ended at the call limit"


def wrong_within(calls: int) -> str:
    return f"wrong with a budget of {counted(calls, 'call')}"


def calibrated_at(tau_sat: float, epsilon: float) -> str:
    return f"Calibrated with saturation above {tau_sat:g} and a least VEG of {epsilon:g}"


def caused_by(cause: str) -> str:
    return f"in Mode 1: {CAUSE_NAMES[cause].lower()}"


def at_step(step: int | str) -> str:
    return f"from training step {step}"


def in_natural_order(name: str) -> list[tuple[str, int]]:
    """A key that puts q2 before q10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def selections(record: Record, diagnosis: Diagnosis | None, summary: Summary) -> Iterator[str]:
    for arm in record.arms:
        yield from [wrong_in(arm)] * (not record.correct(arm))
        yield from [changed_by(arm)] * (record.correct(arm) != record.correct("tool"))
    trajectory = record.arms["tool"].trajectory
    yield ended_after("limit" if trajectory.ending is Ending.CALL_LIMIT else len(trajectory.calls))
    if record.training_step is not None:
        yield at_step(record.training_step)
    if diagnosis is None:
        return
    if cause := cause_of(diagnosis):
        yield caused_by(cause)
    budgets = (row.calls for row in summary.budget or ())
    yield from (wrong_within(calls) for calls in budgets if right_within(diagnosis, calls) is False)
    for point, thresholds in swept(diagnosis.thresholds, free_text=summary.step_levels[0].reading != "gap"):
        if replace(diagnosis, thresholds=thresholds).group is Group.CALIBRATED:
            yield calibrated_at(*point)


def example(record: Record, rollouts: list[Json], only: list[str]) -> Json:
    """Views stay objects here. The page puts their pictures in their place."""
    sample, question = record.sample, record.sample.question

    def whole(photo: Photo) -> View:
        scale = min(1, _FRAME / max(photo.size)) if question.video else 1
        return View(photo, photo.box, Size(*(max(1, round(side * scale)) for side in photo.size)))

    return {
        "id": record.name,
        "question": question.text,
        "options": question.options,
        "gold": sample.answer,
        "category": sample.category,
        "sizes": [photo.size for photo in question.photos],
        "images": list(map(whole, question.photos)),
        "video": question.video,
        "evidence": [(sample.box_image, box) for box in sample.boxes],
        "rollouts": rollouts,
        "only": only,
    }


def rollout(record: Record, thresholds: Thresholds, dialect: Dialect, title: str = "") -> Json:
    trajectory, evidence = record.arms["tool"].trajectory, record.arms["tool"].evidence
    diagnosis = record.diagnosis(thresholds) if evidence else None
    cutoffs = thresholds.of(free_text=record.sample.free_text)
    calls = []
    for index, own_tags in enumerate(tags(record, diagnosis, dialect)):
        call = trajectory.calls[index]
        step = diagnosis.steps[index] if diagnosis else None
        kinds = {"random": evidence.counterfactuals, "look-alike": evidence.look_alikes} if evidence else {}
        swaps = [(kind, swap) for kind, own in kinds.items() if index < len(own) for swap in own[index]]
        calls.append(
            {
                "turn": call.turn,
                "tool": call.tool or dialect.own_tool,
                "places": [(image, call.box) for image in call.photos if call.box],
                **_result(call),
                "note": "Its result did not fit." if call.dropped else call.error,
                "dropped": call.dropped,
                "tags": own_tags,
                "veg": written(step and step.veg, cutoffs.epsilon),
                "gap": _gap(step and step.after, record.sample, cutoffs),
                "swaps": [_swap(record.sample, cutoffs, call, *each) for each in swaps],
            }
        )
    return {
        "title": title,
        "group": diagnosis and diagnosis.group,
        "why": diagnosis and _why(diagnosis),
        "correct": bool(record.correct("tool")),
        "answer": trajectory.answer,
        "ending": trajectory.ending,
        "turns": [_clipped(turn.text) for turn in trajectory.turns],
        "calls": calls,
        "readings": [_beliefs(reading) for reading in evidence.readings] if evidence else [],
        "gaps": [_gap(gap, record.sample, cutoffs) for gap in diagnosis.gaps] if diagnosis else [],
        "arms": [
            [name, arm.trajectory.answer, bool(record.correct(name)), len(arm.trajectory.calls)]
            for name, arm in record.arms.items()
            if name != "tool"
        ],
    }


def written(value: Any, threshold: float) -> str:
    """Three decimals, or as many more as it takes to show on which side of ±threshold the value lies."""
    if value is None:
        return "missing"

    def side(number: float) -> tuple[bool, bool]:
        return abs(number) < threshold, abs(number) > threshold

    texts = (f"{value:+.{places}f}" for places in count(3))
    text = next(text for text in texts if side(float(text)) == side(value))
    return text if float(text) else text[1:]


def _gap(value: Any, sample: Sample, cutoffs: Cutoffs) -> str:
    """A likelihood has no sign."""
    return written(value, cutoffs.tau_sat).removeprefix("+" * sample.free_text)


def _why(diagnosis: Diagnosis) -> str:
    """The rule, with the one figure that it quotes written as the rest of the viewer writes it."""
    if diagnosis.steps and diagnosis.steps[0].saturated:
        figure = _gap(diagnosis.gaps[0], diagnosis.sample, diagnosis.cutoffs)
    else:
        figure = written(diagnosis.v_max, diagnosis.cutoffs.epsilon)
    return re.sub(r"[-+]?\d\.\d+", figure, diagnosis.why, count=1)


def _result(of: Call | Counterfactual) -> Json:
    """The images that the model got, or else the `input` that the tool was given; and any text."""
    unseen = not of.returned and (of.printed is not None or (isinstance(of, Call) and of.error is not None))
    return {"views": of.returned or of.views, "input": unseen, "text": of.printed and _clipped(of.printed)}


def _swap(sample: Sample, cutoffs: Cutoffs, call: Call, kind: str, swap: Counterfactual) -> Json:
    photos = sample.question.photos
    order = [*call.photos, *range(len(photos))]  # an image may be given twice
    places = [(next(i for i in order if photos[i].digest == v.photo.digest), v.box) for v in swap.views]
    gap = swap.reading and swap.reading.gap(sample.gold)
    return {"kind": kind, "places": places, **_result(swap), "gap": _gap(gap, sample, cutoffs)}


def _beliefs(reading: Reading | None) -> list[float] | None:
    if reading is None:
        return None
    shares = reading.probabilities if len(reading.logprobs) > 1 else [reading.gap(0)]
    return [round(share, 3) for share in shares]


def _clipped(text: str) -> str:
    half, over = _LONGEST_TURN // 2, len(text) - _LONGEST_TURN
    gap = f"\n[{over:,} more characters are in records.jsonl]\n"
    return text if over <= 0 else text[:half] + gap + text[-half:]
