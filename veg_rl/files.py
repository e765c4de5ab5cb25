"""Reading and writing small text files, with errors that name the file and the cause."""

import json
import os
import pkgutil
import re
import runpy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from veg_rl.errors import InputError, brief
from veg_rl.limits import NESTING, SETTINGS_BYTES, check_nesting, too_deep

_PATH = re.compile(r"""(?<![^\s('"=])(?:/|[A-Za-z]:\\)[^\s'"/\\]+[/\\][^\s'"]+""")


class _SafeLoader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token: Any) -> None:
        """PyYAML's time grows with the square of the open brackets."""
        if self.flow_level > NESTING:
            raise RecursionError
        super().fetch_flow_collection_start(token)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would keep the last of a key that is given twice."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if (name := key.value.replace("-", "_")) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is given twice", problem_mark=key.start_mark
                    )
                seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> str:
        """JSON writes an emoji as two escapes, which PyYAML leaves as two halves that no file can hold."""
        return str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _mapping(json.loads(read_text(path)), path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise too_deep(path) from None


def read_yaml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > SETTINGS_BYTES:
        raise InputError(f"{path} is over the limit of {SETTINGS_BYTES // 2**20} MiB")
    text = read_text(path)
    try:
        content = yaml.load(text, _SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise too_deep(path) from None
    except (
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        OverflowError,
    ) as error:  # as for the date 2024-13-01
        raise InputError(
            f"{path}: not valid YAML: a value is not what it looks like ({brief(error)})"
        ) from None
    check_nesting(content, path)
    return _mapping(content, path)


def read_settings(path: Path, texts: Collection[str]) -> dict[str, Any]:
    """YAML whose keys are flags. Those in `texts` are taken as a shell would give them.

    YAML itself reads the model `2.10` as 2.1, and the strategy `no` as false.
    """
    settings = read_yaml(path)
    document = yaml.compose(read_text(path), _SafeLoader)
    for key, node in document.value if document else ():
        if not isinstance(node, yaml.ScalarNode) or key.value not in settings:
            continue
        if not node.value and node.style is None:
            where = f"{path}, line {key.start_mark.line + 1}"
            raise InputError(f"{where}: `{key.value}` is left empty; give a value, or leave the line out")
        if key.value.replace("-", "_") in texts and (value := settings[key.value]) is not None:
            written = value if isinstance(value, str) else node.value
            settings[key.value] = os.path.expanduser(written)  # noqa: PTH111  Path would respell a URL
    return settings


def _mapping(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected names with values, found {type(content).__name__}")
    return {str(key): value for key, value in content.items()}


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a crash leaves the old one or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # on a full disk, it would hold the last of the room


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def without_local_paths(content: Any) -> Any:
    """JSON or text for a file that is passed on, with each absolute path cut to its last two names."""
    if isinstance(content, Mapping):
        return {key: without_local_paths(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(without_local_paths, content))
    if not isinstance(content, str):
        return content

    def shortened(written: str) -> str:
        path, home = Path(written), Path.home()
        return "/".join((path.relative_to(home).parts if path.is_relative_to(home) else path.parts[1:])[-2:])

    # A value that is one path may hold spaces. In a sentence, a path ends at one.
    return (
        shortened(content) if Path(content).is_absolute() else _PATH.sub(lambda m: shortened(m[0]), content)
    )


def check_writable(folder: Path) -> None:
    """Find out now, without making anything, whether results could be saved there later."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write to {folder}: no permission")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def check_version(content: Mapping[str, Any], known: int, path: Path) -> None:
    found = content.get("format_version")
    if not isinstance(found, int):
        raise InputError(f"{path}: no format_version; this veg-rl reads version {known}")
    if found > known:
        raise InputError(f"{path} has format version {found}; this veg-rl reads up to {known}, so upgrade it")


@contextmanager
def validating(where: object) -> Iterator[None]:
    """Turn pydantic's report into one line that starts with `where`."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:3]:
            field = ".".join(map(str, problem["loc"]))
            cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
            problems.append(f"{field}: {cause}".removeprefix(": ").replace("Value error, ", ""))
        raise InputError(f"{where}: {'; '.join(problems)}") from None


def load_function(name: str, what: str) -> Callable[..., Any]:
    """Run a user's `FILE.py:NAME`, or import their `MODULE:NAME`."""
    home, _, attribute = name.rpartition(":")
    if not home:
        raise InputError(f"name the {what} {name!r} as FILE.py:NAME or MODULE:NAME")
    try:
        found = runpy.run_path(home).get(attribute) if home.endswith(".py") else pkgutil.resolve_name(name)
    except (OSError, ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot load the {what} {name}: {brief(error)}") from None
    if not callable(found):
        raise InputError(f"{home} has no function {attribute}")
    function: Callable[..., Any] = found
    return function
