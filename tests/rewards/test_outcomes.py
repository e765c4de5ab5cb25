"""Where the outcome comes from, in training: matching, a judge, or the user's functions. And free text."""

import logging
import math
from dataclasses import replace

import pytest
from pytest import approx
from scripted import call
from servers import serving
from speakers import Fixed
from training import CONVINCING, RIGHT, SCRIPTS, USEFUL, USELESS, WRONG, by_turn, rolled_out

from veg_rl import BackendError, InputError
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.protocol import Completion, Forced, Scores
from veg_rl.rewards.episodes import grading
from veg_rl.rewards.episodes.grading import load_reward_funcs

OUTCOME_ONLY = {"step_weight": 0, "stop_weight": 0, "scale_rewards": "none"}


def answer(text):
    return f"<answer>{text}</answer>"


def first_turns(trainer):
    return [turns[0] for turns in by_turn(trainer, rolled_out(trainer))]


@pytest.fixture
def written(build, sample, monkeypatch):
    """A trainer on a free-text item. `forced` is its answer and confidence once it has seen CONVINCING."""
    item = replace(sample, question=replace(sample.question, options=()), answer="north gate")

    def written(scripts, forced=("north gate", 0.95), **settings):
        trainer = build(scripts, samples=[item], **settings)
        scripted = TransformersBackend.generate

        def belief(request):
            seen = (134, 0, 166, 128) in [view.box for view in request.conversation.views]
            return forced if seen else ("a wall", 0.99)

        def generate(self, requests):
            if not isinstance(requests[0], Forced):
                return scripted(self, requests)
            assert all(request.decoding.temperature == 0 for request in requests)
            return [Completion(f" {belief(request)[0]}</answer>") for request in requests]

        def score(self, requests):
            def likelihood(request):
                said, sure = belief(request)
                return sure if request.continuations[0].strip() == said else 0.1

            return [Scores((2 * math.log(likelihood(request)),), (2,)) for request in requests]

        monkeypatch.setattr(TransformersBackend, "generate", generate)
        monkeypatch.setattr(TransformersBackend, "score", score)
        return trainer

    return written


@pytest.fixture
def judge():
    moods = {"back door": "Hard to say.", "northern": "yes", "a wall": "no"}
    model = Fixed(lambda chat: next((said for key, said in moods.items() if key in chat.text), "yes"))
    with serving(model, kind="bare") as server:
        yield {"judge_url": server.url, "judge_model": "judge"}


TWO_LOOKS = [[call(CONVINCING), call(USELESS), answer("North gate.")], *[[answer("a wall")]] * 3]


@pytest.mark.parametrize(
    ("forced", "weight"), [(("a wall", 0.99), 4 + 4), (("a wall", 0.6), 4), (("north gate", 0.99), 4 + 1)]
)
def test_the_loss_of_the_branches_weighs_free_text_by_the_forced_answer_at_each_turn(written, forced, weight):
    trainer = written([[call(CONVINCING), answer("a wall")]] * 4, forced)  # before the call, it is misled
    assert {episode.branch.weight for episode in rolled_out(trainer)["episodes"]} == {weight}


@pytest.mark.parametrize(
    ("forced", "judged", "credit"),
    [
        (("north gate", 0.95), False, [0.7, -0.2]),
        (("north gate", 0.6), False, [0.5, -0.05]),  # right, but not confident
        (("a wall", 0.99), False, [-0.05, -0.05]),  # confident, but wrong
        (("the northern one", 0.95), False, [-0.05, -0.05]),
        (("the northern one", 0.95), True, [-0.05, -0.2]),  # the gold text's likelihood never rose
    ],
)
def test_free_text_is_saturated_where_the_forced_answer_is_right_and_confident(
    written, judge, forced, judged, credit
):
    trainer = written(TWO_LOOKS, forced, **judge if judged else {})
    batch = rolled_out(trainer)
    episode = batch["episodes"][0]
    assert episode.call_credit(trainer.args, group_solved=True) == approx(credit)
    assert bool(episode.branch and episode.branch.stops) == (credit[1] == -0.2)
    assert (
        "veg/mean_veg_text" in trainer._metrics["train"] and "veg/mean_veg" not in trainer._metrics["train"]
    )
    assert trainer._compute_loss(trainer.model, batch).isfinite()


def test_a_failed_judgement_takes_the_rollout_out_of_its_group(written, judge, caplog):
    scripts = [
        [call(CONVINCING), answer("the northern one")],
        [call(CONVINCING), call(USELESS), answer("the back door")],  # it would have a stop branch
        [answer("a wall")],
        [answer("north gate")],
    ]
    trainer = written(scripts, format_weight=0.5, **judge)
    with caplog.at_level(logging.WARNING):
        batch = rolled_out(trainer)
    # Three are left. Their outcomes 1, 0, 1 have a deviation of sqrt(1/3); their credit is 0.7, 0, 0.
    right, wrong = (value / (math.sqrt(1 / 3) + 1e-4) for value in (1 / 3, -2 / 3))
    expected = [[right + 2.8 / 3, right], [0, 0, 0], [wrong - 1.4 / 3], [right - 1.4 / 3]]
    assert by_turn(trainer, batch) == [approx(row, abs=1e-5) for row in expected]
    in_loss = (batch["tool_mask"] * batch["completion_mask"]).sum(1)
    assert (
        in_loss[1] == 0 and batch["num_items_in_batch"] == in_loss.sum() and not batch["episodes"][1].branch
    )
    logged = trainer._metrics["train"]
    assert logged["veg/unjudged"] == [0.25] and logged["veg/accuracy"] == approx([2 / 3])
    assert "A judgement failed" in caplog.text


def test_so_does_a_failed_judgement_of_a_forced_answer(written, judge):
    trainer = written(TWO_LOOKS, ("the back door", 0.95), **judge)
    assert [episode.correct for episode in rolled_out(trainer)["episodes"]] == [None, False, False, False]


def test_a_judge_that_only_fails_stops_the_run(written, judge, monkeypatch):
    monkeypatch.setattr(grading, "_GIVE_UP", 6)
    trainer = written([[answer("the back door")]] * 4, max_steps=3, **judge)
    with pytest.raises(BackendError, match="6 judgements in a row failed"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_own_functions_are_added_with_their_weights_and_see_the_rows_columns(build, sample):
    given = {}

    def brevity(completions, **rest):
        given.update(rest, completions=completions)
        return [-len(messages) for messages in completions]

    item = replace(sample, columns={"source": "maps"})
    trainer = build(samples=[item], reward_funcs=[brevity], reward_weights=[0.1], **OUTCOME_ONLY)
    assert first_turns(trainer) == approx([0.1, 0.5, 0.1, -0.7], abs=1e-6)  # of 0.5, 0.9, 0.5 and -0.3
    assert [message["role"] for message in given["completions"][3]] == ["assistant", "tool", "assistant"]
    assert given["completions"][3][-1]["content"] == WRONG and given["parsed_answer"] == list("AAAB")
    assert (given["source"], given["solution"]) == (["maps"] * 4, ["A"] * 4)
    assert trainer._metrics["train"]["veg/accuracy"] == [0.75] and trainer.args.reward_weights == [0.1]


def test_a_shaped_reward_does_not_decide_who_is_correct(build, caplog):
    with caplog.at_level(logging.WARNING):
        trainer = build(reward_funcs=[lambda completions, **_: [5.0] * len(completions)])
    wrong = rolled_out(trainer)["episodes"][3]
    assert wrong.call_credit(trainer.args, group_solved=True) == [-0.05] and "can outrank" in caplog.text


def test_the_format_reward(build):
    scripts = [[RIGHT], ["The answer is A"], ["<tool_call>{</tool_call>", RIGHT], ["<answer>A"]]
    trainer = build(scripts, format_weight=0.4, **OUTCOME_ONLY)
    assert first_turns(trainer) == approx([0.3, -0.1, -0.1, -0.1], abs=1e-6)


def likes_b(parsed_answer, **_):
    return [letter == "B" for letter in parsed_answer]


async def likes_b_later(parsed_answer, trainer_state, **_):
    return likes_b(parsed_answer)


@pytest.mark.parametrize("func", [likes_b, likes_b_later])
def test_a_named_function_says_what_is_right_for_the_outcome_and_the_credit(build, func):
    trainer = build(reward_funcs=[func], correct_by=func.__name__)
    episodes = rolled_out(trainer)["episodes"]
    assert [episode.correct for episode in episodes] == [False, False, False, True]
    assert SCRIPTS[3][0] == call(USEFUL) and episodes[3].call_credit(
        trainer.args, group_solved=True
    ) == approx([0.4])
    assert trainer._metrics["train"]["reward"] == [0.25]


def test_correctness_is_never_guessed_from_a_score(build):
    def graded(completions, **_):
        return [0.8] * len(completions)

    with pytest.raises(InputError, match=r"graded gave 0.8 on item 'item-0'"):
        build(reward_funcs=[graded], correct_by="graded").train()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"correct_by": "other", "reward_funcs": [likes_b]}, "must name one of reward_funcs: likes_b"),
        ({"reward_weights": [1, 2], "reward_funcs": [likes_b]}, "2 reward_weights for 1"),
        ({"reward_funcs": ["a/model"]}, "must be callable"),
        ({"judge_model": "judge"}, "needs both"),
        ({"judge_model": "judge", "correct_by": "likes_b"}, "not both"),
        ({"audit_steps": 1}, "needs `held_out`"),
    ],
)
def test_settings_that_do_not_fit_together(build, settings, cause):
    with pytest.raises(InputError, match=cause):
        build(**settings)


def test_functions_load_from_a_file_or_a_module(tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text("BONUS = 3\ndef bonus(**_):\n    return [BONUS]\n")
    bonus, think = load_reward_funcs([f"{mine}:bonus", "trl.rewards:think_format_reward"])
    assert bonus() == [3] and think([[{"content": "<think>a</think>b"}]]) == [1]
    for name in ("bonus", f"{mine}:BONUS", f"{mine}:other", "gone.py:bonus", "no_such_module:f", "math:f"):
        with pytest.raises(InputError, match="function"):
            load_reward_funcs([name])
