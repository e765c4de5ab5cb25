"""From a dialect and a trajectory to the conversation that a model sees."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from string import Template
from typing import Any

from veg_rl.agent.calls import write_call, write_named
from veg_rl.agent.dialect import CallSyntax, Dialect, NamedTool, Prompt
from veg_rl.agent.tools.zoom import overviews
from veg_rl.images import Box, View
from veg_rl.nouns import Call, Question, Trajectory, Turn
from veg_rl.protocol import Conversation, Message

_Parts = tuple[str | View, ...]
_Fields = Mapping[str, object]
_END_OF_TOOLS = "</tools>"  # Qwen's convention, which its fine-tunes keep in their system prompts
_BOX = {"type": "array", "items": {"type": "number"}, "minItems": 4, "maxItems": 4}


def conversation(
    dialect: Dialect, question: Question, trajectory: Trajectory, *, tool: bool = True
) -> Conversation:
    """The prompt, then each turn with its observations."""
    prompt = tool_prompt(dialect, video=question.video) if tool else dialect.prompts.direct
    fields = _fields(dialect, question)
    messages = [Message("system", _fill(prompt.system, (), {}))] if prompt.system else []
    messages.append(Message("user", _fill(prompt.user, overviews(dialect, question), fields)))
    tools = json.dumps(prompt.tools) if prompt.tools else None
    context = Conversation(tuple(messages), tools, dialect.markup)
    for index, turn in enumerate(trajectory.turns):
        context = _say(context, turn)
        observations = [
            _observation(dialect, trajectory.calls[: count + 1], fields)
            for count, call in enumerate(trajectory.calls)
            if call.turn == index and not call.dropped
        ]
        if dialect.observation.role == "assistant":
            context = _say(context, *(part for parts in observations for part in parts))
        elif dialect.observation.role == "tool":
            context = context.then(*(Message("tool", parts) for parts in observations))
        elif observations:  # many templates refuse two user messages in a row
            joined = [part for parts in observations for part in ("\n", *parts)]
            context = context.then(Message("user", tuple(joined[1:])))
    return context


def answer_opening(dialect: Dialect, context: Conversation) -> str:
    """The answer prefix, after whatever must close a turn that is under way."""
    under_way = context.messages[-1].role == "assistant"
    return (dialect.answer.lead if under_way else "") + dialect.answer.prefix


def answer_slot(dialect: Dialect, context: Conversation, reasoning: Turn | None = None) -> Conversation:
    """The context up to the answer slot, with the model's own `reasoning` if it is given."""
    if reasoning is not None:
        context = _say(context, reasoning)
    return _say(context, answer_opening(dialect, context))


def call_slot(dialect: Dialect, context: Conversation, reasoning: Turn | None = None) -> Conversation:
    """Like `answer_slot`, but the context ends with a call's opening tag."""
    return _say(context if reasoning is None else _say(context, reasoning), dialect.call.open)


def as_answers(dialect: Dialect, *answers: str) -> tuple[str, ...]:
    """Letters, or a free-text answer, as they would follow the answer prefix."""
    return tuple(Template(dialect.answer.letter).substitute(letter=answer) for answer in answers)


def _say(context: Conversation, *parts: str | View | Turn) -> Conversation:
    """Append to the assistant's open turn, or begin a new one."""
    *earlier, last = context.messages
    if last.role != "assistant":
        return context.then(Message("assistant", parts))
    return replace(context, messages=(*earlier, Message("assistant", last.parts + parts)))


def _fields(dialect: Dialect, question: Question) -> _Fields:
    prompts = dialect.prompts
    pairs = zip(question.letters, question.options, strict=True)
    lines = "\n".join(Template(prompts.option).substitute(letter=letter, text=text) for letter, text in pairs)
    return {
        "question": question.text,
        "options": lines and Template(prompts.options).substitute(lines=lines),
        "instruction": prompts.instruction.options if lines else prompts.instruction.free_text,
        **question.photo.size._asdict(),
    }


def _observation(dialect: Dialect, calls: tuple[Call, ...], fields: _Fields) -> _Parts:
    """What the last of these calls returned."""
    call, forms = calls[-1], dialect.observation
    if call.error is not None:
        return _fill(forms.error, (), {"error": call.error})
    # A crop is labelled as a later call must name it, so failed calls are not counted.
    numbers = {"call": len(calls) - 1, "crop": sum(bool(earlier.shown) for earlier in calls)}
    text = call.printed or ""
    if not call.shown:
        return _fill(forms.text if call.tool else forms.printed, (), {**fields, **numbers, "text": text})
    form = dialect.video.observation if dialect.video and call.tool == dialect.video.tool else None
    size = call.shown[0].size._asdict()
    return _fill(form or forms.crop, call.shown, {**fields, **numbers, **size, "text": text})


def _fill(template: str, views: tuple[View, ...], fields: _Fields) -> _Parts:
    if not fields.get("options"):  # free text leaves no empty line
        template = re.sub(r"\n\$options\b", "", template)
    parts: list[str | View] = []
    start = 0
    places = [m for m in Template.pattern.finditer(template) if "image" in (m["named"], m["braced"])]
    for index, match in enumerate(places):
        # A recorded prompt has a place for each of several images.
        shown = views[index : index + 1] if len(places) == len(views) else views
        parts += [Template(template[start : match.start()]).substitute(fields), *shown]
        start = match.end()
    parts.append(Template(template[start:]).substitute(fields))
    return tuple(part for part in parts if part != "")


def tool_prompt(dialect: Dialect, *, video: bool) -> Prompt:
    """The prompt of the arms that can call, with each named tool that has a description."""
    prompt, tools = dialect.prompts.tool, list(dialect.tools)
    if video and (frames := dialect.video):
        listed: Any = {
            frames.argument: {"type": "array", "items": {"type": "integer"}, "maxItems": frames.most}
        }
        tools.append(
            NamedTool(name=frames.tool, takes="arguments", description=frames.description, parameters=listed)
        )
    if not (tools := [tool for tool in tools if tool.description is not None]):
        return prompt
    if prompt.tools:
        return prompt.model_copy(update={"tools": (*prompt.tools, *(_schema(dialect, t) for t in tools))})
    before, end, after = (prompt.system or "").rpartition(_END_OF_TOOLS)
    if end and dialect.call.own_name:
        lines = "".join(json.dumps(_schema(dialect, tool)) + "\n" for tool in tools)
        return prompt.model_copy(update={"system": before + lines.replace("$", "$$") + end + after})
    lines = "".join(f"\n{_sentence(dialect.call, tool)}" for tool in tools).replace("$", "$$")
    if prompt.system:
        return prompt.model_copy(update={"system": prompt.system + lines})
    return prompt.model_copy(update={"user": prompt.user + lines})


def _schema(dialect: Dialect, tool: NamedTool) -> dict[str, Any]:
    properties, required, function = tool.parameters, list(tool.parameters), dialect.call.function
    if tool.takes == "region" and function is not None:
        own = _own_parameters(dialect)
        properties, required = {function.box: own.get(function.box, _BOX)}, [function.box]
        if function.source in own:
            properties[function.source] = own[function.source]
    parameters = {"type": "object", "properties": properties, "required": required}
    described = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": described}


def _own_parameters(dialect: Dialect) -> dict[str, Any]:
    """How the prompt describes the zoom's arguments, which says what unit a box is in."""
    prompt = dialect.prompts.tool
    schemas: list[Any] = list(prompt.tools)
    for line in (prompt.system or "").splitlines():
        with suppress(ValueError):
            schemas.append(json.loads(line))
    for schema in schemas:
        match schema:
            case {"function": {"name": dialect.call.own_name, "parameters": {"properties": dict(found)}}}:
                return found
    return {}


def _sentence(syntax: CallSyntax, tool: NamedTool) -> str:
    if tool.takes == "arguments":
        example = write_named(syntax, tool.name, dict.fromkeys(tool.parameters, "..."))
    else:
        # No number that a dialect's own text could hold, so that each can give way to its name.
        example = write_call(syntax, range(900001, 900005), tool.name)
        for number, corner in enumerate(Box._fields, 900001):
            example = example.replace(str(number), corner)
    return f"To use the tool {tool.name}, write {example}. {tool.description}".strip()
