"""Sequences that share a row, held to the model's own pass over each."""

import random

import numpy as np
import pytest
import tiny
import torch
from scripted import make_samples, small_dialect
from trl.trainer.utils import add_fused_lm_head

from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.backends.hf.shared import attention
from veg_rl.backends.hf.shared.layout import Layout
from veg_rl.backends.tokens.encoding import Encoded
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder
from veg_rl.rewards.common.rows import SeparateRows, SharedRow

BOXES = [Box(0, 0, 64, 64), Box(100, 100, 164, 164), Box(0, 100, 160, 164)]  # two have the same tokens


def forest(encoder, dialect, samples, rng):
    """With repeats, prefixes of one another, and forks in text and at images."""
    for _ in range(12):
        question = rng.choice(samples).question
        path = calls_at(dialect, question, [])
        for box in rng.choices(BOXES, k=rng.randrange(3)):
            made = calls_at(dialect, question, [*(call.box for call in path.calls), box])
            path = type(path)(
                tuple(calls_at(dialect, question, BOXES[:1] * len(made.calls)).turns), made.calls
            )
        row = encoder.encode(conversation(dialect, question, path))
        yield Encoded(row.ids + tuple(rng.choices((40, 41), k=rng.randrange(4))), row.views)


@pytest.fixture
def case(checkpoint, tmp_path):
    def make(family, seed):
        model, processor = tiny.load(checkpoint(family))
        dialect, rng = small_dialect("plain"), random.Random(seed)
        encoder = make_encoder(processor, dialect)
        sequences = list(forest(encoder, dialect, make_samples(tmp_path, ["uses"] * 2), rng))
        wanted = [[*rng.sample(range(1, len(row.ids)), 9), len(row.ids) - 1] for row in sequences]
        return model, encoder, sequences, wanted

    return make


def with_gradient(model, log_probs):
    model.zero_grad()
    log_probs.sum().backward()
    return log_probs, torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None])


def plainly(model, encoder, sequences, wanted):
    found = []
    for row, tokens in zip(sequences, wanted, strict=True):
        logits = model(**encoder.token_inputs([row], "right"), **encoder.pixel_inputs(row.views)).logits
        found += [logits[0, at - 1].log_softmax(-1)[row.ids[at]] for at in tokens]
    return with_gradient(model, torch.stack(found))


def shape_if_exact(rows, model, encoder, wanted, plain):
    add_fused_lm_head(model)
    shapes = []
    model.get_decoder().norm.register_forward_hook(lambda _, __, states: shapes.append(states.shape[:2]))
    output = rows.run(model, model, wanted, encoder.pixel_inputs(rows.views), torch.device("cpu"))
    log_probs, gradient = with_gradient(model, output.log_probs[0])
    assert torch.allclose(log_probs, plain[0], atol=1e-4)
    assert (gradient - plain[1]).norm() < 1e-5 * plain[1].norm()
    return shapes


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize(("seed", "large", "reentrant"), [(0, 2**19, None), (1, 0, False), (2, 2**12, True)])
def test_a_shared_row_holds_each_distinct_token_once_and_gives_the_plain_gradient(
    case, monkeypatch, family, seed, large, reentrant
):
    monkeypatch.setattr(attention, "_LARGE", large)  # long spans take another way through the attention
    model, encoder, sequences, wanted = case(family, seed)
    plain, layout = plainly(model, encoder, sequences, wanted), Layout(model, encoder)
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        attention.follow_paths_when_recomputed(model.get_decoder())

    shapes = shape_if_exact(SharedRow(sequences, encoder, layout), model, encoder, wanted, plain)

    prefixes = set()
    for row in sequences:
        starts = [tokens[0] for tokens in layout.images(np.array(row.ids), row.views)]
        ends = range(1, len(row.ids) + 1)
        prefixes |= {(row.ids[:end], row.views[: sum(start < end for start in starts)]) for end in ends}
    assert shapes == [(1, len(prefixes))]
    assert model.get_decoder().config._attn_implementation == "sdpa"


def test_a_target_that_two_sequences_share_goes_through_the_head_once(case):
    model, encoder, (sequence, *_), (tokens, *_) = case("qwen3_vl", 0)
    plain = plainly(model, encoder, [sequence] * 2, [tokens, tokens[::-1]])
    rows, labels = SharedRow([sequence] * 2, encoder, Layout(model, encoder)), []
    model.register_forward_pre_hook(lambda _, __, own: labels.append(own["shift_labels"]), with_kwargs=True)
    shape_if_exact(rows, model, encoder, [tokens, tokens[::-1]], plain)
    assert [own.shape for own in labels] == [(1, len(set(tokens)))] and len(tokens) > 1


def test_separate_rows_are_padded_to_few_shapes(case):
    model, encoder, sequences, wanted = case("qwen3_vl", 0)
    sequences, wanted = sequences[:3], wanted[:3]
    plain = plainly(model, encoder, sequences, wanted)
    ((count, width),) = shape_if_exact(SeparateRows(sequences, encoder, 128), model, encoder, wanted, plain)
    assert count == 3 and width % 128 == 0 < width - max(len(row.ids) for row in sequences) < 128
