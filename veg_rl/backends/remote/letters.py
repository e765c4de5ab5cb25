"""Reading letters from a server: how its tokenizer splits them, and their scores in its `top_logprobs`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from veg_rl.backends.remote.replies import Position
from veg_rl.errors import BackendError
from veg_rl.protocol import Scores

Tokens = tuple[int, ...]

_MOST_STEPS = 24  # each token costs a request; a longer continuation is read in one uncached pass
NO_VALUE = -9999.0  # what servers write for minus infinity
_ROUNDING = 1e-6  # of a sum of float32 probabilities
_SPACES = str.maketrans("Ġ▁", "  ")  # as tokenizers write them
_LETTER = re.compile(r"(\W*)(\w)(\s*|[.,:)\]<]\W*)")


@dataclass(frozen=True)
class Stem:
    """The text of an unfinished assistant turn, and the tokens that its prompt must end with."""

    text: str
    ending: Tokens

    def ends(self, prompt: Sequence[int]) -> bool:
        return tuple(prompt[-len(self.ending) :]) == self.ending


@dataclass(frozen=True)
class Branch:
    text: str  # the scored text, including any end of the prefix that merged with it
    tokens: Tokens
    stems: tuple[Stem, ...]  # one before each token; empty if a token starts inside a character
    whole: Stem  # the stem after the last token

    @property
    def steps(self) -> list[tuple[Stem, int]]:
        return list(zip(self.stems, self.tokens, strict=False))


def wanted(branches: Sequence[Branch]) -> dict[Stem, list[int]]:
    """The tokens to ask for after each stem. Letters share their stem, so they need just one request."""
    tokens: dict[Stem, set[int]] = {}
    for own in branches:
        for stem, token in own.steps:
            tokens.setdefault(stem, set()).add(token)
    return {stem: sorted(each) for stem, each in tokens.items()}


def branch(
    prefix: str,
    continuations: Sequence[str],
    tokenize: Callable[[str], Tokens],
    decode: Callable[[Tokens], str],
) -> tuple[Branch, ...]:
    """Tokenise the continuations in context. If `>A` is one token, `>D` is also scored from `>` on."""
    wholes = [tokenize(prefix + text) for text in continuations]
    context = tokenize(prefix)
    shared = len(context)
    while any(ids[:shared] != context[:shared] for ids in wholes):
        shared -= 1

    def follow(text: str, ids: Tokens) -> Branch:
        decoded = decode(ids)
        stems: list[Stem] = []
        for end in range(shared, len(ids)) if len(ids) - shared <= _MOST_STEPS else ():
            stem = text.removesuffix(decoded.removeprefix(decode(ids[:end])))
            if tokenize(stem) != ids[:end]:  # as in the middle of a character
                stems = []
                break
            stems.append(Stem(stem, ids[shared - 1 : end]))
        scored = decoded.removeprefix(decode(ids[:shared]))
        return Branch(scored, ids[shared:], tuple(stems), Stem(text, ids[shared - 1 :]))

    return tuple(follow(prefix + text, ids) for text, ids in zip(continuations, wholes, strict=True))


def read_letters(position: Position, letters: Sequence[str], prefix: str) -> Scores:
    """Sum each letter's probability over its listed spellings. An unlisted letter gets an upper bound."""
    entries = [(each.token, each.logprob) for each in position.top_logprobs or () if each.logprob is not None]
    listed = [(token, logprob) for token, logprob in entries if logprob > NO_VALUE]
    if not listed or any(math.isnan(logprob) for _, logprob in entries):
        raise BackendError("the server's log-probabilities are absent or not finite")
    ranked = [logprob for _, logprob in listed]
    total = probability_of(ranked)
    found: dict[str, list[float]] = {letter.strip(): [] for letter in letters}
    spellings = set()
    for token, logprob in listed:
        match = _LETTER.fullmatch(token.translate(_SPACES))
        # A token such as `>A` counts only if the prefix ends with `>`.
        if match and match[2] in found and prefix.rstrip().endswith(match[1].strip()):
            found[match[2]].append(logprob)
            spellings.add((match[1], match[3]))
    if not spellings:
        return Scores(())

    # An unlisted letter has at most the leftover probability, and no spelling of it outranks a listed token.
    bound = math.log(max(0.0, 1 - total) + _ROUNDING)
    if listed[0][0] == position.token and ranked[0] < min(ranked[1:], default=math.inf):
        del ranked[0]  # the sampled token, which vLLM puts first whatever its rank
    if ranked:
        bound = min(bound, min(ranked) + math.log(len(spellings)))
    own = [found[letter.strip()] for letter in letters]
    return Scores(
        tuple(min(0.0, float(np.logaddexp.reduce(values)) if values else bound) for values in own),
        (1,) * len(own),
        tuple(index for index, values in enumerate(own) if not values),
    )


def probability_of(logprobs: Sequence[float]) -> float:
    """The total probability of distinct tokens at one position. Raises if it is clearly above 1."""
    total = sum(math.exp(min(logprob, 1.0)) for logprob in logprobs)
    if not total < 1.05:  # low precision can take it a little over 1
        raise BackendError("the server's scores are not log-probabilities: they add up to more than 1")
    return total
