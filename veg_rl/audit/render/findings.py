"""A run in plain words, for the terminal and the page."""

import re
from collections.abc import Mapping
from typing import Any

from veg_rl.audit.figures.schema import GroupFigures, Guards, PolicyLevel, StepLevel, Summary, TrajectoryLevel
from veg_rl.audit.render.summary_tables import summary_tables, sweep_table
from veg_rl.audit.render.tables import GAP, POINTS, RATE, SHORT_NAMES, blocks, counted, paragraphs, percent
from veg_rl.audit.render.warnings import bias_warning

_REPLACEMENTS = {"random_crop": "a random crop", "noise": "noise", "blank": "a blank"}
_EFFECTS = {1: "raises", -1: "lowers", 0: "has no clear effect on"}
_AGAINST = {1: "beats", -1: "is worse than", 0: "is not seen to beat"}
KINDS = {"gap": "items with options", "likelihood": "free-text items"}  # by their reading
_MOSTLY = 0.7  # the least share, by its interval, of first crops at one place
_NEVER_CALLED = (
    "The model never called the tool. If it was trained to, check the dialect. Otherwise teach it with "
    "`veg-rl teach`, or make the calls for it with `--crops gold`."
)
# What the rollouts of each cause do, and what to try next.
_ADVICE = {
    "already_knew": (
        "call when the model already knows the answer",
        "A gate, or training with the VEG reward, can remove such calls.",
    ),
    "malformed": (
        "make only malformed calls",
        "Check that the dialect is the model's, or teach it the form with `veg-rl teach`.",
    ),
    "aimed_elsewhere": (
        "aim away from the evidence",
        "Check the unit of the boxes (--coordinates). If it is right, `veg-rl teach` trains the aim.",
    ),
    "unused": (
        "get a crop of the evidence, and do not use it",
        "Check in the viewer that the crops are legible. If they are, the model must learn to read them.",
    ),
    "unknown_aim": (
        "get no crop that beats a random one",
        "With --survey, or gold `boxes` in the data, the audit can tell poor aim from an ignored crop.",
    ),
    "no_result": (
        "aim at the evidence, and get no result that can be scored",
        "Check in the viewer what the tool returns there.",
    ),
    "no_call": (
        "make no call, and are wrong",
        "The model may call too little. `veg-rl survey` shows what a crop would add.",
    ),
    "mode2": (
        "find the evidence, and then call again or never answer",
        "A gate, or training with the VEG reward, can make the model stop in time.",
    ),
}


def format_summary(summary: Mapping[str, Any], *, tables: bool = True, sweep: bool = False) -> str:
    """The text for the terminal. Findings come last, to stay on screen; a bias warning also comes first."""
    typed = Summary.model_validate(summary)
    return blocks(
        paragraphs(bias_warning(typed), "Warning: "),
        paragraphs([f"Audit of {typed.model}", scope(typed)]),
        *(summary_tables(typed) if tables else ()),
        sweep and typed.sweep and sweep_table(typed.sweep),
        paragraphs(_findings(typed), "* "),
        paragraphs(typed.warnings, "Warning: "),
    )


def _findings(summary: Summary) -> list[str]:
    """A sentence for each level that ran. None claims a direction that its interval does not."""
    found = [policy(summary), trajectory(summary), *evidence(summary), _behaviour(summary)]
    found += [*controls(summary), *looking(summary), next_step(summary)]
    without_calls = [found[0], *controls(summary), _NEVER_CALLED]
    return list(filter(None, found if summary.mean_calls.value else without_calls))


def headline(summary: Summary) -> str:
    """The whole audit in one sentence."""
    return "Failed items may bias these figures. " * bool(bias_warning(summary)) + _headline(summary)


def _headline(summary: Summary) -> str:
    if not summary.mean_calls.value:
        return _NEVER_CALLED
    parts = [_of_the_tool(summary, summary.policy)] if summary.policy else []
    if summary.guards and not _trusts_readings(summary):
        why = "ignore the pixels" if summary.guards.readout.ok else "do not predict the model's answers"
        parts.append(f"the step level cannot be trusted, because its readings {why}")
    elif summary.guards and summary.groups:
        parts.append(_of_the_groups(summary, summary.groups, summary.guards))
    elif summary.trajectory:
        parts.append(_of_the_pixels(summary, *next(iter(summary.trajectory.items()))))
    sentence = ", and ".join(parts) or f"accuracy with the tool is {percent(summary.arms['tool'].acc)}"
    return f"{_capital(sentence)}."


def _trusts_readings(summary: Summary) -> bool:
    blind = any(flaw.kind == "pixels_ignored" for flaw in summary.flaws)
    return bool(summary.guards and summary.guards.readout.ok and not blind)


def _of_the_groups(summary: Summary, groups: Mapping[str, GroupFigures], guards: Guards) -> str:
    """The largest group, and Calibrated. If those are one, Mode 1 is the other."""
    chance = percent(guards.placebo.calibrated)
    does = {
        "no_call": "never call the tool",
        "mode1": _mode1(summary),
        "mode2": "get a useful crop but do not stop in time",
        "calibrated": f"get a crop that beats a random one and stop in time ({chance} would by chance)",
        "unscored": "could not be scored",
    }
    largest, second, *_ = sorted(groups, key=lambda name: -groups[name].count)
    others = ["mode1" if largest == "calibrated" else "calibrated"]
    others += ["unscored"] * (largest != "unscored" and groups["unscored"].count > 0)
    rest = " and ".join(f"{percent(groups[name].share)} {does[name]}" for name in others)
    tied = groups[largest].count == groups[second].count
    return (
        f"{'no group is larger than' if tied else 'the largest group is'} {SHORT_NAMES[largest]}: "
        f"{percent(groups[largest].share)} of rollouts {does[largest]}, while {rest}"
    )


def policy(summary: Summary) -> str | None:
    if not (level := summary.policy):
        return None
    return (
        f"{_capital(_of_the_tool(summary, level))}: {percent(level.acc_tool)} with it, "
        f"{percent(level.acc_direct)} without ({POINTS(level.ate)} points)."
    ) + (
        f" The score by {summary.metric} is {percent(level.score_tool)} with it and "
        f"{percent(level.score_direct)} without ({POINTS(level.score_ate)} points)."
    ) * bool(summary.metric)


def controls(summary: Summary) -> list[str]:
    found = []
    if own := summary.controls.get("no_image"):
        found.append(f"With no image, {RATE(own.acc)}% of answers are right from the question alone.")
    if own := summary.controls.get("placeholder"):
        forced = f", and {POINTS(own.ate_forced)} if it must answer at the call limit"
        found.append(
            f"Returning a short text in place of each result {_EFFECTS[own.ate.direction]} accuracy "
            f"({POINTS(own.ate)} points{forced * (own.ate_forced.value not in (None, own.ate.value))})."
        )
    if own := summary.controls.get("not_run"):
        used = f"Using the tool, over only being offered it, changes accuracy by {POINTS(-own.ate)} points."
        offered = f" Being offered it changes accuracy by {POINTS(own.over_direct)} points."
        found.append(used + offered * bool(summary.policy))
    return found


def trajectory(summary: Summary) -> str | None:
    if not summary.trajectory:
        return None
    name, arm = next(iter(summary.trajectory.items()))
    return f"{_capital(_of_the_pixels(summary, name, arm))} ({POINTS(arm.ate)} points)."


def evidence(summary: Summary) -> list[str]:
    """Gaps and likelihoods cannot be averaged together, so each kind of item has its own sentence."""
    levels = summary.step_levels
    calls = sum(step.calls for step in levels)
    return [
        f"{KINDS[step.reading].capitalize()}, {step.calls} of {counted(calls, 'call')}. " * (len(levels) > 1)
        + _evidence(step)
        for step in levels
    ]


def _evidence(step: StepLevel) -> str:
    if not step.calls:
        return "The model made no call."
    if not step.scored:
        tools = "its tool takes" if step.calls == 1 else "their tools take"
        why = f"{tools} no region" if step.passed_through == step.calls > 0 else None
        none = "The only call has no" if step.calls == 1 else f"None of the {step.calls} calls has a"
        return f"{none} VEG: {why or 'no crop could be swapped and read'}."
    measure = "the right answer's lead" if step.reading == "gap" else "the gold text's likelihood"
    return (
        f"Against a random crop, the real one {_EFFECTS[step.mean_veg.direction]} {measure}: "
        f"mean VEG is {GAP(step.mean_veg)} over {counted(step.scored, 'call')}. "
        f"{percent(step.saturated)} of calls came when the model already knew the answer."
    )


def looking(summary: Summary) -> list[str]:
    """Where the model looks, and when."""
    found = []
    if (usual := summary.usual_place) and usual.share.ci and usual.share.ci[0] > _MOSTLY:
        x1, y1, x2, y2 = usual.box
        found.append(
            f"The model crops one place whatever the question: {RATE(usual.share)}% of first crops span "
            f"{x1:.0%} to {x2:.0%} of the width and {y1:.0%} to {y2:.0%} of the height."
        )
    if summary.aim and (aim := summary.aim.fixed):
        found.append(
            f"Its aim {_AGAINST[aim.lead.direction]} the best fixed crop: {percent(aim.first_crop_hits)} of "
            f"first crops show the answer, against {percent(aim.fixed_crop_hits)} "
            f"({POINTS(aim.lead)} points)."
        )
    if (when := summary.adaptiveness) and when.score.value is not None:
        found.append(
            f"Its adaptiveness is {RATE(when.score)}, where chance is 50: it makes no call on "
            f"{percent(when.no_call)} of items that need none, and calls on {percent(when.call)} of those "
            "that need a crop."
        )
    return found


def next_step(summary: Summary) -> str | None:
    """The commonest way in which calls go wrong. None if there is none, or if the readings cannot tell."""
    if not (summary.mode1_causes and summary.groups and _trusts_readings(summary)):
        return None
    parts = {**summary.mode1_causes, "mode2": summary.groups["mode2"]}
    if summary.wrong_without_a_call:
        parts["no_call"] = summary.wrong_without_a_call
    if summary.crops == "gold":  # the calls are ours, so only the use of their crops is the model's doing
        parts = {name: part for name, part in parts.items() if name in ("unused", "no_result")}
    name = max(parts, key=lambda name: parts[name].count)
    what, advice = _ADVICE[name]
    found = [
        f"The commonest fault of a whole rollout: {RATE(parts[name].share)}% of rollouts {what}. {advice}"
    ] * bool(parts[name].count)
    wasted, unseen = sum(g.wasted_calls for g in summary.groups.values()), summary.groups["calibrated"]
    if unseen.wasted_calls and summary.crops == "model":
        found.append(
            f"Calibrated rollouts make {unseen.wasted_calls} of the {counted(wasted, 'wasted call')}, which "
            "their group does not count against them."
        )
    return " ".join(found) or None


def scope(summary: Summary) -> str:
    origins = sorted({re.sub(r" \S+:\S+$", "", origin) for origin in summary.wording.values()})
    prompts = f"prompts from {', '.join(origins)}" if origins else "the prompts that its file holds"
    facts = [
        f"{'Rollouts' if summary.training_steps else 'Items'}: {summary.n}. Images: {summary.images}.",
        f"Clusters: {summary.clusters}." if summary.clusters not in (None, summary.images) else "",
        f"Dialect: {summary.dialect}, with {prompts}.",
        "Calls were made at the gold boxes." if summary.crops == "gold" else "",
        "The rollouts were recorded elsewhere." if summary.recorded else "",
        "This one model gave the readings of every training step." if summary.training_steps else "",
        "Brackets are 95% intervals.",
    ]
    return " ".join(filter(None, facts))


def _of_the_tool(summary: Summary, level: PolicyLevel) -> str:
    subject = "gold crop" if summary.crops == "gold" else "tool"
    return f"the {subject} {_EFFECTS[level.ate.direction]} accuracy"


def _of_the_pixels(summary: Summary, name: str, arm: TrajectoryLevel) -> str:
    kept = ", while tools that take no region work as before," * bool(summary.arms[name].passed_through_calls)
    return f"replacing each crop with {_REPLACEMENTS[name]}{kept} {_EFFECTS[arm.ate.direction]} accuracy"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _behaviour(summary: Summary) -> str | None:
    if not (summary.groups and summary.guards):
        return None
    placebo, shares = summary.guards.placebo, {n: f"{percent(g.share)}" for n, g in summary.groups.items()}
    unscored = f" Another {shares['unscored']} could not be scored." * bool(summary.groups["unscored"].count)
    return (
        f"{shares['calibrated']} of rollouts are Calibrated: a crop beats a random one, and they stop in "
        f"time (chance alone gives {percent(placebo.calibrated)}). {percent(placebo.calibrated_wrong)} of "
        f"rollouts are Calibrated and yet wrong. {shares['mode1']} {_mode1(summary)}, "
        f"{shares['mode2']} look without planning, and {shares['no_call']} never call.{unscored}"
    )


def _mode1(summary: Summary) -> str:
    """Gold crops are our calls, not the model's."""
    return "do not need or do not use the gold crop" if summary.crops == "gold" else "call without looking"
