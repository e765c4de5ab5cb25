"""The backend for any server that offers /chat/completions, with or without `top_logprobs`."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from veg_rl.backends.remote.backend import UNSHAPED, RemoteBackend, sampling
from veg_rl.backends.remote.endpoint import Garbled, Refused
from veg_rl.backends.remote.letters import read_letters
from veg_rl.backends.remote.messages import CONTINUE, chat_body, drops_images, image_roles, open_text
from veg_rl.backends.remote.replies import ChatReply
from veg_rl.backends.remote.served import ServedModel, overflows
from veg_rl.errors import BackendError
from veg_rl.images import View
from veg_rl.protocol import Conversation, Decoding, Generate, Message, Preview, Score, Scores

_OPTIONAL = (*sampling(Decoding(), 0), *CONTINUE)
_TOP = (20, 10, 5)  # the usual limits on top_logprobs
_FEWEST = (1, 16, 4096)  # token limits to try: some servers have a minimum, or need room for reasoning


@dataclass(frozen=True)
class Fields:
    limit: str = "max_tokens"
    parses_calls: bool = True  # if not, it takes tools only with `tool_choice: none`
    no_top_k: int = 0  # the value of `top_k` that turns it off
    refused: tuple[str, ...] = ()
    names_stop: bool = False  # it reports whether a stop string ended the reply
    top_logprobs: int = 0
    continues: bool = True  # it can continue a trailing assistant message
    fewest: int = 1  # the lowest token limit that it accepts

    def body(
        self, conversation: Conversation, decoding: Decoding, seed: int, max_tokens: int | None
    ) -> dict[str, Any]:
        settings = sampling(decoding, seed % 2**31)  # the widest range that all servers take
        settings["top_k"] = decoding.top_k or self.no_top_k
        if open_text(conversation) is not None:
            settings |= CONTINUE
        if conversation.tools and not self.parses_calls:
            settings["tool_choice"] = "none"
        if max_tokens is not None:
            settings[self.limit] = max(max_tokens, self.fewest)
        return chat_body(conversation) | {k: v for k, v in settings.items() if k not in self.refused}

    def listing(self, conversation: Conversation, decoding: Decoding = UNSHAPED) -> dict[str, Any]:
        """A request body that asks for the next token's `top_logprobs`."""
        return self.body(conversation, decoding, 0, 1) | {"logprobs": True, "top_logprobs": self.top_logprobs}


def negotiate(model: ServedModel, example: Conversation) -> Fields:
    """Find the fields that the server accepts. Raises `Refused` if it rejects every form of the example."""
    refusals: list[Refused] = []
    continues = open_text(example) is not None

    def ask(body: dict[str, Any]) -> ChatReply | None:
        try:
            return model.chat(body)
        except Refused as error:
            # A raised token limit may overflow a small context. Then an earlier refusal is reported.
            if not (about_fields(error) or (refusals and overflows(error))):
                raise
            refusals.append(error)
            return None

    def first_taken(*candidates: Fields) -> Fields | None:
        for candidate in candidates:
            if reply := ask(candidate.body(example, Decoding(), 0, 1)):
                return replace(candidate, names_stop=reply.choice.names_stop, continues=continues)
        return None

    parsing = (True, False) if example.tools else (True,)
    forms = product(_FEWEST, ("max_tokens", "max_completion_tokens"), parsing)
    plain = (Fields(limit, parses, refused=_OPTIONAL, fewest=fewest) for fewest, limit, parses in forms)
    fields = first_taken(Fields(), *plain)
    if fields is None:
        raise refusals[1]  # the refusal of the simplest request
    for name in fields.refused:
        wider = replace(fields, refused=tuple(other for other in fields.refused if other != name))
        fields = first_taken(wider, *([replace(wider, no_top_k=-1)] if name == "top_k" else [])) or fields

    for top in _TOP if continues else ():
        if reply := ask(replace(fields, top_logprobs=top).listing(example, Decoding())):
            listed = reply.choice.first and reply.choice.first.top_logprobs
            return replace(fields, top_logprobs=top if listed else 0)
    return fields


def about_fields(error: Refused) -> bool:
    """Whether the request's fields may have caused the refusal. A wrong guess changes the whole run."""
    elsewhere = error.status in (401, 403, 404, 405, 408, 429, 502, 503, 504)
    return not (elsewhere or isinstance(error, Garbled) or overflows(error))


class ChatServer(RemoteBackend):
    def __init__(self, model: ServedModel, fields: Fields) -> None:
        super().__init__(model)
        self._fields = fields
        self._drops: dict[str, bool] = {}  # whether the server drops images, by message role
        self._finding_out = threading.Lock()

    def describe(self) -> Mapping[str, Any]:
        return {
            "name": self._model.name,
            "backend": "chat-server",
            "scores": "top_logprobs" if self._fields.top_logprobs else "none",
            "continues": self._fields.continues,
            "top_logprobs": self._fields.top_logprobs,
            "refused_fields": list(self._fields.refused),
            **self._model.weights(),
        }

    def preview(self, request: Score) -> Preview:
        context = request.conversation
        if not self._fields.continues and open_text(context) is not None:
            context = Conversation(context.messages[:-1], context.tools)
        return Preview(tokens=self._chat(context, self._fields.body(context, Decoding(), 0, 1)).prompt_tokens)

    def _score(self, request: Score) -> Scores:
        if not self._fields.top_logprobs:
            raise BackendError("the server gives no log-probabilities")
        if any(len(text.strip()) != 1 for text in request.continuations):
            raise BackendError("the server lists only its likeliest tokens, so it can score letters alone")
        context = request.conversation
        choice = self._chat(context, self._fields.listing(context)).choice
        if choice.first:
            return read_letters(choice.first, request.continuations, open_text(context) or "")
        if choice.logprobs and choice.finished and not choice.message.text:  # the model ended its turn
            return Scores(())
        raise BackendError("the server left out the log-probabilities")

    def _sample(self, request: Generate, max_tokens: int | None) -> ChatReply:
        body = self._fields.body(request.conversation, request.decoding, request.seed, max_tokens)
        # Servers strip the stop string. If one cannot report that it stopped there, we cut its reply.
        if request.stop and self._fields.names_stop:
            body["stop"] = [request.stop]
        return self._chat(request.conversation, body)

    def _text(self, request: Generate, reply: ChatReply) -> str:
        prefix, choice = open_text(request.conversation), reply.choice
        text = choice.written(request.conversation.markup, continued=prefix is not None)
        text = text.removeprefix(prefix or "")  # some servers repeat it
        stopped = request.stop in (choice.stop_reason, choice.matched_stop)
        return text + request.stop if request.stop and stopped else text

    def _chat(self, conversation: Conversation, body: dict[str, Any]) -> ChatReply:
        roles = image_roles(conversation)
        try:
            reply = self._model.chat(body)
        except Refused as error:
            if about_fields(error) and (untried := [role for role in roles if role not in self._drops]):
                raise BackendError(f"{error} (it may not take images in {untried[0]} messages)") from None
            raise
        for role in roles:
            with self._finding_out:
                if role not in self._drops:
                    self._drops[role] = self._ignores_images(role, conversation, reply.prompt_tokens)
            if self._drops[role]:
                raise drops_images(role)
        return reply

    def _ignores_images(self, role: str, conversation: Conversation, tokens: int | None) -> bool:
        """True if an extra image adds prompt tokens in a user message, but none in this role's."""

        def with_one_more(where: str) -> int | None:
            body = self._fields.body(_repeat_an_image(conversation, where), Decoding(), 0, 1)
            return self._model.chat(body).prompt_tokens

        try:
            return tokens is not None and with_one_more(role) == tokens != with_one_more("user")
        except Refused as error:
            if error.transient:
                raise
            return False


def _repeat_an_image(conversation: Conversation, role: str) -> Conversation:
    messages = list(conversation.messages)
    for index, message in enumerate(messages):
        at = next((at for at, part in enumerate(message.parts) if isinstance(part, View)), None)
        if message.role == role and at is not None:
            messages[index] = Message(message.role, message.parts[: at + 1] + message.parts[at:])
            break
    return Conversation(tuple(messages), conversation.tools)
