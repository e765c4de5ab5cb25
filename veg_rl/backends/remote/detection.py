"""Detects whether a server is vLLM or a generic chat server, by sending it a real request."""

import logging

from veg_rl.backends.remote.backend import RemoteBackend
from veg_rl.backends.remote.chat import ChatServer, about_fields, negotiate
from veg_rl.backends.remote.endpoint import Refused
from veg_rl.backends.remote.messages import CONTINUE, chat_body, open_text, with_open_text
from veg_rl.backends.remote.served import ServedModel
from veg_rl.backends.remote.vllm_server import VllmServer, asking_for, listed
from veg_rl.errors import BackendError
from veg_rl.protocol import Conversation, Failure, Score

log = logging.getLogger(__name__)


def connect(
    base_url: str, model: str, example: Score, *, concurrency: int = 32, timeout: float | None = None
) -> RemoteBackend:
    """`example` ends at the answer slot. Raises `InputError` if the server cannot serve it."""
    served = ServedModel(base_url, model, "VEG_RL_API_KEY", concurrency, timeout)
    with served.connecting():
        return _as_vllm(served, example) or _as_chat(served, example.conversation)


def _as_vllm(model: ServedModel, example: Score) -> VllmServer | None:
    tokens = [0, 1]
    try:
        reply = model.chat(chat_body(_plainest(example.conversation)) | CONTINUE | asking_for(tokens))
        if listed(reply, tokens) is None or not reply.prompt_token_ids:
            return None
    except Refused as error:
        if about_fields(error):
            return None
        raise
    try:
        backend = VllmServer(model, reply.prompt_token_ids)
    except Refused as error:
        if error.transient:
            raise
        log.warning("This is vLLM, but /tokenize or /detokenize is blocked, so scores will not be exact.")
        return None
    (scores,) = backend.score([example])
    if isinstance(scores, Failure):
        raise BackendError(scores.error)
    return backend


def _plainest(example: Conversation) -> Conversation:
    """Keep only the question and answer slot, so that a template error does not make vLLM go undetected."""
    question = next(index for index, message in enumerate(example.messages) if message.role == "user")
    slot = example.markup.reasoning.split(open_text(example) or "")[1]
    return with_open_text(Conversation(example.messages[: question + 1], markup=example.markup), slot)


def _as_chat(model: ServedModel, example: Conversation) -> ChatServer:
    try:
        fields = negotiate(model, example)
    except Refused as error:
        if not about_fields(error) or open_text(example) is None:
            raise
        fields = negotiate(model, Conversation(example.messages[:-1], example.tools))
        log.warning("The server will not continue an assistant message, so nothing can be scored or forced.")
    if fields.refused:
        log.warning("The server refuses %s, so its own defaults apply instead.", ", ".join(fields.refused))
    return ChatServer(model, fields)
