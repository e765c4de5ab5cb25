"""From conversations to a model's inputs, with its own chat template and processor.

Sampled tokens go back in exactly as they came out. The template supplies only what lies between the
assistant's turns, so it can neither rewrite a turn nor make its tokens drift.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal

import torch
from PIL import Image

from veg_rl.backends.tokens.pixels import TOKEN_TYPES, Pixels
from veg_rl.backends.tokens.template import ChatTemplate, unquote
from veg_rl.errors import InputError
from veg_rl.images import View
from veg_rl.markup import Reasoning
from veg_rl.nouns import Turn
from veg_rl.protocol import Conversation, Message, Preview, Score

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Encoded:
    ids: Tokens
    views: tuple[View, ...]
    sampled: tuple[range, ...] = ()  # where in `ids` each sampled turn lies


class Encoder:
    def __init__(self, processor: Any, image_settings: Mapping[str, Any]) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        padding = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id
        self.pad_id: int = next(token for token in padding if token is not None)
        self.pixels = Pixels(processor, image_settings)
        special = {i: t.content for i, t in self.tokenizer.added_tokens_decoder.items() if t.special}
        self._control_ids = set(special)
        self._template = ChatTemplate(processor, special.values())
        self._tokenize = lru_cache(4096)(self._run_tokenizer)

        # Process one example image to learn which tokens and token types belong to images.
        example = self.pixels.run_processor([Image.new("RGB", (64, 64))])
        ids = example["input_ids"][0]
        self.image_ids = set(ids.tolist()) & self._control_ids
        self._typed = {key: ids[example[key][0] == 1] for key in TOKEN_TYPES if key in example}
        closing = self._tokenize(self._template.after_turn(written=False).lstrip(), False)
        self.end_of_turn_ids = {*closing[:1], self.tokenizer.eos_token_id} & self._control_ids
        closer = self._control_ids.intersection(closing[:1])
        self.closing_id: int = closer.pop() if closer else self.tokenizer.eos_token_id

    def resolution(self) -> dict[str, str]:
        """The processor's settings that decide how much of an image the model sees."""
        return self.pixels.resolution()

    def encode(self, conversation: Conversation) -> Encoded:
        return self._join(self._pieces(conversation), conversation)

    def verify(self, prompt: Conversation) -> None:
        """Raise unless our encoding of a first prompt equals the processor's own."""
        text = self.pixels.placeholder.join(self._template.between(prompt, first=True, written=False))
        bos = self.tokenizer.bos_token
        stock = self.processor(
            text=[text],
            images=[[view.render() for view in prompt.views]],
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
            **self.pixels.settings,
        )
        same = tuple(stock["input_ids"][0].tolist()) == self.encode(prompt).ids
        if not same or "cross_attention_mask" in stock:
            name = type(self.processor).__name__
            raise InputError(f"{name} places images in a way that veg-rl cannot follow")

    def branch(
        self, conversation: Conversation, continuations: Sequence[str]
    ) -> tuple[Encoded, list[Tokens]]:
        """The tokens that all continuations share, and each one's own.

        Each is tokenised with its context, because its start may merge with the end of the prefix.
        """
        pieces = self._pieces(conversation)
        context = self._join(pieces, conversation)
        quoted = map(self._template.quote, continuations)
        whole = [self._join([*pieces, text], conversation).ids for text in quoted]
        shared = len(context.ids)
        while any(ids[:shared] != context.ids[:shared] for ids in whole):
            shared -= 1
        # A merge can retokenise the prefix's end. Tokens that hold only prefix text count as context.
        start = max(0, shared - 1)
        prefix = self.decode(context.ids[start:])
        while (
            len({ids[: shared + 1] for ids in whole}) == 1
            and all(len(ids) > shared + 1 for ids in whole)
            and prefix.startswith(self.decode(whole[0][start : shared + 1]))
        ):
            shared += 1
        common = whole[0][:shared] if whole else context.ids
        return Encoded(common, context.views, context.sampled), [ids[shared:] for ids in whole]

    def spaced(self, text: str, tags: Reasoning) -> str:
        """A turn that begins with reasoning, with the white space that the chat template puts around it."""
        thought, closed, rest = text.lstrip().removeprefix(tags.open).partition(tags.close)
        around = self._template.around_reasoning if closed and text.lstrip().startswith(tags.open) else None
        if around is None or tags.open not in around[0] or tags.close not in around[1]:
            return text
        return tags.open + around[0].rpartition(tags.open)[2] + thought.strip() + around[1] + rest.lstrip()

    def as_sampled(self, text: str, *, opens: bool, closes: bool) -> Turn:
        """A turn with the token ids that a model would sample for this text.

        If it `opens` a message, it starts as the template would start it, perhaps with a space. If it
        `closes` one, it ends with the end-of-turn token.
        """
        prompted, written = self._template.after_turn(written=False), self._template.after_turn(written=True)
        if opens:
            # The prompt may already hold the turn's first line, such as `<think>`.
            text = text.removeprefix(prompted.rstrip().rpartition("\n")[2]).lstrip()
            lead = written.removeprefix(prompted) if written.startswith(prompted) else ""
            text = text if lead.strip() and lead.strip() in text else lead + text
        # Tokenised alone, a text may gain a leading space. In context, it may merge with the prompt.
        said, before = self._template.quote(text), self._tokenize(prompted, False)
        whole = self._tokenize(prompted + said, False)
        ids = whole[len(before) :] if whole[: len(before)] == before else self._tokenize(said, False)
        return Turn(text, ids + (self.closing_id,) * closes)

    def preview(self, request: Score) -> Preview:
        """The scored context and continuations as text. Repeated image tokens appear as `<image>*64`."""
        context, tails = self.branch(request.conversation, request.continuations)
        text = ""
        for image, group in groupby(context.ids, lambda token: token if token in self.image_ids else None):
            run = list(group)
            repeated = image is not None and len(run) > 1
            text += f"{self.decode(run[:1])}*{len(run)}" if repeated else self.decode(run)
        last = context.ids[-1:]  # decoded alone, a token can lose its leading space
        own = tuple(self.decode(last + tail).removeprefix(self.decode(last)) for tail in tails)
        return Preview(text, len(context.ids), own)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def token_inputs(self, rows: Sequence[Encoded], pad: Literal["left", "right"]) -> dict[str, torch.Tensor]:
        width = max(len(row.ids) for row in rows)
        fill = [(self.pad_id,) * (width - len(row.ids)) for row in rows]
        pairs = zip(rows, fill, strict=True)
        ids = torch.tensor([extra + row.ids if pad == "left" else row.ids + extra for row, extra in pairs])
        mask = (torch.arange(width) < torch.tensor([len(row.ids) for row in rows])[:, None]).long()
        types = {key: torch.isin(ids, typed).long() for key, typed in self._typed.items()}
        return {"input_ids": ids, "attention_mask": mask.flip(1) if pad == "left" else mask, **types}

    def pixel_inputs(self, views: Sequence[View]) -> dict[str, torch.Tensor]:
        """The images in one flat batch, which is how models match them to their placeholders."""
        return self.pixels.batch(views)

    def collapsed(self, row: Encoded) -> Tokens:
        """The row's ids with one placeholder per image, because vLLM expands placeholders itself."""
        placeholder = self.tokenizer.convert_tokens_to_ids(self.pixels.placeholder)
        done: Tokens = ()
        rest = row.ids
        for view in row.views:
            own = self.tokenizer.encode(self.pixels.expansion(view), add_special_tokens=False)
            start = rest.index(placeholder) - own.index(placeholder)
            done, rest = (*done, *rest[:start], placeholder), rest[start + len(own) :]
        return done + rest

    def _pieces(self, conversation: Conversation) -> list[str | Tokens]:
        """The conversation as text still to be tokenised, and sampled tokens."""
        pieces: list[str | Tokens] = []
        pending: list[Message] = []
        for message in (*conversation.messages, None):
            if message is not None and message.role != "assistant":
                pending.append(message)
                continue
            if message is None and not pending:
                break
            parts = message.parts if message else ()
            said = [self._piece(part, goes_on=n < len(parts)) for n, part in enumerate(parts, 1)]
            written = bool(said) and isinstance(said[0], str)
            text = self._text_between(Conversation(tuple(pending), conversation.tools), not pieces, written)
            if written and isinstance(parts[0], Turn):
                text = conversation.markup.reasoning.leading_into(text, parts[0].text)
            last = pieces[-1][-1:] if pieces else ()
            if isinstance(last, tuple) and self.end_of_turn_ids.intersection(last):
                # The model closed its own turn, so the template must not close it again.
                text = text.lstrip(" ").removeprefix(self.decode(last))
            pieces += [text, *said]
            pending = []
        return pieces

    def _piece(self, part: str | View | Turn, *, goes_on: bool) -> str | Tokens:
        """Encode one part of an assistant's message. `goes_on` is true if more parts follow it."""
        if isinstance(part, View):
            before, after = self._template.around_image()
            return before + self.pixels.expansion(part) + after
        if isinstance(part, str) or part.token_ids is None:
            return self._template.quote(part if isinstance(part, str) else part.text)
        if part.ran_on:
            ids = part.token_ids
            end = bisect_left(range(len(ids)), True, key=lambda n: self.decode(ids[:n]).startswith(part.text))
            return ids[:end]
        # A control token that the text leaves out is the one that ended the turn.
        last = part.token_ids[-1:]
        closed = self._control_ids.intersection(last) and not part.text.endswith(self.decode(last))
        return part.token_ids[:-1] if closed and goes_on else part.token_ids

    def _text_between(self, context: Conversation, first: bool, written: bool) -> str:
        head, *tails = self._template.between(context, first=first, written=written)
        pairs = zip(context.views, tails, strict=True)
        return head + "".join(self.pixels.expansion(view) + tail for view, tail in pairs)

    def _join(self, pieces: Sequence[str | Tokens], conversation: Conversation) -> Encoded:
        ids: Tokens = ()
        sampled = []
        text = ""
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            ids += self._tokenize(text, not ids)
            sampled.append(range(len(ids), len(ids) + len(piece)))
            ids += piece
            text = ""
        return Encoded(ids + self._tokenize(text, not ids), conversation.views, tuple(sampled))

    def _run_tokenizer(self, text: str, first: bool) -> Tokens:
        bos = self.tokenizer.bos_token
        ids: list[int] = []
        for span, quoted in unquote(text):
            opens = first and not ids and not (bos and span.startswith(bos))
            ids += self.tokenizer.encode(span, add_special_tokens=opens, split_special_tokens=quoted)
        return tuple(ids)
