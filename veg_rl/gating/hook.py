"""The gate as a hook of the rollout loop. It is given the `Question`, never the `Sample`."""

from dataclasses import dataclass, field

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.tasks import Task
from veg_rl.audit.levels.probe import guess, read
from veg_rl.errors import BackendError
from veg_rl.gating.features import Belief, Situation, kind_of
from veg_rl.gating.gate import Gate
from veg_rl.nouns import Question, Trajectory


@dataclass
class GateHook:
    """The `must_answer` of one rollout. A reading that fails lets the model go on."""

    gate: Gate
    dialect: Dialect
    question: Question
    beliefs: dict[int, Belief | None] = field(default_factory=dict)  # by the turn that each was read before
    failures: list[str] = field(default_factory=list)
    stopped: bool = False

    def __call__(self, so_far: Trajectory) -> Task[bool | str]:
        rule, turn = self.gate.rules.get(kind_of(self.question)), len(so_far.turns)
        if rule is None or not rule.reads_after(len(so_far.calls)):
            return False
        try:
            self.beliefs[turn] = yield from self._believe(so_far)
        except BackendError as error:
            self.beliefs[turn] = None
            self.failures.append(str(error))
        beliefs = list(self.beliefs.values())
        situation = Situation.of(self.dialect, self.question.photo.size, so_far.calls, beliefs)
        if situation is None or rule.score(situation) < rule.threshold:
            return False
        self.stopped = True
        return situation.belief.text

    def _believe(self, so_far: Trajectory) -> Task[Belief | None]:
        dialect, question = self.dialect, self.question
        slot = answer_slot(dialect, conversation(dialect, question, so_far))
        if not question.options:
            own = yield from guess(dialect, question, slot)
            return Belief.of_guess(own) if own else None
        (reading,) = yield from read(as_answers(dialect, *question.letters), [slot])
        return Belief.of_letters(dialect, reading) if reading else None
