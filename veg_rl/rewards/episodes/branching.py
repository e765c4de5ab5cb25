"""Branches: supervised targets where the policy chooses between a call and an answer, and the probe is sure.

At a stop branch the reading is confident and right, so a call is needless. At a look branch it is confident
and wrong, so an answer is misled. The policy cannot easily tell the two apart, so stop branches alone would
teach it to trust every confident prior. An item's first turn is a look branch too if a survey found a crop
that helps, and the policy has not since learned the answer. That crop's coordinates are then taught too.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from veg_rl.agent.calls import first_call_offset, write_call
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, as_answers, call_slot, conversation
from veg_rl.agent.tasks import Task, together
from veg_rl.agent.tools.zoom import call_at
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.nouns import Ending, Need, Turn
from veg_rl.protocol import Conversation, Message
from veg_rl.rewards.episodes.assessment import Belief, beliefs_at
from veg_rl.rewards.episodes.episode import Branch, Episode, Opening
from veg_rl.rewards.episodes.grading import Grader
from veg_rl.settings.training import RewardSettings


@dataclass(frozen=True)
class _Choice:
    """The place in a turn where its call or its answer began."""

    point: int
    reasoning: Turn | None  # the sampled tokens before that place
    rest: str  # the text between those tokens and that place, such as the space of a token " <"
    called: bool


@dataclass(frozen=True)
class Brancher:
    dialect: Dialect
    encoder: Encoder
    settings: RewardSettings
    grader: Grader

    def branch(self, episode: Episode, seed: int) -> Task[Branch | None]:
        """Sample one branch and give it the weight of all: the same expected gradient, in fewer rows."""
        choices = self._choices(episode)
        found = yield from together(self._belief(episode, choice) for choice in choices)
        found, (stop, look, missed_call, aim_weight) = (
            _while_the_prior_holds(found),
            self.settings.branch_weights,
        )
        weights = [{Belief.RIGHT: stop, Belief.WRONG: look, Belief.UNSURE: 0.0}[own] for own in found]
        aim = None
        if (missed_call or aim_weight) and (yield from self._needs_its_crop(episode, choices)):
            aim = self._aim(episode, choices[0]) if aim_weight else None
            if found[0] is Belief.UNSURE and missed_call:
                found[0], weights[0] = Belief.WRONG, missed_call
        if not any(weights):
            return Branch(None, None, 0.0, 0, False, aim) if aim else None
        ((choice, belief),) = random.Random(seed).choices(list(zip(choices, found, strict=True)), weights)
        should_call = belief is Belief.WRONG
        better = self._opening(episode, choice, call=should_call) if choice.called != should_call else None
        worse = self._opening(episode, choice, call=not should_call)
        return Branch(better, worse, sum(weights), found.count(Belief.RIGHT), Belief.WRONG in found, aim)

    def _needs_its_crop(self, episode: Episode, choices: list[_Choice]) -> Task[bool]:
        """Whether a survey found a crop for the item, and the policy has not since learned the answer."""
        sample, first = episode.sample, choices and choices[0].point == 0
        if not (sample.need is Need.CROP and sample.boxes and first):
            return False
        return (yield from self._at_the_point(episode, 0)) is not Belief.RIGHT

    def _aim(self, episode: Episode, choice: _Choice) -> Opening:
        """A call at the found box, after the turn's own reasoning. Only its coordinates get a loss."""
        dialect, sample = self.dialect, episode.sample
        call, _ = call_at(dialect, sample.question, sample.boxes[0], 0, image=sample.box_image)
        said = (choice.reasoning,) if choice.reasoning else ()
        context = self._context(episode, 0)
        before = context.then(Message("assistant", said))
        row = self.encoder.encode(context.then(Message("assistant", (*said, choice.rest + call))))
        span = range(len(self.encoder.encode(before).ids), len(row.ids))
        return Opening(row, tuple(coordinates_in(dialect, self.encoder, row, span)))

    def _choices(self, episode: Episode) -> list[_Choice]:
        trajectory, form = episode.trajectory, self.dialect.answer
        choices = []
        calling = {call.turn for call in trajectory.calls}
        for index, (turn, point) in enumerate(zip(trajectory.turns, trajectory.turn_starts, strict=True)):
            if index in calling or trajectory.ending is Ending.CALL_LIMIT:
                before = turn.text[: first_call_offset(self.dialect, turn.text)]
                choices.append(_Choice(point, *self._reasoning(turn, before), called=True))
            elif trajectory.ending is Ending.ANSWERED and form.prefix in turn.text:
                before = turn.text[: turn.text.rindex(form.prefix)]
                if (lead := form.lead.strip()) and lead in before:  # this dialect calls inside its thought
                    before = before[: before.rindex(lead)]
                choices.append(_Choice(point, *self._reasoning(turn, before), called=False))
        return choices

    def _belief(self, episode: Episode, choice: _Choice) -> Task[Belief]:
        """RIGHT if the choice is a stop branch, and WRONG if it is a look branch."""
        stop, look, *_ = self.settings.branch_weights
        if choice.point >= self.dialect.limits.max_calls:
            look = 0
        if not stop and not look:
            return Belief.UNSURE
        belief = yield from self._at_the_point(episode, choice.point)
        if belief is Belief.RIGHT and stop:
            # A branch before the reasoning would train it away. After it, the model must still be sure.
            if choice.reasoning:
                belief = yield from self._read(episode, choice.point, choice.reasoning)
            return belief if belief is Belief.RIGHT else Belief.UNSURE
        return belief if belief is Belief.WRONG and look else Belief.UNSURE

    def _at_the_point(self, episode: Episode, point: int) -> Task[Belief]:
        if point < len(episode.beliefs):
            return episode.beliefs[point]
        return (yield from self._read(episode, point, None))

    def _read(self, episode: Episode, point: int, reasoning: Turn | None) -> Task[Belief]:
        slot = answer_slot(self.dialect, self._context(episode, point), reasoning)
        cutoffs = self.settings.thresholds().of(free_text=episode.sample.free_text)
        (belief,) = yield from beliefs_at([slot], self.dialect, episode.sample, cutoffs, self.grader)
        return belief or Belief.UNSURE

    def _opening(self, episode: Episode, choice: _Choice, *, call: bool) -> Opening:
        dialect, sample, context = self.dialect, episode.sample, self._context(episode, choice.point)
        slot = (call_slot if call else answer_slot)(dialect, context, choice.reasoning)
        following = as_answers(dialect, *sample.question.letters or [sample.answer])
        if call:
            following = (write_call(dialect.call, (0, 0, 1, 1)).removeprefix(dialect.call.open),)
        *earlier, last = slot.messages
        *said, tag = last.parts

        def saying(*more: str) -> Conversation:
            return replace(slot, messages=(*earlier, Message("assistant", (*said, *more))))

        # This drops a last token that would merge with `following`.
        row, _ = self.encoder.branch(saying(f"{choice.rest}{tag}"), following)
        return Opening(row, range(len(self.encoder.encode(saying()).ids), len(row.ids)))

    def _context(self, episode: Episode, point: int) -> Conversation:
        return conversation(self.dialect, episode.sample.question, episode.trajectory.until(point))

    def _reasoning(self, turn: Turn, text: str) -> tuple[Turn | None, str]:
        """The turn's sampled tokens that lie within its opening `text`, and what they leave of that text."""
        if not text.strip():
            return None, ""
        ids = turn.token_ids or ()
        while not text.startswith(said := self.encoder.decode(ids)):
            ids = ids[:-1]
        return Turn(said, ids), text.removeprefix(said)


def coordinates_in(dialect: Dialect, encoder: Encoder, row: Encoded, span: range) -> Iterator[int]:
    """The tokens of a turn that hold digits, from its call's opening tag on."""
    said = ""
    for token in span:
        said += (piece := encoder.decode([row.ids[token]]))
        if dialect.call.open in said and any(map(str.isdigit, piece)):
            yield token


def _while_the_prior_holds(beliefs: list[Belief]) -> list[Belief]:
    """Drop a wrong belief that came from a crop: it is often a misreading, which no further call mends."""
    held = len(list(takewhile(lambda belief: belief is Belief.WRONG, beliefs)))
    return beliefs[:held] + [Belief.UNSURE if own is Belief.WRONG else own for own in beliefs[held:]]
