"""A vLLM server: exact scores, the reply as it was sampled, and each image sent once."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

from cachetools import LRUCache, cached

from veg_rl.backends.remote.backend import UNSHAPED, RemoteBackend, sampling
from veg_rl.backends.remote.endpoint import Json, Refused
from veg_rl.backends.remote.letters import NO_VALUE, Branch, Stem, Tokens, branch, probability_of, wanted
from veg_rl.backends.remote.messages import (
    CONTINUE,
    chat_body,
    drops_images,
    image_roles,
    inline,
    joined,
    open_text,
    with_open_text,
)
from veg_rl.backends.remote.pixels import Uploads, uuid
from veg_rl.backends.remote.replies import ChatReply
from veg_rl.backends.remote.served import ServedModel
from veg_rl.errors import BackendError
from veg_rl.images import View
from veg_rl.protocol import Conversation, Generate, Message, Preview, Score, Scores

T = TypeVar("T")

_TEMPLATE = "the server's chat template"
_ONE_TOKEN = sampling(UNSHAPED, 0) | {"max_tokens": 1, "return_token_ids": True}
_QUESTION = Conversation((Message("user", ("?",)),))  # all the context that tokenising a turn needs


def prompt_body(
    conversation: Conversation, known: Container[View] = (), apart: bool = False
) -> dict[str, Any]:
    """`known` images are sent by uuid alone. `apart` sends the last turn's reasoning in its own field."""

    def image(view: View) -> dict[str, Any]:
        return inline(view) | {"uuid": uuid(view)} | ({"image_url": None} if view in known else {})

    body = chat_body(conversation, image)
    if apart:
        last = body["messages"][-1]
        last["reasoning"], last["content"] = conversation.markup.reasoning.split(last["content"])
    return body | (CONTINUE if open_text(conversation) is not None else {})


def past_think_edits(conversation: Conversation, send: Callable[[bool], T]) -> T:
    """vLLM will not continue a turn that its template edits, so retry with the reasoning sent `apart`."""
    try:
        return send(False)
    except Refused as error:
        if "final message does not appear" not in error.reason:
            raise
    text = open_text(conversation) or ""
    if conversation.markup.reasoning.close not in text or joined(conversation.messages[-1]) != [text]:
        raise BackendError(f"{_TEMPLATE} rewrites the assistant's open turn, so it cannot be continued")
    return send(True)


def verify(conversation: Conversation, rendered: str) -> None:
    """Raise if the template dropped or moved content without vLLM reporting an error."""
    shown = _squeezed(rendered)
    for tool in json.loads(conversation.tools or "[]"):
        if tool.get("function", {}).get("name", "") not in rendered:
            raise BackendError(
                f"{_TEMPLATE} does not describe tools, or the server has "
                "--exclude-tools-when-tool-choice-none; use a dialect whose prompt does, such as plain"
            )
    if _squeezed(conversation.markup.reasoning.split(open_text(conversation) or "")[0]) not in shown:
        raise BackendError(f"{_TEMPLATE} drops the reasoning from the assistant's open turn")
    for message in conversation.messages:
        texts = [_squeezed(part) for part in joined(message) if isinstance(part, str)]
        if message.role == "assistant" and len(texts) > 1 and all(texts) and "".join(texts) in shown:
            raise BackendError(
                f"{_TEMPLATE} moves images out of the assistant's turn; serve with "
                "--chat-template-content-format openai, and a template that shows them in place"
            )


def defused(conversation: Conversation, placeholder: str) -> Conversation:
    """Break up image placeholders in text, which vLLM would otherwise fill with a later image."""
    harmless = f"{placeholder[0]}\N{ZERO WIDTH SPACE}{placeholder[1:]}"

    def clean(message: Message) -> Message:
        parts = (p.replace(placeholder, harmless) if isinstance(p, str) else p for p in joined(message))
        return Message(message.role, tuple(parts))

    return replace(conversation, messages=tuple(map(clean, conversation.messages)))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def asking_for(tokens: list[int]) -> dict[str, Any]:
    return _ONE_TOKEN | {"logprobs": True, "logprob_token_ids": tokens, "return_tokens_as_token_ids": True}


def listed(reply: ChatReply, tokens: list[int]) -> dict[int, float] | None:
    """The tokens' log-probabilities, or None if any is missing: servers silently ignore unknown fields."""
    entries = (reply.choice.first and reply.choice.first.top_logprobs) or ()
    values = {entry.token: entry.logprob for entry in entries}
    found = {token: value for token in tokens if (value := values.get(f"token_id:{token}")) is not None}
    return found if found.keys() == set(tokens) else None


class VllmServer(RemoteBackend):
    def __init__(self, model: ServedModel, prompt_ids: list[int]) -> None:
        """`prompt_ids` are those of any prompt with an image."""
        super().__init__(model)
        self._uploads = Uploads()
        self._tokenize = cached(LRUCache(4096), condition=threading.Condition())(self._ask_to_tokenize)
        self._decode = cached(LRUCache(4096), condition=threading.Condition())(self._ask_to_decode)
        self._context = self._post("/tokenize", prompt_body(_QUESTION), "max_model_len")
        # The token that repeats most is the image placeholder.
        repeats = Counter(a for a, b in pairwise(prompt_ids) if a == b)
        token = self._decode(tuple(token for token, _ in repeats.most_common(1)))
        self._placeholder = token if len(token) > 2 and token[0] + token[-1] in ("<>", "[]") else None

    def describe(self) -> Mapping[str, Any]:
        kind = {"name": self._model.name, "backend": "vllm-server", "scores": "exact"}
        return kind | self._model.weights()

    def preview(self, request: Score) -> Preview:
        branches = self._branches(request)
        stem = next((own.stems[0].text for own in branches if own.stems), open_text(request.conversation))
        reply = self._chat(with_open_text(request.conversation, stem or ""), _ONE_TOKEN)
        return Preview(reply.prompt_text, reply.prompt_tokens, tuple(own.text for own in branches))

    def _score(self, request: Score) -> Scores:
        context, branches = request.conversation, self._branches(request)
        after = {stem: self._next(context, stem, tokens) for stem, tokens in wanted(branches).items()}

        def total(own: Branch) -> float:
            values = [after[stem][token] for stem, token in own.steps] or self._in_prompt(context, own)
            if not all(value > NO_VALUE for value in values):
                raise BackendError("the model's logits are not finite; serve it in another dtype")
            return sum(values)

        return Scores(tuple(map(total, branches)), tuple(len(own.tokens) for own in branches))

    def _branches(self, request: Score) -> tuple[Branch, ...]:
        prefix = open_text(request.conversation) or ""
        branches = branch(prefix, request.continuations, self._tokenize, self._decode)
        if not all(own.tokens for own in branches):
            raise BackendError("a continuation has no tokens to score")
        return branches

    def _next(self, context: Conversation, stem: Stem, tokens: list[int]) -> dict[int, float]:
        logprobs = listed(self._at(context, stem, asking_for(tokens)), tokens)
        if logprobs is None:
            raise BackendError("the server left out a log-probability that was asked for")
        probability_of(list(logprobs.values()))  # raises if --logprobs-mode made these logits
        return logprobs

    def _in_prompt(self, context: Conversation, own: Branch) -> list[float]:
        """Score with `prompt_logprobs`. It is equally exact, but bypasses vLLM's prefix cache."""
        reply = self._at(context, own.whole, _ONE_TOKEN | {"prompt_logprobs": 0})
        try:
            entries = zip((reply.prompt_logprobs or [])[-len(own.tokens) :], own.tokens, strict=True)
            return [float(entry[str(token)]["logprob"]) for entry, token in entries]
        except (LookupError, TypeError, ValueError):
            raise BackendError("the server left out the prompt's log-probabilities") from None

    def _at(self, context: Conversation, stem: Stem, fields: Json) -> ChatReply:
        reply = self._chat(with_open_text(context, stem.text), fields)
        if not stem.ends(reply.prompt_token_ids or []):
            raise BackendError("after the server's chat template, the prompt does not end at the answer slot")
        return reply

    def _sample(self, request: Generate, max_tokens: int | None) -> ChatReply:
        fields = sampling(request.decoding, request.seed % 2**63) | {"return_token_ids": True}
        if max_tokens is not None:
            fields["max_tokens"] = min(max_tokens, self._context)
        if request.stop:
            fields |= {"stop": [request.stop], "include_stop_str_in_output": True}
        return self._chat(request.conversation, fields)

    def _text(self, request: Generate, reply: ChatReply) -> str:
        """Decode the token ids, because some parsers strip calls even with `tool_choice: none`."""
        choice = reply.choice
        if choice.token_ids is None:
            raise BackendError("the server left out the reply's token ids")
        ended_turn = choice.finished and not isinstance(choice.stop_reason, str)
        return self._ask_to_decode(tuple(choice.token_ids[:-1] if ended_turn else choice.token_ids))

    def _chat(self, conversation: Conversation, fields: Json) -> ChatReply:
        if self._placeholder:
            conversation = defused(conversation, self._placeholder)
        fields = {**fields, "return_prompt_text": True} | (
            {"tool_choice": "none"} if conversation.tools else {}
        )
        try:
            reply = past_think_edits(conversation, lambda apart: self._send(conversation, fields, apart))
        except Refused as error:
            raise _explained(error, conversation) from None
        if reply.prompt_text is not None:
            verify(conversation, reply.prompt_text)
        return reply

    def _send(self, conversation: Conversation, fields: Json, apart: bool) -> ChatReply:
        # Retries carry the pixels: after an overflow, vLLM answers 500 until it is sent those images again.
        full = prompt_body(conversation, (), apart) | dict(fields)
        with self._uploads.sending(conversation.views) as known:
            try:
                return self._model.chat(prompt_body(conversation, known, apart) | dict(fields), again=full)
            except Refused as error:
                if not (known and "cache miss" in error.reason.lower()):
                    raise
            return self._model.chat(full)

    def _ask_to_tokenize(self, text: str) -> Tokens:
        turn = with_open_text(_QUESTION, text)
        return tuple(
            past_think_edits(
                turn, lambda apart: self._post("/tokenize", prompt_body(turn, (), apart), "tokens")
            )
        )

    def _ask_to_decode(self, tokens: Tokens) -> str:
        return str(self._post("/detokenize", {"tokens": tokens}, "prompt")) if tokens else ""

    def _post(self, path: str, body: Json, key: str) -> Any:
        content = self._model.post(path, body)
        with suppress(LookupError, TypeError):
            return content[key]
        raise BackendError(f"the server's reply to {path} has no {key}")


def _explained(error: Refused, conversation: Conversation) -> BackendError:
    if "image(s) may be provided" in error.reason:
        return BackendError(f"{error} (raise the server's --limit-mm-per-prompt)")
    if "Failed to apply prompt replacement" in error.reason and (roles := image_roles(conversation)):
        return drops_images(roles[0])
    return error
