from dataclasses import replace

import pytest
from scripted import QUESTION, Recital, call, small_dialect

from veg_rl import BackendError
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import always, calls_at, rollout
from veg_rl.agent.tasks import drive, run, together
from veg_rl.audit.levels.counterfactuals import corrupting
from veg_rl.images import Box
from veg_rl.markup import Reasoning
from veg_rl.nouns import Ending, Trajectory
from veg_rl.protocol import Completion, Decoding, Failure, Forced, Generate

ANSWER = "<answer>B</answer>"


def play(*lines, limits=None, **options):
    model = Recital(*lines)
    return run(model, rollout(small_dialect().with_settings(**limits or {}), QUESTION, 0, **options)), model


def test_a_call_then_an_answer():
    trajectory, model = play(call(), ANSWER)
    assert (trajectory.ending, trajectory.answer) == (Ending.ANSWERED, "B")
    assert [c.box for c in trajectory.calls] == [Box(200, 200, 400, 400)]
    roles = [message.role for message in model.requests[1].conversation.messages]
    assert roles == ["system", "user", "assistant", "tool"]
    assert model.requests[0].seed != model.requests[1].seed


def test_using_the_whole_budget_is_not_hitmax_but_asking_for_more_is():
    assert play(call(), call(), ANSWER, limits={"max_calls": 2})[0].ending is Ending.ANSWERED
    trajectory, _ = play(call(), call(), call(), limits={"max_calls": 2})
    assert (trajectory.ending, len(trajectory.calls), trajectory.answer) == (Ending.CALL_LIMIT, 2, None)


def test_several_calls_share_a_turn_and_the_budget():
    trajectory, _ = play(call() + call(), call() + call(), limits={"max_calls": 3})
    assert [c.turn for c in trajectory.calls] == [0, 0, 1] and trajectory.ending is Ending.CALL_LIMIT


def test_a_malformed_call_gets_an_error_and_uses_budget():
    trajectory, model = play("<tool_call>{oops</tool_call>", call(), limits={"max_calls": 1})
    assert trajectory.calls[0].malformed and trajectory.ending is Ending.CALL_LIMIT
    assert model.requests[1].conversation.messages[-1].parts == ("Error: the call is not a JSON object",)


@pytest.mark.parametrize("turn", [ANSWER + call(), f"<think>{call()}</think>{ANSWER}"])
def test_a_turn_that_answers_first_is_final_and_its_call_is_not_run(turn):
    trajectory, _ = play(turn)
    assert (trajectory.calls, trajectory.answer) == ((), "B")


def test_an_empty_pair_of_tags_is_no_answer():
    assert len(play("I will answer in <answer>...</answer>." + call(), ANSWER)[0].calls) == 1


def test_hidden_reasoning_that_is_cut_short_is_no_overflow():
    trajectory, _ = play(call(), Completion("", finished=False, withheld=True))
    assert (trajectory.ending, trajectory.seen) == (Ending.TOKEN_LIMIT, 1)


def test_the_direct_arm_reads_a_call_as_plain_text():
    trajectory, _ = play(call(), tool=False)
    assert (trajectory.calls, trajectory.ending) == ((), Ending.NO_ANSWER)


def test_a_made_up_observation_is_no_call():
    trajectory, _ = play("<tool_response><|image_pad|></tool_response> I cannot tell.")
    assert (trajectory.calls, trajectory.ending) == ((), Ending.NO_ANSWER)


def test_an_observation_over_the_token_budget_is_dropped_whole():
    trajectory, _ = play(*[call()] * 12, limits={"max_tokens": 250})  # room for two crops
    assert trajectory.ending is Ending.TOKEN_LIMIT and trajectory.seen == 2
    assert [(c.dropped, len(c.views)) for c in trajectory.calls] == [(False, 1), (False, 1), (True, 0)]


def test_a_turn_cut_short_in_its_thought_runs_nothing():
    trajectory, _ = play(Completion(f"<think>Perhaps {call()} or {ANSWER}, and also", finished=False))
    assert (trajectory.calls, trajectory.ending) == ((), Ending.TOKEN_LIMIT)


def test_a_failed_request_is_an_error():
    with pytest.raises(BackendError, match="refused"):
        play(call(), Failure("refused"))


def test_the_model_reacts_to_a_replaced_observation_and_nested_zooms_follow_the_request():
    lines = call((0, 0, 500, 500)), call((500, 500, 1000, 1000), source=1), ANSWER
    trajectory, model = play(*lines, intervene=corrupting("random_crop", 0, small_dialect(), QUESTION))
    assert [c.box for c in trajectory.calls] == [Box(0, 0, 500, 500), Box(250, 250, 500, 500)]
    shown = model.requests[-1].conversation.views[1:]
    assert [c.box.overlap(view.box) for c, view in zip(trajectory.calls, shown, strict=True)] == [0, 0]


def test_the_second_hook_ends_the_calling():
    def after_one(so_far):
        return (yield from always(so_far)) and len(so_far.calls) == 1

    trajectory, model = play(call(), "C</answer>" + call(), must_answer=after_one)
    assert (len(trajectory.calls), trajectory.answer) == (1, "C")
    assert model.requests[1].conversation.messages[-1].parts == ("<answer>",)


def test_observations_of_one_turn_share_one_user_message():
    dialect = small_dialect("plain")
    start = calls_at(dialect, QUESTION, [Box(0, 0, 100, 100)])
    twice = replace(start, calls=start.calls * 2)
    assert [m.role for m in conversation(dialect, QUESTION, twice).messages] == ["user", "assistant", "user"]


def test_a_question_is_never_read_as_a_template():
    question = replace(QUESTION, text="Is $image worth ${5} or $options?")
    context = conversation(small_dialect(), question, Trajectory())
    assert len(context.views) == 1 and context.messages[-1].parts[1].startswith(question.text)


def test_the_driver_keeps_to_its_width_and_sends_equal_requests_once():
    class Counting:
        def __init__(self):
            self.batches = []

        score = None

        def generate(self, requests):
            self.batches.append(len(requests))
            return [Completion(ANSWER)] * len(requests)

    model = Counting()
    tasks = (rollout(small_dialect(), QUESTION, seed) for seed in (0, 0, 1, 2, 3, 4, 5))
    assert len(list(drive(model, tasks, width=3))) == 7 and model.batches == [2, 3, 1]


def test_forced_answers_wait_for_the_slowest_rollout_and_share_one_batch():
    batches = []

    def serve(requests):
        batches.append((type(requests[0]), len(requests)))
        return [Completion(ANSWER)] * len(requests)

    def task(turns):
        for kind in (*[Generate] * turns, Forced):
            yield [kind(None, Decoding(), turns, 1)]

    run(None, together(map(task, (1, 2, 3))), {Generate: serve, Forced: serve})
    assert batches == [(Generate, 3), (Generate, 2), (Generate, 1), (Forced, 3)]


def test_a_dialect_names_the_tags_of_its_reasoning():
    """A call or an answer inside them is a draft. Between the default tags it would now count."""
    dialect = small_dialect().model_copy(update={"reasoning": Reasoning("[THINK]", "[/THINK]")})
    lines = f"<think>{call()}</think>", f"[THINK]{call()}<answer>A</answer>[/THINK]{ANSWER}"
    trajectory = run(Recital(*lines), rollout(dialect, QUESTION, 0))
    assert (len(trajectory.calls), trajectory.answer) == (1, "B")
