"""A fitted gate, described for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from veg_rl.audit.render.tables import POINTS, RATE, Cell, Table, blocks, counted, paragraphs
from veg_rl.gating.features import KIND_NAMES
from veg_rl.gating.gate import CANDIDATE_NAMES, CLASSIFIERS, Candidate, Gate, Rule

BOUNDS = {"ceiling": "Ceiling: sure and right", "random": "Floor: at random"}


def format_gate(gate: Gate) -> str:
    parts: list[object] = [
        paragraphs([f"A gate for {gate.model['name']}, in the dialect {gate.dialect.name}."])
    ]
    for kind, rule in gate.rules.items():
        what = f"For {KIND_NAMES[kind]} it is {described(rule.chosen, rule.threshold, rule.most_calls)}."
        points = counted(100 * gate.budget, "point")
        parts.append(paragraphs([f"{what} Its budget is {points} of accuracy."]))
        parts += _cross_fitted(rule) if "folds" in rule.figures else [_held_out(rule.figures)]
    left_out = (f"It lets all {KIND_NAMES[kind]} pass: {why}." for kind, why in gate.left_out.items())
    return blocks(*parts, paragraphs(left_out))


def described(chosen: Candidate, threshold: float, most_calls: int | None) -> str:
    at = "that answers at a score of" if chosen in CLASSIFIERS else "of"
    also = "" if most_calls is None else f", or at a call limit of {most_calls}"
    return f"a {CANDIDATE_NAMES[chosen]} {at} {threshold:.6g}{also}"


def _cross_fitted(rule: Rule) -> Iterator[object]:
    own: Mapping[str, Any] = rule.figures
    titles = {name: title.capitalize() for name, title in CANDIDATE_NAMES.items() if name in own["rules"]}
    rules = {"The gate": own} | {
        title: own["rules"][name] for name, title in (*titles.items(), *BOUNDS.items())
    }
    rows: list[list[Cell]] = [
        [title, RATE.of(each, "calls_saved"), POINTS.of(each, "acc_change"), lost_rescues(each)]
        for title, each in rules.items()
    ]
    heading = f"Cross-fitted on {own['fitted_images']} images, with 95% intervals"
    yield Table(heading, ["", "Calls saved, %", "Change in accuracy", "Rescues lost"], rows)
    chosen = (f"{CANDIDATE_NAMES.get(name, 'no gate')} in {n}" for name, n in own["chosen_in_folds"].items())
    notes = [
        f"Each of {own['folds']} folds was gated by a fit on the others, which chose: {', '.join(chosen)}. "
        "So the figures are those of the fitting procedure. The saved gate was fitted on all the images, "
        "and `veg-rl gate eval` measures it on new ones."
    ]
    for name in CLASSIFIERS:
        if why := own.get(f"no_{name}"):
            notes.append(f"The {CANDIDATE_NAMES[name]} was not a candidate: {why}.")
    yield paragraphs(notes)


def lost_rescues(figures: Mapping[str, Any]) -> str:
    return f"{figures['rescues_lost']} of {figures['rescues']}"


def _held_out(own: Mapping[str, Any]) -> str:
    """A gate of format version 1 has the figures of one split."""
    text = (
        f"It was fitted on {own['fitted_images']} images. On {own['held_out_images']} others it saves "
        f"{RATE.of(own, 'calls_saved')}% of calls, and accuracy changes by {POINTS(own['acc_change'])} "
        "points. Those images chose the threshold. Measure it on others with `veg-rl gate eval`."
    )
    return paragraphs([text])
