"""Finding, reading and saving dialects. Texts may come from a model's repository, whose code is never run."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from veg_rl.agent.calls import MalformedCall, read_call, write_call
from veg_rl.agent.dialect import FORMAT_VERSION, Dialect
from veg_rl.agent.tools import tool_of
from veg_rl.errors import InputError
from veg_rl.files import check_version, read_json, read_text, read_yaml, validating, write_text

REMEMBERED = "veg_rl_dialect.yaml"  # in a checkpoint's folder
_BUILT_IN = {path.stem: path for path in (Path(__file__).parent / "dialects").glob("*.yaml")}
# Whole names, because a successor may have another tool.
_PUBLISHED = {
    r"DeepEyes-7B": "deepeyes",
    r"DeepEyesV2_7B(_SFT)?_1031": "deepeyes-v2",
    r"PixelReasoner-(RL-v1|WarmStart)": "pixel-reasoner",
    r"Mini-o3-7B-(v1|SFT)": "mini-o3",
    r"Qwen3-VL-[\w-]+-Instruct(-FP8)?": "qwen3-vl",
    r"Qwen3-VL-[\w-]+-Thinking(-FP8)?": "qwen3-vl-thinking",
    r"Qwen3\.5-[\w.-]+": "qwen3.5",
    r"Thyme-(RL|SFT)": "thyme",
}


class Upstream(BaseModel):
    """Where the published wording is."""

    model_config = ConfigDict(extra="forbid")

    repository: str
    texts: dict[str, str]  # each as `FILE:NAME`, with dots in the name for what lies inside it
    replace: dict[str, str] = {}  # from their placeholders to ours
    replace_in: dict[str, dict[str, str]] = {}  # the same, for the named text only


class Texts(BaseModel):
    """The keys of a dialect's file that only the loader uses."""

    texts: dict[str, str] = {}
    upstream: Upstream | None = None

    def reworded(self, source: Path, dialect: str) -> dict[str, tuple[str, str]]:
        """Other texts, each with its origin: from a copy of the repository, or from a YAML file."""
        if not self.texts:
            raise InputError(f"the dialect {dialect} has no `texts` for {source} to replace")
        if not source.is_dir():
            given = read_yaml(source)
            for name, text in given.items():
                if name not in self.texts or not isinstance(text, str):
                    names = ", ".join(self.texts)
                    raise InputError(f"{source}: `{name}` must be a text named one of {names}")
            return {name: (text, source.name) for name, text in given.items()}
        if self.upstream is None:
            raise InputError(f"the dialect {dialect} names no `upstream` to look for in {source}")
        found = {}
        for name, place in self.upstream.texts.items():
            file, _, dotted = place.rpartition(":")
            if not (source / file).is_file():
                raise InputError(f"{source} has no {file}; it should be a copy of {self.upstream.repository}")
            text = _constant(source / file, dotted).replace("$", "$$")
            for theirs, ours in (self.upstream.replace | self.upstream.replace_in.get(name, {})).items():
                text = text.replace(theirs, ours)
            found[name] = text, f"{self.upstream.repository} {place}"
        return found


def expand(content: Any, texts: Mapping[str, str]) -> Any:
    """Put each text in place of its `$name`, everywhere. A text may use the ones listed after it."""
    if isinstance(content, dict):
        return {key: expand(value, texts) for key, value in content.items()}
    if isinstance(content, list):
        return [expand(value, texts) for value in content]
    for name, text in texts.items() if isinstance(content, str) else ():
        content = _put(content, name, text)
    return content


def _put(template: str, name: str, text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        if name in (match["named"], match["braced"]):
            return text
        # Braces stop a placeholder's name from merging with a text that is inserted right after it.
        adjacent = match["named"] and template.startswith("$", match.end())
        return f"${{{match['named']}}}" if adjacent else match[0]

    return Template.pattern.sub(replacement, template)


def _constant(path: Path, dotted: str) -> str:
    node: ast.AST | None = _parse(path)
    for name in dotted.split("."):
        node = node and next((value for key, value in _definitions(node) if key == name), None)
    if isinstance(node, ast.FunctionDef):
        node = next((inner.value for inner in node.body if isinstance(inner, ast.Return)), None)
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(text)), attr="strip"), args=[]):
            return text.strip()
        case ast.JoinedStr(values=parts):  # an f-string, whose fields stay as `{name}`
            return "".join(str(p.value) if isinstance(p, ast.Constant) else ast.unparse(p) for p in parts)
    raise InputError(f"{path} has no text named {dotted}; give the wording as a YAML file instead")


def _parse(path: Path) -> ast.Module:
    sources = [read_text(path)]
    if path.suffix == ".ipynb":
        sources = ["".join(cell.get("source", "")) for cell in read_json(path).get("cells", [])]
    body = []
    for source in sources:
        try:
            with warnings.catch_warnings(action="ignore"):  # about their escape sequences
                body += ast.parse(source).body
        except SyntaxError as error:
            if path.suffix != ".ipynb":  # a notebook's cell may be prose, or a shell command
                raise InputError(f"{path}, line {error.lineno}: not valid Python") from None
    return ast.Module(body, [])


def _definitions(node: ast.AST) -> Iterator[tuple[object, ast.AST]]:
    """The names defined directly in a module, class, function or dictionary, with their values."""
    if isinstance(node, ast.Dict):
        for key, entry in zip(node.keys, node.values, strict=True):
            yield getattr(key, "value", None), entry
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.keyword(arg=name, value=value):
                yield name, value
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield name, child


def short_name(model: str | Path) -> str:
    """A model's name without its owner or its folders, also from inside the hub's cache."""
    cached = re.search(r"models--[^/]*?--([^/]+)/snapshots/", str(model))
    return cached[1] if cached else Path(model).absolute().name


def published_dialect(model: str | Path) -> str | None:
    """The dialect of a published checkpoint, from its id or the name of its folder."""
    known = (name for pattern, name in _PUBLISHED.items() if re.fullmatch(pattern, short_name(model), re.I))
    return next(known, None)


def load_dialect(source: str | Path | Dialect, wording: str | Path | None = None) -> Dialect:
    """A built-in dialect by its name, or a YAML file.

    `wording` replaces its texts: a copy of the model's own repository, or a YAML file of them.
    """
    if isinstance(source, Dialect):
        if wording is not None:
            raise InputError("the wording of a dialect that is already loaded cannot be replaced")
        return source
    path = _find(source, Path())
    content = _read(path, ())
    with validating(path):
        own = Texts.model_validate({key: content.pop(key) for key in Texts.model_fields if key in content})
    other = {} if wording is None else own.reworded(Path(wording), str(source))
    content = expand(content, own.texts | {name: text for name, (text, _) in other.items()})
    if other:
        content["wording"] = {name: origin for name, (_, origin) in other.items()}
    with validating(f"{path} with {wording}" if other else path):
        dialect = Dialect.model_validate(content)
    try:
        if not tool_of(dialect).runs_code:
            read_call(dialect.call, write_call(dialect.call, (0, 0, 1, 1)).removeprefix(dialect.call.open))
    except MalformedCall as error:
        raise InputError(f"{path}: call.written is not a call that this dialect can read: {error}") from None
    return dialect


def _find(source: str | Path, folder: Path) -> Path:
    path = _BUILT_IN.get(str(source), folder / source)
    with suppress(OSError):  # a name too long to be a file's
        if path.is_file():
            return path
    given, names = str(source)[:200], ", ".join(sorted(_BUILT_IN))
    raise InputError(f"unknown dialect {given!r}: give one of {names}, or the path of a YAML file")


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The file's content, merged over that of the dialect that it extends."""
    if path.resolve() in children:
        raise InputError(f"{path} extends itself")
    content = read_yaml(path)
    check_version(content, FORMAT_VERSION, path)
    if (parent := content.pop("extends", None)) is None:
        return content
    inherited = _read(_find(str(parent), path.parent), (*children, path.resolve()))
    return dict(_merged(inherited | {"name": path.stem}, content))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def remember_dialect(dialect: Dialect, checkpoint: Path) -> None:
    """Save the dialect, and with it the call limit, where a later audit of the checkpoint finds it."""
    text = yaml.safe_dump(dialect.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    write_text(checkpoint / REMEMBERED, text)
