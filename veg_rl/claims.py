"""An output folder holds one piece of work. Every command that writes one claims it here."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel

from veg_rl.errors import InputError
from veg_rl.files import check_version, check_writable, make_folder, read_json, write_json
from veg_rl.settings.fields import declared, defaults_of

# Earlier releases did not record these digests, so a run that lacks one is taken to agree.
_RECORDED_LATER = ("configuration", "labels", "code")

Content = dict[str, Any]


class Identity(Content):
    """What makes two runs the same, as JSON. A setting counts unless its field says that it does not.

    Only its own keys are compared. A setting that a stored file lacks is newer than that file, and so had
    its default.
    """

    defaults: Mapping[str, Any] = {}

    @classmethod
    def of(cls, settings: Any, /, **parts: Any) -> Self:
        """From a dataclass or a pydantic model. `parts` add keys, or replace values."""
        defaults, marked = defaults_of(type(settings)), declared(type(settings))
        if isinstance(settings, BaseModel):
            values = defaults | settings.model_dump(mode="json")
        else:  # transformers' settings know how to turn their own enums and devices into JSON
            values = {own.name: getattr(settings, own.name) for own in fields(settings) if own.init}
            values = settings.to_dict() if hasattr(settings, "to_dict") else values
        own = cls(
            {name: v for name, v in values.items() if name not in marked or marked[name].counts} | parts
        )
        own.defaults = defaults
        return own

    def without(self, *prefixes: str) -> Self:
        own = type(self)({name: value for name, value in self.items() if not name.startswith(prefixes)})
        own.defaults = self.defaults
        return own


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Where two JSON values differ, as `dotted.name (old, then new)`."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        keys = list(dict.fromkeys([*old, *new]))
        if isinstance(new, Identity):
            keys = [key for key in new if key not in _RECORDED_LATER or (old.get(key) and new[key])]
            old = {**new.defaults, **old}
        return [found for key in keys for found in differences(old.get(key), new.get(key), f"{name}.{key}")]
    old, new = json.loads(json.dumps([old, new], default=str))  # a tuple is a list once it is stored
    values = f" ({_in_words(old)}, then {_in_words(new)})"
    return [] if old == new else [name.lstrip(".") + (values if len(values) <= 120 else "")]


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key} {_in_words(own)}" for key, own in value.items()]
    if isinstance(value, list):
        return " and ".join(map(_in_words, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    text = "none" if value is None else str(value)
    return text if text.isprintable() and text == text.strip() != "" else json.dumps(text, ensure_ascii=False)


def holding(*patterns: str) -> Callable[[Path], str | None]:
    """For `Kind.work`: finds a file that matches one of these."""
    return lambda folder: next((path.name for own in patterns for path in sorted(folder.glob(own))), None)


@dataclass(frozen=True)
class Kind:
    """A kind of output folder."""

    noun: str
    marker: str  # the JSON file that records its identity
    work: Callable[
        [Path], str | None
    ]  # names a result in the folder. Until there is one, any run may take it
    version: int = 1
    upgraded: Callable[[Content, Path], Content] = lambda stored, _: stored  # from any earlier version

    def stored(self, folder: Path) -> Content:
        """The marker's content, which is empty if there is none."""
        if not (path := folder / self.marker).exists():
            return {}
        check_version(content := read_json(path), self.version, path)
        return content

    def refuse_other(self, folder: Path, identity: Identity) -> bool:
        """Raise if the folder holds other work. Otherwise return whether it holds any."""
        if not (work := self.work(folder)):
            return False
        if not (stored := self.stored(folder)):
            raise InputError(
                f"{folder} already holds {work} but no {self.marker}; choose a new output folder"
            )
        if changed := differences(self.upgraded(stored, folder), identity):
            more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
            raise InputError(
                f"{folder} holds another {self.noun}, which differs in {', '.join(changed[:3])}{more}; "
                "choose a new output folder"
            )
        return True

    def record(self, folder: Path, content: Mapping[str, Any]) -> None:
        write_json(folder / self.marker, {"format_version": self.version, **content})


@contextmanager
def claim(
    folder: Path, kind: Kind, identity: Identity, content: Content | None = None, *, wait: bool = False
) -> Iterator[None]:
    """Start or resume work in `folder`, as its only writer. A new marker gets `content`, or the identity."""
    check_writable(folder)
    kind.refuse_other(folder, identity)  # before the lock, which would leave a file in another's folder
    with locked(folder, Path(kind.marker).stem, wait=wait):
        if not kind.refuse_other(folder, identity):
            kind.record(folder, content or identity)
        yield


class Busy(InputError):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Path, purpose: str, *, wait: bool = False) -> Iterator[None]:
    make_folder(folder)
    try:
        lock = FileLock(folder / f".{purpose}.lock").acquire(blocking=wait)
    except Timeout:
        raise Busy(
            f"another run is writing to {folder}; if its launcher was killed, its processes may live on"
        ) from None
    with lock:
        yield
