"""OpenAI's two ways to hold a conversation. Both are judged as chat, and answered in their own form."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import Response

from veg_rl.messages import Said

Json = dict[str, Any]
_OF_THE_READING = ("choices", "usage", "prompt_token_ids", "prompt_text", "prompt_logprobs")
_SHAPE_THE_PROMPT = ("model", "tool_choice", "chat_template_kwargs", "mm_processor_kwargs", "cache_salt")
_STORED = ("previous_response_id", "conversation", "prompt", "store", "background")


class Unjudged(Exception):
    """The request passes unchanged. The argument is the reason, as a short metric label."""


@dataclass(frozen=True)
class Answer:
    text: str
    request: Json  # as chat
    reading: Json  # the upstream's reply that it came from


class Api(Protocol):
    """`as_chat` and `said` raise one of `MALFORMED` on JSON of another shape."""

    def as_chat(self, body: Json) -> Json: ...

    def reply(self, answer: Answer) -> Response: ...

    def said(self, events: list[Json]) -> list[Said]:
        """The messages in the upstream's reply: its one object, or the events of its stream."""


MALFORMED = ValueError, TypeError, LookupError, AttributeError


class Chat:
    def as_chat(self, body: Json) -> Json:
        return body

    def reply(self, answer: Answer) -> Response:
        """Its `id`, `usage` and unknown fields come from the upstream's reading."""
        request, reading = answer.request, answer.reading
        reply_id = f"chatcmpl-{uuid.uuid4().hex}"
        envelope = {"id": reply_id, "created": int(time.time()), "model": request.get("model")}
        envelope |= {name: value for name, value in reading.items() if name not in _OF_THE_READING}
        text = _stopped(answer.text, request)
        if request.get("stream"):
            usage = (request.get("stream_options") or {}).get("include_usage") and reading.get("usage")
            events = [*map(json.dumps, _chunks(envelope, text, usage)), "[DONE]"]
            return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")
        message = {"role": "assistant", "content": text}
        choices = [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
        content = envelope | {"object": "chat.completion", "choices": choices, "usage": reading.get("usage")}
        return Response(json.dumps(content), media_type="application/json")

    def said(self, events: list[Json]) -> list[Said]:
        pieces = [own.get("message") or own["delta"] for event in events for own in event["choices"]]
        calls = [{"name": ""}] * any(piece.get("tool_calls") for piece in pieces)  # only that it called
        text = "".join(piece.get("content") or "" for piece in pieces)
        return [Said.model_validate({"role": "assistant", "content": text, "tool_calls": calls})]


def _stopped(text: str, request: Json) -> str:
    stops = request.get("stop") or []
    kept = bool(request.get("include_stop_str_in_output"))
    for stop in [stops] if isinstance(stops, str) else stops:
        if stop and stop in text:
            text = text[: text.index(stop) + kept * len(stop)]
    return text


def _chunks(envelope: Json, text: str, usage: Any) -> Iterator[Json]:
    envelope = envelope | {"object": "chat.completion.chunk"}
    opening = {"role": "assistant", "content": ""}
    for delta, finish in ((opening, None), ({"content": text}, None), ({}, "stop")):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        yield envelope | {"choices": [choice]}
    if usage:
        yield envelope | {"choices": [], "usage": usage}


class Responses:
    def as_chat(self, body: Json) -> Json:
        # The history would lie upstream, or the gate's answer would be missing there.
        if any(map(body.get, _STORED)):
            raise Unjudged("stored")
        formatted = ((body.get("text") or {}).get("format") or {}).get("type") not in (None, "text")
        wants_logprobs = body.get("top_logprobs") or "logprobs" in str(body.get("include"))
        tools = body.get("tools") or []
        if formatted or wants_logprobs or any(tool["type"] != "function" for tool in tools):
            raise Unjudged("constrained")
        chat = {name: body[name] for name in (*_SHAPE_THE_PROMPT, "stream") if name in body}
        if tools:
            functions = ({name: own[name] for name in own if name != "type"} for own in tools)
            chat["tools"] = [{"type": "function", "function": function} for function in functions]
        items = [{"role": "user", "content": body["input"]}] if type(body["input"]) is str else body["input"]
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        return chat | {"messages": system + _messages(items)}

    def reply(self, answer: Answer) -> Response:
        usage, unique = answer.reading.get("usage") or {}, uuid.uuid4().hex
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
        item = {"id": f"msg_{unique}", "type": "message", "role": "assistant"}
        done = item | {"status": "completed", "content": [part]}
        begun: Json = {
            "id": f"resp_{unique}",
            "object": "response",
            "created_at": int(time.time()),
            "model": answer.reading.get("model") or answer.request.get("model"),
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": answer.request.get("tool_choice") or "auto",
            "tools": [{"type": "function", **tool["function"]} for tool in answer.request.get("tools", ())],
        }
        counts = {
            "input_tokens": usage.get("prompt_tokens"),
            "input_tokens_details": {"cached_tokens": 0} | (usage.get("prompt_tokens_details") or {}),
            "output_tokens": usage.get("completion_tokens"),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.get("total_tokens"),
        }
        whole = begun | {"status": "completed", "output": [done], "usage": counts if usage else None}
        if not answer.request.get("stream"):
            return Response(json.dumps(whole), media_type="application/json")
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        events: dict[str, Json] = {
            "created": {"response": begun},
            "in_progress": {"response": begun},
            "output_item.added": {"output_index": 0, "item": item | {"status": "in_progress", "content": []}},
            "content_part.added": place | {"part": part | {"text": ""}},
            "output_text.delta": place | {"delta": answer.text, "logprobs": []},
            "output_text.done": place | {"text": answer.text, "logprobs": []},
            "content_part.done": place | {"part": part},
            "output_item.done": {"output_index": 0, "item": done},
            "completed": {"response": whole},
        }
        typed = (
            {"type": f"response.{name}", "sequence_number": number, **event}
            for number, (name, event) in enumerate(events.items())
        )
        stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in typed)
        return Response(stream, media_type="text/event-stream")

    def said(self, events: list[Json]) -> list[Said]:
        return [Said.model_validate(item) for item in events[-1].get("response", events[-1])["output"]]


def _messages(items: list[Json]) -> list[Json]:
    """A turn's reasoning, text and calls are items of their own, and one message in chat."""
    messages: list[Json] = []
    for item in items:
        if not (said := Said.model_validate(item)).role or said.has_unknown_parts:
            raise Unjudged("unreadable")
        if said.role != "assistant":
            content = said.content if isinstance(said.content, str) else list(map(_part, said.parts))
            answers = {"tool_call_id": item["call_id"]} if said.role == "tool" else {}
            messages.append({"role": item.get("role", said.role), "content": content, **answers})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        turn = messages[-1]
        turn["content"] += said.text
        turn |= {"reasoning": said.reasoning} if said.reasoning else {}
        for call in said.tool_calls:
            own = {"id": item["call_id"], "type": "function", "function": call.function.model_dump()}
            turn.setdefault("tool_calls", []).append(own)
    return messages


def _part(part: Any) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return {"type": "text", "text": part["text"]}


APIS: dict[bytes, Api] = {b"/v1/chat/completions": Chat(), b"/v1/responses": Responses()}


def events_in(reply: bytes) -> list[Json]:
    """A reply's one object, or the data of each of its server-sent events."""
    data = [line[5:] for line in reply.splitlines() if line.startswith(b"data:")] or [reply]
    return [json.loads(own) for own in data if own.strip() != b"[DONE]"]
