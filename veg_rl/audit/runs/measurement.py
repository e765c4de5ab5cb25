"""`Measurement`: what `measure` finds in one conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.images import Box, Photo


@dataclass(frozen=True, repr=False)
class Measurement:
    """Its lists are the arguments of `step_credit`. It holds no model, and can be pickled.

    `gaps` and `saturated` hold None only where a server gave no reading. They are typed loosely, so that
    other callers need no cast.
    """

    _diagnosis: Diagnosis
    _turns: int  # how many the assistant took
    _files: Mapping[Photo, bytes]  # of the images that had no lasting file, for the notebook
    warnings: list[str]  # why its figures may mislead

    @property
    def id(self) -> str:
        return self._diagnosis.sample.id

    @property
    def gaps(self) -> list[Any]:
        """g_0 to g_n. For free text, the likelihood of the gold answer."""
        return list(self._diagnosis.gaps)

    @property
    def vegs(self) -> list[float | None]:
        """One for each call. None if it is malformed or has no counterfactual, or if a reading is missing."""
        return [step.veg for step in self._diagnosis.steps]

    @property
    def saturated(self) -> list[Any]:
        """For each call, whether the model was sure of the right answer just before its observation."""
        return [step.saturated for step in self._diagnosis.steps]

    @property
    def malformed(self) -> list[bool]:
        return [call.malformed for call in self._diagnosis.trajectory.calls]

    @property
    def boxes(self) -> list[Box | None]:
        """The region that each call asked for, in pixels of the upright image."""
        return [call.box for call in self._diagnosis.trajectory.calls]

    @property
    def group(self) -> str:
        return self._diagnosis.group.value

    @property
    def correct(self) -> bool:
        return self._diagnosis.correct

    def by_turn(self, credit: Sequence[float]) -> list[float]:
        """From each call's credit to each turn's, as `turn_advantages` takes it."""
        pairs = list(zip(self._diagnosis.trajectory.calls, credit, strict=True))
        return [sum((own for call, own in pairs if call.turn == turn), 0.0) for turn in range(self._turns)]

    def __repr__(self) -> str:
        gaps, vegs = ([value and round(value, 4) for value in own] for own in (self.gaps, self.vegs))
        found = f"group={self.group!r}, {gaps=}, {vegs=}, saturated={self.saturated}, correct={self.correct}"
        return f"Measurement(id={self.id!r}, {found})"

    def _repr_html_(self) -> str:
        from veg_rl.audit.render.notebook import as_html

        return as_html(self._diagnosis, self._files, self.warnings)
