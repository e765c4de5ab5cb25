"""Attention along paths against the plain way: each token, alone, over the keys before it."""

import random

import numpy as np
import pytest
import torch

from veg_rl.backends.hf.shared.attention import Pass, Span, Store, group_spans, is_large

CPU = torch.device("cpu")


def forest(rng):
    """Two long prompts and a short one. Each further span forks from an earlier one, or extends it."""
    spans, count = [], 0
    for new in [1500, 900, 30, *rng.choices((1, 1, 1, 2, 5, 60), k=30)]:
        stem = np.empty(0, np.int64)
        if len(spans) >= 3:
            stem = rng.choice(spans).path
            stem = stem[: len(stem) - rng.choice((0, 0, 1, 7))]
        spans.append(Span(np.concatenate([stem, count + np.arange(new)]), new))
        count += new
    return spans, count


def plainly(spans, query, key, value):
    outputs = []
    for path, new in spans:
        keys, values = (own[path].repeat_interleave(2, 1) for own in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[path[-new:]], keys) / 2
        ahead = torch.arange(len(path)) > torch.arange(len(path) - new, len(path))[:, None]
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(ahead, -torch.inf).softmax(-1), values)
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("seed", range(4))
def test_every_kind_of_group_gives_the_plain_output_and_gradient(seed):
    spans, count = forest(random.Random(seed))
    merged, padded = group_spans(spans, on_cpu=True)
    assert sorted(index for members in merged + padded for index in members) == list(range(len(spans)))
    assert merged and {is_large(spans[members[0]]) for members in padded} == {True, False}

    torch.manual_seed(seed)
    inputs = [torch.randn(count, heads, 4, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    found, plain = Pass(spans, None, CPU).attend(0, *inputs, None), plainly(spans, *inputs)
    torch.testing.assert_close(found, plain)
    weights = torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(own, inputs, weights) for own in (found, plain)))


def siblings(items, shared, own):
    """Eight rollouts of each item, about to sample a token. All begin with one system prompt."""
    fresh = iter(np.arange(600, 10**6).reshape(-1, 100))

    def slots(count):
        return np.concatenate([next(fresh) for _ in range(count // 100)])

    prompts = [np.concatenate([np.arange(600), slots(shared)]) for _ in range(items)]
    return [Span(np.concatenate([prompt, slots(own)]), 1) for _ in range(8) for prompt in prompts]


@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_siblings_of_a_4k_photo_are_merged_item_by_item(on_cpu):
    merged, padded = group_spans(siblings(3, 8000, 300), on_cpu=on_cpu)
    assert sorted(map(sorted, merged)) == [list(range(item, 24, 3)) for item in range(3)] and not padded


def test_a_sampled_token_fetches_its_siblings_prompt_once(monkeypatch):
    spans, store, fetched = siblings(1, 8000, 300), Store(11000), []
    store.reserve(11000)
    store.put(0, torch.arange(11000), torch.zeros(11000, 2, 1, 4))
    attend = torch.nn.functional.scaled_dot_product_attention

    def counting(query, key, *rest, **named):
        fetched.append(key.size(0) * key.size(2))
        return attend(query, key, *rest, **named)

    monkeypatch.setattr("veg_rl.backends.hf.shared.attention.scaled_dot_product_attention", counting)
    Pass(spans, store, CPU).attend(0, *torch.zeros(3, 8, 1, 4), None)
    assert fetched == [pytest.approx(8600 + 8 * 300, abs=15)]  # 71,200 if each had its own copy
