"""The gate's reading, taken on the client's own messages, so that it shares their prefix cache."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import as_answers
from veg_rl.agent.rollout import FORCED_TOKENS
from veg_rl.audit.levels.probe import Guess, find_answer
from veg_rl.backends.remote.letters import (
    NO_VALUE,
    Branch,
    Tokens,
    branch,
    probability_of,
    read_letters,
    wanted,
)
from veg_rl.backends.remote.messages import CONTINUE
from veg_rl.backends.remote.replies import ChatReply, Position
from veg_rl.backends.remote.vllm_server import asking_for, listed
from veg_rl.errors import BackendError
from veg_rl.gating.features import Belief
from veg_rl.gating.proxy.history import History
from veg_rl.gating.proxy.upstream import Headers, Upstream
from veg_rl.nouns import Question, Reading

# Fields that affect only the client's own reply. Any other field may affect the prompt, so it is kept.
_NOT_FOR_A_READING = {
    *("messages", "stream", "stream_options", "request_id", "store", "metadata", "top_logprobs"),
    *("max_completion_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias", "allowed_token_ids"),
    *("top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words"),
}
_TOP = 20  # vLLM's limit

# For a model and its letters: how they are tokenised, or None if the upstream cannot score them exactly.
Spellings = MutableMapping[tuple[Any, tuple[str, ...]], tuple[Branch, ...] | None]
Recent = MutableMapping[bytes, Belief | None]


@dataclass
class Reader:
    """For one request. Its methods raise `BackendError` or an error of httpx if a reading fails."""

    upstream: Upstream
    target: bytes
    headers: Headers
    dialect: Dialect
    history: History
    question: Question
    spellings: Spellings
    replies: dict[int, dict[str, Any]] = field(default_factory=dict)  # the last raw reply for each `upto`

    async def recall(self, upto: int, recent: Recent, *, fresh: bool) -> Belief | None:
        """`believe`, cached by client and messages. `fresh` bypasses the cache."""
        keys = [value.hex() for name, value in self.headers if name == b"authorization"]
        messages = self.history.digests[upto - 1].hex()
        key = sha256(to_json([self.target.hex(), keys, self._kept(), messages])).digest()
        if fresh or (belief := recent.get(key)) is None:
            belief = recent[key] = await self.believe(upto)
        return belief

    async def believe(self, upto: int) -> Belief | None:
        """The model's belief after the first `upto` messages. None if it gives no answer."""
        if not self.question.options:
            return await self._guess(upto)
        letters = as_answers(self.dialect, *self.question.letters)
        key = self.history.body.get("model"), letters
        try:
            branches = self.spellings[key]
        except KeyError:
            branches = self.spellings[key] = await self._branches(letters)
        reading = await self._exactly(upto, branches) if branches else None
        if reading is None:
            if branches:  # the upstream has a tokenizer, but ignores `logprob_token_ids`
                self.spellings[key] = None
            reading = await self._from_the_likeliest(upto, letters)
        return Belief.of_letters(self.dialect, reading) if reading else None

    async def _exactly(self, upto: int, branches: Sequence[Branch]) -> Reading | None:
        after = {}
        for stem, tokens in wanted(branches).items():
            reply = await self._ask(upto, stem.text, asking_for(tokens))
            if (logprobs := listed(reply, tokens)) is None:
                return None
            if not stem.ends(reply.prompt_token_ids or []):
                raise BackendError("the prompt does not end at the answer slot")
            if min(logprobs.values()) <= NO_VALUE or not probability_of(list(logprobs.values())):
                raise BackendError("the model's logits are not finite")
            after[stem] = logprobs
        return Reading(tuple(sum(after[stem][token] for stem, token in own.steps) for own in branches))

    async def _from_the_likeliest(self, upto: int, letters: Sequence[str]) -> Reading | None:
        prefix = self.dialect.answer.prefix
        fields = {"max_tokens": 1, "temperature": 1, "logprobs": True, "top_logprobs": _TOP}
        if (first := (await self._ask(upto, prefix, fields)).choice.first) is None:
            raise BackendError("the upstream gives no log-probabilities")
        scores = read_letters(first, letters, prefix)
        return Reading(scores.logprobs, scores.bounded) if scores.logprobs else None

    async def _guess(self, upto: int) -> Belief | None:
        fields = {"max_tokens": FORCED_TOKENS, "temperature": 0, "repetition_penalty": 1, "logprobs": True}
        choice = (await self._ask(upto, self.dialect.answer.prefix, fields)).choice
        if not (positions := choice.logprobs.content if choice.logprobs else None):
            raise BackendError("the upstream gives no log-probabilities")
        written = choice.written(self.dialect.markup, continued=True)
        if (found := find_answer(self.dialect, self.question, written, finished=choice.finished)) is None:
            return None
        text, answer, spelt = found
        logprobs = _covering(positions, spelt)
        return Belief.of_guess(Guess(text, answer, sum(logprobs), len(logprobs), len(positions)))

    def _kept(self) -> dict[str, Any]:
        return {name: value for name, value in self.history.body.items() if name not in _NOT_FOR_A_READING}

    async def _ask(self, upto: int, opening: str, fields: dict[str, Any]) -> ChatReply:
        body = self.history.body
        request = self._kept() | CONTINUE | fields | ({"tool_choice": "none"} if body.get("tools") else {})
        messages = [*self.history.encoded[:upto], to_json({"role": "assistant", "content": opening})]
        written = b'{"messages":[%b],%b' % (b",".join(messages), to_json(request)[1:])
        status, content = await self.upstream.ask(self.target, self.headers, written)
        if status != 200:
            raise BackendError(f"the upstream answered {status}")  # its body may quote the request
        try:
            reply = ChatReply.model_validate(content)
        except ValidationError:
            raise BackendError("the upstream's reply is not a chat completion") from None
        self.replies[upto] = content
        return reply

    async def _branches(self, letters: Sequence[str]) -> tuple[Branch, ...] | None:
        """`branch` is synchronous, so fetch each tokenisation that it lacks from the server, and rerun it."""
        known: dict[Any, Any] = {(): ""}
        while None not in known.values():
            try:
                branches = branch(self.dialect.answer.prefix, letters, known.__getitem__, known.__getitem__)
            except KeyError as lacking:
                (key,) = lacking.args
                known[key] = await (self._tokenize(key) if isinstance(key, str) else self._decode(key))
            else:
                return branches if all(own.stems for own in branches) else None
        return None

    async def _tokenize(self, text: str) -> Tokens | None:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
        tokens = await self._tokenizer(b"/tokenize", {"messages": messages, **CONTINUE}, "tokens")
        return tuple(tokens) if isinstance(tokens, list) and all(type(t) is int for t in tokens) else None

    async def _decode(self, tokens: Tokens) -> str | None:
        text = await self._tokenizer(b"/detokenize", {"tokens": tokens}, "prompt")
        return text if isinstance(text, str) else None

    async def _tokenizer(self, path: bytes, body: dict[str, Any], key: str) -> Any:
        named = {"model": self.history.body.get("model"), **body}
        status, content = await self.upstream.ask(path, self.headers, to_json(named))
        if status in (401, 408, 429) or (status >= 500 and status != 501):  # may be temporary: do not cache
            raise BackendError(f"the upstream answered {status}")
        return content.get(key) if status == 200 and isinstance(content, dict) else None


def _covering(positions: Sequence[Position], text: str) -> list[float]:
    """Log-probabilities of the first tokens, which spell `text`. Spaces vary by server and are ignored."""
    spelling, spelt, logprobs = b"".join(text.encode().split()), b"", []
    for position in positions:
        if position.logprob is None or position.logprob <= NO_VALUE:
            break
        own = bytes(byte % 256 for byte in position.bytes) if position.bytes else position.token.encode()
        spelt += b"".join(own.replace("▁".encode(), b" ").split())
        logprobs.append(position.logprob)
        if spelt.startswith(spelling):
            return logprobs
    raise BackendError("the upstream's log-probabilities are not those of its reply")
