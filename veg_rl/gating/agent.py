"""`GatedAgent`: a model, its tool and a gate, ready to answer questions."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from PIL import Image

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import Services, Task, run
from veg_rl.audit.preflight.checks import example
from veg_rl.errors import InputError
from veg_rl.gating.gate import Gate
from veg_rl.gating.hook import GateHook
from veg_rl.images import photo_of
from veg_rl.models.functions import GivenTools
from veg_rl.models.model import Model, Source
from veg_rl.models.services import OpenServices, ServiceSettings
from veg_rl.nouns import Question, Trajectory
from veg_rl.protocol import Backend
from veg_rl.settings.audit import DialectChoice
from veg_rl.settings.fields import sort_keywords

log = logging.getLogger(__name__)

_Image = str | Path | Image.Image


@dataclass(frozen=True)
class Response:
    answer: str | None  # an option's letter, or free text; None if the model gave none
    stopped: bool  # the gate ended the calling
    trajectory: Trajectory

    @property
    def calls(self) -> int:
        return len(self.trajectory.calls)


class GatedAgent:
    """`model` and the keywords are as for `run_audit`. The model loads or connects on first use.

    The default dialect is the gate's. A gate's budget holds only for the model that it was fitted for, so
    another is refused, unless `force` is set. That model then speaks its own dialect, if it has one.
    """

    def __init__(
        self,
        gate: str | Path | Gate,
        model: Source | Model,
        *,
        dialect: str | Path | Dialect | None = None,
        wording: str | Path | None = None,
        tools: GivenTools | None = None,
        allow_code: bool = False,
        force: bool = False,
        **options: Any,
    ) -> None:
        self.gate = Gate.load(gate)
        options, changes = sort_keywords(options, Model, DialectChoice)
        with ExitStack() as held:
            self.model = held.enter_context(Model.of(model, **options).closed_after(unless=model))
            if dialect is None and wording is None and self.gate.is_for({"name": self.model.name}):
                dialect = self.gate.dialect
            choice = DialectChoice(dialect=dialect, wording=wording, **changes)
            services = ServiceSettings(allow_code=allow_code, tools=tools)
            chosen = self.model.chosen_dialect(choice, otherwise=self.gate.dialect)
            self.dialect = services.functions.offered_in(chosen)
            opened = held.enter_context(closing(OpenServices(services, self.dialect)))
            self.services: Services = opened.handlers
            self._held = held.pop_all()
        self._checked, self._force = False, force
        self.warnings: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.close()

    def ask(
        self,
        image: _Image | Sequence[_Image],
        question: str,
        options: Sequence[str] = (),
        *,
        seed: int = 0,
        video: bool = False,
    ) -> Response:
        """With no options, the question is one of free text. With `video`, a list of images is its frames."""
        if not (images := [image] if isinstance(image, str | Path | Image.Image) else list(image)):
            raise InputError("give at least one image")
        if isinstance(options, str) or len(options) == 1 or len(options) > 26:
            raise InputError("`options` must be a list of 2 to 26 texts, or left out")
        with TemporaryDirectory(prefix="veg-rl-") as folder:
            first, *more = (photo_of(each, Path(folder)) for each in images)
            asked = Question(first, question, tuple(options), tuple(more), video)
            trajectory, hook = run(self.backend(asked), self.answering(asked, seed), self.services)
        for failure in hook.failures[:1]:
            log.warning("A reading failed, so the gate let the model go on: %s", failure)
        return Response(trajectory.answer, hook.stopped, trajectory)

    def answering(self, question: Question, seed: int) -> Task[tuple[Trajectory, GateHook]]:
        hook = GateHook(self.gate, self.dialect, question)
        return (yield from rollout(self.dialect, question, seed, must_answer=hook)), hook

    def backend(self, question: Question) -> Backend:
        """Open the backend on first use. A server's abilities are tested with this question."""
        # It is not kept here: a loaded model may be trained between two questions.
        backend = self.model.backend(self.dialect, example(self.dialect, question, called=False))
        if not self._checked:
            if (described := backend.describe()).get("scores") == "none":
                raise InputError("the server gives no log-probabilities, which a gate needs")
            if not self._force and (why := self.gate.other_model(described)):
                raise InputError(
                    f"{why} Fit a gate for this model, or measure this one on it with `veg-rl gate eval` "
                    "and then give force=True"
                )
            self._checked, self.warnings = True, self.gate.mismatches(described, self.dialect)
        return backend
