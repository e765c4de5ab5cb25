"""The readout guard: do the scores at the answer slot match the answers that the model really gives?

If they do not, no figure that is computed from them can be trusted.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Self

from pydantic import BaseModel, computed_field

from veg_rl.audit.levels.veg import Diagnosis

MIN_MASS = 0.5  # mean probability on the options' letters at the answer slot
MIN_AGREEMENT = 0.75  # as a share of `expected_agreement`
MAX_MISSING = 0.1  # the share of readings that a server could not give
MAX_SLACK = 0.01  # how far, on average, upper bounds in place of scores may have moved a gap
MIN_IN_REACH = 0.1
_ENOUGH = 10  # free-text items; fewer may all be hard


class Readout(BaseModel):
    """Mass and agreement are of multiple-choice items, and are None without any."""

    mass: float | None
    agreement: float | None  # how often the last reading's leading option is the answer given
    expected_agreement: float | None  # the same, if answers were sampled from that reading
    readings: int  # counterfactuals included, as in the next three
    missing: int
    bounded: int  # those with an upper bound in place of some letter's score
    slack: float
    # Of the free-text items, those where some reading's likelihood reaches epsilon, as a VEG must.
    text_in_reach: float | None = None

    @classmethod
    def of(cls, diagnoses: Sequence[Diagnosis], temperature: float) -> Self:
        everything = [reading for d in diagnoses for reading in d.evidence.all_readings]
        present = [reading for reading in everything if reading]
        choices = [d for d in diagnoses if not d.sample.free_text]
        written = [d for d in diagnoses if d.sample.free_text and any(d.evidence.readings)]
        answered = [(d, last) for d in choices if d.trajectory.answer and (last := d.evidence.readings[-1])]
        return cls(
            mass=_mean(reading.mass for d in choices for reading in d.evidence.readings if reading),
            agreement=_mean(d.trajectory.answer == d.sample.question.letters[r.leader] for d, r in answered),
            expected_agreement=_mean(
                max(last.scaled(1 / temperature).probabilities) if temperature else 1 for _, last in answered
            ),
            readings=len(everything),
            missing=len(everything) - len(present),
            bounded=sum(bool(reading.bounded) for reading in present),
            slack=_mean(reading.slack for reading in present) or 0.0,
            text_in_reach=_mean(map(_in_reach, written)) if len(written) >= _ENOUGH else None,
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> list[str]:
        problems = []
        if self.missing > MAX_MISSING * self.readings:
            problems.append(f"Over {MAX_MISSING:.0%} of the readings are missing.")
        if self.slack > MAX_SLACK:
            problems.append(
                f"The bounds for unlisted letters are loose: they may move a gap by {self.slack:.2f} on "
                "average. Use a backend with exact scores."
            )
        if self.text_in_reach is not None and self.text_in_reach < MIN_IN_REACH:
            problems.append(
                f"On {1 - self.text_in_reach:.0%} of the free-text items the gold text is never likely "
                "enough for a VEG to count. The model may answer in another form, such as a letter; check "
                "the dialect."
            )
        if self.mass is None:
            return problems
        if self.mass < MIN_MASS:
            problems.append(
                f"Only {self.mass:.0%} of the probability at the answer slot is on the options' letters "
                f"(the floor is {MIN_MASS:.0%}). Check the dialect's answer prefix."
            )
        if self.agreement is None or self.expected_agreement is None:
            problems.append(
                "No rollout gave a parsable answer, so the readings cannot be checked against any."
            )
        elif self.agreement < MIN_AGREEMENT * self.expected_agreement:
            problems.append(
                f"The likeliest option of the last reading is the model's own answer in only "
                f"{self.agreement:.0%} of rollouts, where {self.expected_agreement:.0%} is expected at this "
                "temperature. The readings do not predict the model's answers."
            )
        return problems


def _in_reach(diagnosis: Diagnosis) -> bool:
    readings = filter(None, diagnosis.evidence.all_readings)
    return any(reading.gap(0) >= diagnosis.cutoffs.epsilon for reading in readings)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
