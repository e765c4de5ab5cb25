"""What the pages' terms mean, in plain words and with the run's own thresholds."""

from collections.abc import Collection

from veg_rl.audit.figures.schema import Summary
from veg_rl.settings.audit import Thresholds

VERDICT = {
    "Verdict": "Improved if every check passes, and Not improved if one fails. Otherwise it is Inconclusive, "
    "as it always is when the readings cannot be trusted, failed items may bias the figures, or there are "
    "no intervals.",
    "Pass, unclear, fail": "A check on a share passes if the whole interval of its change has the wanted "
    "sign. It is unclear if only the estimate has, and otherwise it fails.",
    "Matched confidence": "The groups are worked out again, with the second run's confidence scaled to the "
    "first run's. A model that only became less sure then gains nothing.",
    "Placebo": "The groups are worked out again, with a random crop posing as the real one. The Calibrated "
    "share that this gives is due to chance, and the net share leaves it out.",
    "Readings": "The probabilities that the model gives the answers, before any call and after each one. The "
    "groups rest on them, so they must predict the answers that the model really gives.",
}


def figures(thresholds: Thresholds, readings: Collection[str]) -> dict[str, str]:
    """`readings` names the kinds of item that the page has: `gap`, `likelihood`, both, or neither."""
    terms = {"Rollout": "One run of the model on one item: its calls of the tool, and then its answer."}
    if not readings:
        return terms
    if "gap" in readings:
        terms["Gap"] = (
            "The probability of the right option minus that of the likeliest wrong one. Above "
            f"{thresholds.tau_sat:g} the model knows the answer, and a call made then is saturated."
        )
    if "likelihood" in readings:
        terms["Likelihood"] = (
            "For free text, the geometric mean of the probabilities of the gold answer's tokens. Above "
            f"{thresholds.tau_sat_text:g} the model knows the answer, and a call made then is saturated."
        )
    least, *other = dict.fromkeys(thresholds.of(free_text=kind != "gap").epsilon for kind in sorted(readings))
    terms["VEG"] = (
        f"Visual Evidence Gain: the {' or '.join(sorted(readings))} after a call's crop, minus its mean with "
        f"random crops in that crop's place. From +{least:g} the crop beats a random one. Below -{least:g} "
        "the call is harmful, and in between it is wasted."
    ) + "".join(f" For free text the bound is {own:g}." for own in other)
    return terms


def of_a_report(summary: Summary) -> dict[str, str]:
    """The further terms that this run's page uses."""
    used = {
        "Arm": (True, "One rollout of every item under one condition, such as with the tool or without it."),
        "ATE": (
            summary.policy or summary.trajectory,
            "Average treatment effect: the difference in accuracy between two arms, paired by item.",
        ),
        "Random crop": (
            summary.step or summary.trajectory,
            "A region of the real crop's size from elsewhere in the image. It is the counterfactual.",
        ),
        "HitMax": (summary.trajectory, "The share of rollouts that asked for a call beyond the call limit."),
        "Gold box": (summary.aim, "A region that the data marks as holding the evidence."),
        "Passed through": (
            len(summary.tools) > 1,
            "A call of a tool that takes no region. No intervention changes its result, so it has no VEG.",
        ),
    }
    return {term: meaning for term, (shown, meaning) in used.items() if shown}


def group_rules(*, own_calls: bool) -> dict[str, str]:
    """With gold crops the calls are not the model's own, so it cannot call once too often."""
    again = "called again once it knew the answer, or " * own_calls
    stopped = "answered, with no call made while it knew the answer" if own_calls else "answered"
    return {
        "no_call": "The model made no call.",
        "mode1": "The model knew the answer before its first call, or no crop beat a random one, or every "
        "call was malformed.",
        "mode2": f"A crop beat a random one, but the model {again}never answered.",
        "calibrated": f"A crop beat a random one, and the model {stopped}. It may never have become sure, "
        "and its answer may be wrong.",
        "unscored": "The model called, but no call has a VEG or a probability could not be read, so it is "
        "not known whether a crop helped.",
    }
