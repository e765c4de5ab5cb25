"""Stop and look branches, against gradients worked out with the plain model."""

from dataclasses import replace

import pytest
import tiny
import torch
from pytest import approx
from scripted import call, small_dialect
from training import CONVINCING, GAPS, MISLEADING, RIGHT, USEFUL, USELESS, WRONG, rolled_out, same

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.tasks import run, together
from veg_rl.rewards.episodes.branching import Brancher
from veg_rl.rewards.grpo.loss import _of_a_choice
from veg_rl.settings.training import RewardSettings


def said(trainer, opening):
    """An opening's turn, as the text before its targets and the text of its targets."""
    decode, ids, targets = trainer.processing_class.decode, opening.row.ids, opening.targets
    return decode(ids[: targets.start]).rpartition("assistant\n")[2], decode(
        ids[targets.start : targets.stop]
    )


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, (1, 4, 0.25, 1)),
        ({"misled_answer_weight": 0}, (1, 0, 0.25, 1)),
        ({"stop_weight": 0.5, "needless_call_weight": 3}, (1.5, 2, 0.125, 0.5)),
        ({"stop_weight": 0}, (0, 0, 0, 0)),
    ],
)
def test_stop_weight_scales_every_branch(settings, weights):
    assert RewardSettings(**settings).branch_weights == weights


@pytest.fixture
def mislead(sample, monkeypatch):
    """Makes the model confident and wrong from the start, until it sees CONVINCING."""
    return lambda: monkeypatch.setitem(GAPS, sample.question.photo.box, -0.97)


@pytest.mark.parametrize("misled", [False, True], ids=["stop", "look"])
@pytest.mark.parametrize(
    "tags", [("<tool_call>", "<answer>"), ("<zoom in", "Final:")], ids=["token", "tokens"]
)
def test_the_loss_of_the_branches_is_the_unlikelihood_of_the_worse_opening(
    build, checkpoint, sample, mislead, tags, misled
):
    content = small_dialect().with_settings(max_calls=1).model_dump()
    content["call"]["open"], content["answer"]["prefix"] = tags
    dialect, thought = Dialect.model_validate(content), "<think>Hm.</think>"
    # Each rollout has one branch: before its only call if it is misled, and otherwise after it.
    scripts = [[call(USELESS), WRONG], [thought + call(USELESS), WRONG], [WRONG], [thought + WRONG]]
    point, weight, worse = (0, 4, tags[1]) if misled else (1, 1, tags[0])
    if misled:
        mislead()
    else:
        last = (call(USELESS), thought + call(USELESS), RIGHT, thought + RIGHT)
        scripts = [[call(CONVINCING), turn] for turn in last]
    scripts = [
        [t.replace("<tool_call>", tags[0]).replace("<answer>", tags[1]) for t in own] for own in scripts
    ]
    batch = rolled_out(trainer := build(scripts, dialect=dialect))

    model, processor = tiny.load(checkpoint())
    encode, loss = processor.tokenizer.encode, 0
    for episode, reasoning in zip(batch["episodes"], ["", thought] * 2, strict=True):
        context = conversation(dialect, sample.question, episode.trajectory.until(point))
        inputs = tiny.stock_inputs(processor, context)
        more, targets = torch.tensor([encode(reasoning + worse)]), encode(worse)
        for key, fill in {"input_ids": more, "attention_mask": 1, "mm_token_type_ids": 0}.items():
            inputs[key] = torch.cat([inputs[key], torch.zeros_like(more) + fill], 1)
        logprobs = model(**inputs).logits[0, -len(targets) - 1 : -1].double().log_softmax(-1)
        loss -= weight * torch.log1p(-logprobs[range(len(targets)), targets].sum().exp())
    by_hand = torch.autograd.grad(loss / batch["num_items_in_batch"], list(model.parameters()))
    by_hand = torch.cat([gradient.flatten() for gradient in by_hand])

    # A random model all but never says these tags, so the term is taken alone and not as a difference.
    trainer._compute_loss(trainer.model, batch | {"advantages": 0 * batch["advantages"]}).backward()
    found = torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])
    assert by_hand.norm() > 0 and same(found / by_hand.norm(), by_hand / by_hand.norm())
    assert (len(targets) > 1) == (tags[1] == "Final:")


def test_the_loss_of_the_branches_weighs_every_confident_choice_whatever_the_rollout_chose(build):
    scripts = [
        [call(CONVINCING), f"<think>It is north.</think>\n{call(USELESS)}", RIGHT],
        [call(CONVINCING), f"<think>I doubt it.</think>\n{RIGHT}"],
        [call(MISLEADING), call(USELESS), WRONG],  # a crop misled it, and not its prior
        [call(CONVINCING), f"<think>North.</think>\n{RIGHT}"],
    ]
    trainer = build(scripts, dialect=small_dialect().with_settings(max_calls=3))
    twice, doubtful, misled, good = (episode.branch for episode in rolled_out(trainer)["episodes"])
    assert (twice.weight, twice.stops, doubtful, misled) == (2, 2, None, None)
    assert good.better is None and said(trainer, good.worse) == ("<think>North.</think>\n", "<tool_call>")


def test_a_wrong_prior_has_a_look_branch_for_as_long_as_it_holds_and_a_call_is_left(build, mislead):
    mislead()
    scripts = [
        [WRONG],
        [call(USELESS), WRONG],
        [call(USELESS), call(USEFUL), WRONG],
        [call(CONVINCING), RIGHT],
    ]
    episodes = rolled_out(build(scripts, dialect=small_dialect().with_settings(max_calls=2)))["episodes"]
    assert [episode.branch.weight for episode in episodes] == [4, 4 + 4, 4 + 4, 4 + 1]


@pytest.mark.parametrize("lead", [-5.0, 0.0, 5.0, 10.0, 30.0])
def test_a_policy_that_is_certain_to_call_still_gets_the_whole_gradient(lead):
    logits = torch.tensor([20.0, 20.0 + lead], requires_grad=True)  # of the answer and of the call
    _of_a_choice(*logits.log_softmax(0)).backward()
    calling = torch.sigmoid(torch.tensor(lead)).item()
    assert logits.grad.tolist() == approx([-calling, calling], rel=1e-3)


def test_the_loss_of_the_branches_gives_to_reasoning_and_answering_in_proportion():
    logits = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)  # of the answer, the call and a thought
    _of_a_choice(*logits.log_softmax(0)[:2]).backward()
    answer, calling, thought = (logits.grad / logits.softmax(0)).tolist()
    assert answer == approx(thought) and answer < 0 < calling


def test_the_stop_branch_follows_the_policys_reasoning_if_it_is_still_sure(build):
    scripts = [
        [call(CONVINCING), *(f"<think>It is north.</think>\n{own}" for own in (call(USELESS), RIGHT))],
        [call(CONVINCING), f"<think>I doubt it.</think>\n{call(USELESS)}", RIGHT],
        [call(CONVINCING) + call(USELESS), RIGHT],  # it called again before it could have known
        [call(CONVINCING), call(USELESS), call(USELESS), call(USELESS)],  # the last is over the limit
    ]
    trainer = build(scripts, dialect=small_dialect().with_settings(max_calls=3), stop_weight=1)
    sure, doubtful, blind, endless = (episode.branch for episode in rolled_out(trainer)["episodes"])
    assert said(trainer, sure.worse) == ("<think>It is north.</think>\n", "<tool_call>")
    assert (sure.weight, doubtful.stops, blind.stops, endless.weight) == (2, 1, 1, 3)


def test_a_rollout_with_both_kinds_of_branch_draws_one_by_its_weight(build, mislead):
    mislead()
    trainer = build([[call(CONVINCING), f"<think>North.</think>{RIGHT}"]] * 4, misled_answer_weight=3)
    episode, maker = rolled_out(trainer)["episodes"][0], trainer._maker
    brancher = Brancher(maker.dialect, maker.encoder, maker.settings, maker.grader)
    with trainer.policy() as backend:
        branches = run(backend, together(brancher.branch(episode, seed) for seed in range(100)))
    worse = [said(trainer, branch.worse) for branch in branches]
    assert set(worse) == {("", "<answer>"), ("<think>North.</think>", "<tool_call>")}
    assert 65 < worse.count(("", "<answer>")) < 85 and {branch.weight for branch in branches} == {4}


def test_a_branch_is_weighted_by_the_places_that_it_stands_for(build):
    trainer = build(stop_weight=1)
    batch = rolled_out(trainer)

    def loss(count):
        episodes = [
            replace(e, branch=replace(e.branch, weight=count)) if e.branch else e for e in batch["episodes"]
        ]
        return trainer._compute_loss(trainer.model, batch | {"episodes": episodes}).item()

    assert loss(100) > loss(0) and loss(300) - loss(0) == approx(3 * (loss(100) - loss(0)), rel=1e-3)


@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "dr_grpo", "luspo"])
def test_a_branch_weighs_as_much_as_a_token_of_advantage_one_under_each_loss(build, loss_type):
    trainer = build(stop_weight=1, loss_type=loss_type)
    batch = rolled_out(trainer)
    nothing = torch.zeros_like(batch["advantages"])
    one_token = nothing.clone()
    one_token[0, 0] = 1
    branch = trainer._compute_loss(trainer.model, batch | {"advantages": nothing}).item()
    token = branch - trainer._compute_loss(trainer.model, batch | {"advantages": one_token}).item()
    (weight,) = (episode.branch.weight for episode in batch["episodes"] if episode.branch)
    assert branch / token == approx(weight * trainer._metrics["train"]["veg/branch_loss"][0], rel=1e-3)
