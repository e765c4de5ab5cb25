"""Taking apart a question that is stored as a whole prompt, with its options and an instruction."""

import re
from itertools import pairwise
from string import ascii_uppercase
from typing import NamedTuple

LABEL = r"(?:[(\uff08]([A-Za-z])[)\uff09][.:]?\s*|([A-Za-z])[.):]\s+)"  # (A), A. and A), with what follows

_PLACEHOLDER = re.compile(r"<image(?: ?\d+)?>[ \t]*\n?")
# A capital may stand close to its text, as in `A.red`, unless it is the start of `A.M.` or `A.5`.
_MARK = r"(?:[.):](?=\s|\Z)|[\uff0e\u3001\uff1a]|(?<=[A-Z])[.):](?![A-Za-z]\.|[\d.,;)]))[ \t]*"
_ON_ITS_LINE = re.compile(
    rf"^[ \t]*(?:[(\uff08]([A-Za-z])[)\uff09][.:]?[ \t]*|([A-Za-z]){_MARK})", re.MULTILINE
)
_IN_A_LINE = re.compile(
    rf"(?<![^\s,;|\uff0c\uff1b\uff1f])(?:[(\uff08]([A-Z])[)\uff09][ \t]*|([A-Z])(?![.):]\Z){_MARK})"
)
_SEPARATOR = re.compile(r"\s*(?:[,;|/\uff0c\uff1b](?:\s*\bor)?|\bor)\Z")
_BEFORE_OPTIONS = re.compile(r"(?:[?:.\n_\uff1f\uff1a\u3002]|[(\uff08]\s*[)\uff09])\s*\Z")
_INSTRUCTION = re.compile(
    r"""(?<!\S)(?:
        (?P<how>(?:Please\ (?:answer|respond|reply)|Answer|Respond|Reply)\b
        [^.?!\n]*\b(?:letter|option|choices)\b[^.?!\n]*)
      | (?:Please\ (?:select|choose)|Select|Choose)\ the\ (?:best|correct)\ (?:answer|option)
        (?:\ (?:to|from)\ the\ (?:above|options|choices|given)\b[^.?!\n]*)?
      | (?:The\ best\ answer\ is|The\ choices\ are\ listed\ below|Answer|Options|Choices)(?=:)
      | (?<=\n)(?:options|choices)(?=:)
    )[.:]?\s*\Z""",
    re.VERBOSE,
)
_MOST_INSTRUCTIONS, _LONGEST_INSTRUCTION = 8, 256
_ABOUT_ANSWERING = re.compile(r"\b(answer|letter|option|boxed)\b", re.IGNORECASE)
_FORM_WORDS = frozenset(
    re.findall(
        r"\w+",
        """above an and answer answers any anything appropriate as based be below best between box boxed
        brackets by capital choice choices choose chosen corresponding corresponds correct directly do
        else end etc exactly example explain explanation final finally following for form format from give
        given image in inside is it its just letter letters like listed most multiple must no not nothing
        of on one only option options or other output parentheses pick please preceding provide provided
        put question reason reasoning reply respond response return right select selected should single
        state step such tags text that the then think this to uppercase use using with within without
        words write you your""",
    )
)
REPLY_MARKUP = re.compile(r"</?(?:think|answer|tool_call|grounding)>|\\boxed\{\s*\}")
# From a word that opens such an instruction to the end of its line, which the question may share.
_REPLY_FORMAT = re.compile(
    r"""(?<!\S)(?:
        (?:Please|Let's|First,?|You(?:\ should)?\ (?:first|FIRST))\ (?:think|reason|put|output)
      | Think\ (?:first|step) | Reason\ (?:in|step) | Guidelines: | Format\ strictly
      | (?:Put|Output)\ (?:your|the\ (?:final\ )?answer|the\ thinking)
    )[^?\n]*?"""
    rf"(?:{REPLY_MARKUP.pattern})[^?\n]*$",
    re.VERBOSE | re.MULTILINE,
)


class Parts(NamedTuple):
    question: str
    options: tuple[str, ...]  # a blank option is ""
    certain: bool  # they stand on lines of their own, and so are not the (A) and (B) of a figure

    @property
    def by_letter(self) -> dict[str, str]:
        return {k: option for k, option in zip(ascii_uppercase, self.options, strict=False) if option}


def without_placeholder(prompt: str) -> str:
    return _PLACEHOLDER.sub("", prompt).strip()


def without_instruction(text: str) -> str:
    """Strip closing sentences that say how to give a letter. The dialect has its own instruction."""
    # Bounded, because the search is cubic and a proxy's client chooses the text.
    for _ in range(_MOST_INSTRUCTIONS):
        instruction = _INSTRUCTION.search(text, max(0, len(text.rstrip()) - _LONGEST_INSTRUCTION))
        if instruction is None or instruction.start() == 0 or not _only_about_form(instruction["how"] or ""):
            break
        text = text[: instruction.start()].rstrip()
    return text


def _only_about_form(text: str) -> bool:
    """A sentence with any other word may say what is asked, as "the first letter of the shop's name" does."""
    return _FORM_WORDS.issuperset(re.findall(r"[^\W\d_]{2,}", text.casefold()))


def without_reply_format(text: str) -> str:
    """Strip the sentences that ask for a trainer's own tags or box."""
    return _REPLY_FORMAT.sub("", text).strip()


def take_apart(prompt: str) -> Parts | None:
    """The question and the lettered options that follow it, if any do."""
    prompt = without_instruction(prompt)
    own_lines, anywhere = _labels(_ON_ITS_LINE, prompt), _labels(_IN_A_LINE, prompt)
    certain = len(own_lines) >= 2 and len(own_lines) >= len(anywhere)
    labels = own_lines if certain else anywhere
    if len(labels) < 2:
        return None
    before = prompt[: labels[0].start()]
    last, _, after = prompt[labels[-1].end() :].lstrip().partition("\n")
    others = [prompt[label.end() : following.start()] for label, following in pairwise(labels)]
    options = _without_separators([" ".join(option.split()) for option in (*others, last)])
    again = [re.match(rf"\(?{k}[.):] ", option) for k, option in zip(ascii_uppercase, options, strict=False)]
    if all(again):  # `A. A) Red`, from options that had letters already
        options = tuple(label.string[label.end() :] for label in again if label)
    if not certain and not _BEFORE_OPTIONS.search(before[-99:]):  # as in "Is it (A) or (B)?"
        return None
    if "?" not in after and _ABOUT_ANSWERING.search(after) and _only_about_form(after):
        after = ""
    question = "\n".join(part for part in (without_instruction(before.strip()), after.strip()) if part)
    while options and options[-1] in ("", "nan"):  # a template's places that this row left unfilled
        options = options[:-1]
    return Parts(question, options, certain) if question and sum(map(bool, options)) >= 2 else None


def _without_separators(options: list[str]) -> tuple[str, ...]:
    """Strip separators, as in `red; B. blue; C. green.`, if every option but the last ends in one."""
    *others, last = options
    if not all(_SEPARATOR.search(option[-9:]) for option in others):
        return tuple(options)
    bare = [option[:-9] + _SEPARATOR.sub("", option[-9:]) for option in others]
    closed = any(option.endswith(".") for option in bare)
    return (*(option.strip() for option in bare), last if closed else last.rstrip(".?;,\u3002"))


def _labels(pattern: re.Pattern[str], prompt: str) -> list[re.Match[str]]:
    """The last run of labels that goes A, B, C..."""
    runs: list[list[re.Match[str]]] = [[]]
    for label in pattern.finditer(prompt):
        place = ascii_uppercase.index((label[1] or label[2]).upper())
        if place == 0:
            runs.append([label])
        elif place == len(runs[-1]):
            runs[-1].append(label)
    return next((run for run in reversed(runs) if len(run) >= 2), [])
