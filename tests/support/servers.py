"""A scripted OpenAI-style server on loopback. The model is any object with these methods:

reply(chat) -> str                    what it says, before `stop` and `max_tokens` cut it
next_token(chat) -> dict[str, float]  token text to probability; asked only for log-probabilities

Tokens are words with their leading space, and single marks: `Answer: B` is `Answer`, `:`, ` B`.
"""

import base64
import io
import json
import math
import re
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from cachetools import LRUCache
from PIL import Image

PIXELS_A_TOKEN = 16 * 16
BLOCK = 16  # tokens; only whole blocks are cached
UNLISTED = 1e-9  # the probability of a token that `next_token` leaves out
IMAGE, END = "<|image|>", "<|end|>"
_THINK = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)


class Said(NamedTuple):
    role: str
    parts: tuple  # text and PIL images


@dataclass(frozen=True)
class Chat:
    """A request as the model gets it, after the template's faults."""

    messages: tuple
    body: dict

    @property
    def images(self):
        return [part for message in self.messages for part in message.parts if not isinstance(part, str)]

    @property
    def text(self):
        return "\n".join(map(_text, self.messages))

    @property
    def tools(self):
        return self.body.get("tools")

    @property
    def open(self):
        return _text(self.messages[-1]) if self.messages[-1].role == "assistant" else None


class HttpError(Exception):
    """A model may raise it to fail one request. Any other exception of its own fails the test."""

    def __init__(self, status, message="", param=None, headers=None):
        self.status, self.message, self.param, self.headers = status, message, param, headers or {}


@dataclass
class Server:
    model: object
    kind: str  # `chat` offers only /chat/completions, with top_logprobs; `bare` has no log-probabilities
    name: str | None = None  # by default it answers to any
    key: str | None = None
    prefix: str = "/v1"
    context: int = 65536
    max_images: int = 999
    top: int = 20  # the most top_logprobs that may be asked for
    merges: tuple = ()  # further tokens, such as ">A"
    rejects: tuple = ()  # fields of the request
    parses: bool = False  # it takes calls and reasoning out of the text
    names_stop: bool = False  # a `chat` or `bare` server says which string stopped it, as vLLM does
    drops_images: str | None = None  # the role whose images the template leaves out
    moves_images: bool = False  # the template gets each message as a string, with its images in front
    drops_tools: bool = False
    think: str | None = None  # the template "reformats" or "drops" the assistant's think blocks

    url: str = ""
    requests: list = field(default_factory=list)  # the body of each chat request, with its images cut short
    headers: list = field(default_factory=list)  # of each request to any path
    faults: list = field(default_factory=list)  # HttpErrors, with which the next requests are answered
    uploads: int = 0  # images that came as pixels
    peak: int = 0  # the most requests in flight
    root: str | None = None  # the weights that it lists behind its name
    tamper: object = None  # called with each chat request and its reply; what it returns is sent instead
    mid_stream: object = None  # called with the socket after one of a stream's events; it may wait or raise
    mid_stream_at: int = 0  # which event
    hung_up: threading.Event = field(default_factory=threading.Event)  # set once a stream is cut short

    def __post_init__(self):
        assert self.kind in ("vllm", "chat", "bare")
        self.known = LRUCache(2**28, getsizeof=lambda image: 4 * image.width * image.height)  # by uuid
        self._lock = threading.RLock()
        self._ids, self._tokens = {}, []
        self._blocks, self._spoilt = set(), set()
        self._in_flight = 0
        self._token = re.compile("|".join([r"<\|\w+\|>", *map(re.escape, self.merges), r" ?\w+", r"[\s\S]"]))
        for token in (END, IMAGE):
            self._id(token)

    def handle(self, path, body, headers):
        with self._lock:
            self.headers.append(headers)
            if self.faults:
                raise self.faults.pop(0)
            self._in_flight += 1
            self.peak = max(self.peak, self._in_flight)
        try:
            return self._route(path, body, headers.get("Authorization"))
        finally:
            with self._lock:
                self._in_flight -= 1

    def _route(self, path, body, authorization):
        routes = {f"{self.prefix}/chat/completions": self._complete}
        if self.kind == "vllm":
            routes |= {
                f"{self.prefix}/models": self._models,
                "/tokenize": self._tokenize,
                "/detokenize": lambda body: {"prompt": "".join(self._tokens[i] for i in body["tokens"])},
            }
        if path not in routes:
            raise HttpError(404, "Not Found")
        if self.key and authorization != f"Bearer {self.key}":
            raise HttpError(401, f"Incorrect API key: {authorization}")
        if body and self.name not in (None, body["model"]):
            raise HttpError(404, f"The model `{body['model']}` does not exist.", "model")
        return routes[path](body)

    def _models(self, _):
        return {"data": [{"id": self.name, "root": self.root or f"weights/{self.name}"}] if self.name else []}

    def _tokenize(self, body):
        tokens = self._split(self._render(self._chat(body)))
        return {"tokens": [*map(self._id, tokens)], "count": len(tokens), "max_model_len": self.context}

    def _complete(self, body):
        self.requests.append(abridged(body))
        self._validate(body)
        chat = self._chat(body)
        text = self._render(chat)
        prompt = self._expand(text, chat)
        choice, said = self._choice(chat, self._room(chat, text, prompt))
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(said),
            "prompt_tokens_details": {"cached_tokens": self._cached(prompt, body)},
        }
        reply = {"id": "reply", "model": body["model"], "choices": [choice], "usage": usage, "novel": 7}
        if self.kind == "vllm":
            if body.get("return_token_ids"):
                reply["prompt_token_ids"] = [self._id(token) for token, _ in prompt]
                choice["token_ids"] = [*map(self._id, said)]
            if body.get("return_prompt_text"):
                reply["prompt_text"] = text
            if body.get("prompt_logprobs") is not None:
                reply["prompt_logprobs"] = self._prompt_logprobs(chat, len(prompt))
        return self.tamper(chat, reply) if self.tamper else reply

    def _validate(self, body):
        for name in self.rejects:
            if name in body:
                raise HttpError(400, f"Unrecognized request argument: {name}", name)
        if body.get("top_logprobs", 0) > self.top:
            raise HttpError(400, f"top_logprobs must be at most {self.top}", "top_logprobs")
        if not 0 <= body.get("seed", 0) < 2 ** (63 if self.kind == "vllm" else 31):
            raise HttpError(400, "seed is out of range", "seed")
        if self.kind != "vllm":
            return
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise HttpError(400, "Cannot set both `continue_final_message` and `add_generation_prompt`")
        if body.get("tools") and body.get("tool_choice", "auto") == "auto" and not self.parses:
            raise HttpError(400, '"auto" tool choice requires --enable-auto-tool-choice')
        if len(body.get("logprob_token_ids", ())) > 128:
            raise HttpError(400, "at most 128 logprob_token_ids", "logprob_token_ids")
        if body.get("max_tokens", 0) > self.context:
            raise HttpError(
                400, f"max_tokens cannot be greater than max_model_len={self.context}", "max_tokens"
            )

    def _chat(self, body):
        messages = [Said(message["role"], self._parts(message)) for message in body["messages"]]
        if self.kind == "vllm" and messages[-1].role == "assistant":
            content = body["messages"][-1]["content"]
            last = content if isinstance(content, str) else content[-1].get("text", "")
            if not body.get("continue_final_message"):
                messages.append(Said("user", ()))  # the turn is closed, and a new one begins
            elif last.strip() not in _text(messages[-1]):
                raise HttpError(400, "continue_final_message is set but the final message does not appear")
        return Chat(tuple(messages), body)

    def _parts(self, message):
        content = message.get("content") or ""
        content = [content] if isinstance(content, str) else content
        parts = [p if isinstance(p, str) else p["text"] if "text" in p else self._image(p) for p in content]
        images = [part for part in parts if not isinstance(part, str)]
        texts = [part for part in parts if isinstance(part, str)]
        if images and message["role"] == self.drops_images:
            if self.kind == "vllm":
                raise HttpError(500, "Failed to apply prompt replacement for mm_items['image'][1]")
            parts = texts
        elif self.moves_images:
            parts = [*images, "\n".join(texts)]
        if self.think and message["role"] == "assistant":
            if message.get("reasoning"):
                parts.insert(0, f"<think>{message['reasoning']}</think>")
            new = r"<think>\n\1\n</think>\n\n" if self.think == "reformats" else ""
            parts = [_THINK.sub(new, part) if isinstance(part, str) else part for part in parts]
        return tuple(parts)

    def _image(self, part):
        uuid = part.get("uuid") if self.kind == "vllm" else None
        with self._lock:
            self.uploads += part["image_url"] is not None
            if uuid in self._spoilt:
                self._spoilt.clear()
                self.known.pop(uuid, None)
                raise HttpError(500, "Internal server error")
            if uuid in self.known:  # it wins over any pixels
                return self.known[uuid]
        if part["image_url"] is None:
            raise HttpError(400, "Cache miss for image at index 0 but data is not provided.")
        encoded = part["image_url"]["url"].partition(",")[2]
        image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
        image.info |= {"uuid": uuid, "hash": hash(encoded)}
        if uuid:
            with self._lock:
                self.known[uuid] = image
        return image

    def _render(self, chat):
        text = f"<|tools|>{json.dumps(chat.tools)}{END}" if chat.tools and not self.drops_tools else ""
        for role, parts in chat.messages:
            text += f"<|{role}|>{''.join(part if isinstance(part, str) else IMAGE for part in parts)}{END}"
        return text + "<|assistant|>" if chat.open is None else text.removesuffix(END)

    def _expand(self, text, chat):
        """Each token, with the pixels behind it."""
        if len(chat.images) > self.max_images:
            raise HttpError(
                400, f"At most {self.max_images} image(s) may be provided in one prompt.", "image"
            )
        if text.count(IMAGE) != len(chat.images):
            raise HttpError(400, "Found more placeholders in the prompt than images.")
        images, prompt = iter(chat.images), []
        for token in self._split(text):
            if token == IMAGE:
                image = next(images)
                prompt += [(token, image.info["hash"])] * math.ceil(
                    image.width * image.height / PIXELS_A_TOKEN
                )
            else:
                prompt.append((token, None))
        return prompt

    def _room(self, chat, text, prompt):
        """vLLM shortens a reply that might not fit. The others refuse it."""
        asked = chat.body.get("max_tokens") or chat.body.get("max_completion_tokens")
        if len(prompt) + (1 if self.kind == "vllm" else asked or 1) > self.context:
            by_text = len(self._split(text)) > self.context
            if not by_text:
                with self._lock:
                    self._spoilt |= {image.info["uuid"] for image in chat.images} - {None}
            message = f"This model's maximum context length is {self.context} tokens."
            raise HttpError(400, message, "input_tokens" if by_text else None)
        return min(asked or self.context, self.context - len(prompt))

    def _choice(self, chat, room):
        body = chat.body
        scored = body.get("logprobs") and self.kind != "bare"
        if scored and body.get("max_tokens", body.get("max_completion_tokens")) == 1:
            belief = self.model.next_token(chat)
            best = max(belief, key=belief.get)
            message = {"role": "assistant", "content": best}
            logprobs = {"content": [self._listed(belief, best, body)]}
            return {"message": message, "finish_reason": "length", "logprobs": logprobs}, [best]

        said, text, stopped = [], "", None
        for token in [*self._split(self.model.reply(chat)), END][:room]:
            said.append(token)
            text += token if token != END else ""
            if stopped := next((stop for stop in body.get("stop") or () if stop in text), None):
                kept = self.kind == "vllm" and body.get("include_stop_str_in_output")
                text = text.partition(stopped)[0] + (stopped if kept else "")
                break
        choice = {
            "message": _parsed(text, body) if self.parses else {"role": "assistant", "content": text},
            "finish_reason": "stop" if stopped or said[-1] == END else "length",
            "logprobs": None,
        }
        if scored:
            beliefs = [self.model.next_token(_continued(chat, "".join(said[:at]))) for at in range(len(said))]
            choice["logprobs"] = {"content": list(map(self._listed, beliefs, said, [body] * len(said)))}
        if choice["message"].get("tool_calls"):
            choice["finish_reason"] = "tool_calls"
        return choice | ({"stop_reason": stopped} if self.kind == "vllm" or self.names_stop else {}), said

    def _listed(self, belief, best, body):
        vllm = self.kind == "vllm"
        tokens = sorted(belief, key=belief.get, reverse=True)[: body.get("top_logprobs", 0)]
        if vllm and body.get("logprob_token_ids"):  # the sampled token comes first, asked for or not
            tokens = dict.fromkeys([best, *(self._tokens[i] for i in body["logprob_token_ids"])])

        def entry(token):
            shown = (
                f"token_id:{self._id(token)}" if vllm and body.get("return_tokens_as_token_ids") else token
            )
            return {"token": shown, "logprob": math.log(belief.get(token) or UNLISTED)}

        return entry(best) | {"top_logprobs": [*map(entry, tokens)]}

    def _prompt_logprobs(self, chat, length):
        """Only the open turn's last text is put to the model."""
        *before, last = chat.messages[-1].parts
        tokens, entries = self._split(last), []
        for index, token in enumerate(tokens):
            so_far = Said("assistant", (*before, "".join(tokens[:index])))
            belief = self.model.next_token(replace(chat, messages=(*chat.messages[:-1], so_far)))
            entries.append({self._id(token): {"logprob": math.log(belief.get(token) or UNLISTED)}})
        return [None] * (length - len(entries)) + entries

    def _cached(self, prompt, body):
        chain, hits = hash(body.get("cache_salt")), 0
        with self._lock:
            for end in range(BLOCK, len(prompt), BLOCK):
                chain = hash((chain, *prompt[end - BLOCK : end]))
                hits += chain in self._blocks
                self._blocks.add(chain)
        return 0 if body.get("prompt_logprobs") is not None else hits * BLOCK

    def _split(self, text):
        return self._token.findall(text)

    def _id(self, token):
        with self._lock:
            if token not in self._ids:
                self._ids[token] = len(self._tokens)
                self._tokens.append(token)
            return self._ids[token]


def _json(raw):
    try:
        return json.loads(raw or "{}")
    except ValueError:
        raise HttpError(400, "not JSON") from None


def _text(message):
    return "".join(part for part in message.parts if isinstance(part, str))


def _continued(chat, text):
    *earlier, last = chat.messages
    return replace(chat, messages=(*earlier, Said(last.role, (*last.parts, text))))


def _events(reply):
    """The reply as a stream, a few characters at a time."""
    (choice,) = reply["choices"]
    text, calls = choice["message"]["content"] or "", choice["message"].get("tool_calls") or ()
    deltas = [{"role": "assistant"}, *({"content": text[at : at + 8]} for at in range(0, len(text), 8))]
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)]
    choices = [
        *({"delta": delta} for delta in deltas),
        {"delta": {}, "finish_reason": choice["finish_reason"]},
    ]
    chunk = reply | {"object": "chat.completion.chunk", "usage": None}
    events = [json.dumps(chunk | {"choices": [{"index": 0, **each}]}) for each in choices]
    return [f"data: {event}\n\n".encode() for event in (*events, "[DONE]")]


def until_hung_up(connection):
    """For `mid_stream`. A hang-up comes as an end of file, or as a reset if bytes were left unread."""
    if not connection.recv(1):
        raise ConnectionResetError


def abridged(value):
    if isinstance(value, dict):
        return {key: item[:64] if key == "url" else abridged(item) for key, item in value.items()}
    return [*map(abridged, value)] if isinstance(value, list) else value


def _parsed(text, body):
    """As some of vLLM's parsers do, it takes calls out even when it is told to report none."""
    thought = _THINK.match(text)
    text = text[thought.end() :] if thought else text
    calls = [json.loads(call) for call in _CALL.findall(text)] if body.get("tool_choice") != "none" else []
    return {
        "role": "assistant",
        "reasoning_content": thought[1] if thought else None,
        "content": _CALL.sub("", text) or None,
        "tool_calls": [
            {"id": "1", "type": "function", "function": c | {"arguments": json.dumps(c["arguments"])}}
            for c in calls
        ],
    }


@contextmanager
def serving(model, kind="vllm", **settings):
    """Yields the `Server`, which takes the settings. Its `stop()` kills it early."""
    server, crashes, connections = Server(model, kind, **settings), [], []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            connections.append(self.connection)
            with suppress(OSError):  # either side has hung up
                super().handle()

        def do_POST(self):
            length = int(self.headers.get("Content-Length", 0))
            if len(raw := self.rfile.read(length)) < length:
                raise ConnectionResetError
            status, headers = 200, {}
            try:
                body = _json(raw)
                reply = server.handle(self.path.partition("?")[0], body, self.headers)
            except HttpError as error:
                status, headers = error.status, error.headers
                reply = {"error": {"message": error.message, "param": error.param, "code": status}}
            except ConnectionError:  # the model's way to hang up
                raise
            except Exception as error:
                crashes.append(error)
                status, reply = 400, {"error": {"message": f"the scripted server crashed: {error!r}"}}
            if status == 200 and body.get("stream"):
                try:
                    self.stream(_events(reply))
                except OSError:
                    server.hung_up.set()
                    raise
                return
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(content),
                **headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        def stream(self, events):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for index, event in enumerate([*events, b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
                if index == server.mid_stream_at % len(events) and server.mid_stream:
                    server.mid_stream(self.connection)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

    def stop():
        listener.shutdown()
        listener.server_close()
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    listener = Listener(("127.0.0.1", 0), Handler)
    server.url, server.stop = f"http://127.0.0.1:{listener.server_port}{server.prefix}", stop
    threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        stop()
        if crashes:
            raise crashes[0]
