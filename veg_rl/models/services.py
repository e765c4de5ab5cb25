"""The sandbox, the judge and a user's tools, opened as settings allow, for audits, training and the gate."""

import shutil
import weakref
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tools import tool_of
from veg_rl.backends.remote import RemoteJudge
from veg_rl.errors import InputError
from veg_rl.models.functions import Functions, GivenTools
from veg_rl.models.look_alikes import find_look_alikes
from veg_rl.protocol import Apply, Execute, FindLookAlike, Grade, Grading, Judge, Request
from veg_rl.settings.audit import CodeSettings, JudgeSettings
from veg_rl.settings.fields import declared


@dataclass(kw_only=True)
class ServiceSettings(CodeSettings, JudgeSettings):
    tools: GivenTools | None = None  # type: ignore[assignment]  # Python may give functions, and flags cannot
    grading: Grading | None = None

    @classmethod
    def of(cls, settings: CodeSettings, grading: Grading | None = None) -> Self:
        """From settings that hold some of these among others."""
        names = {*declared(cls)} & {*declared(type(settings))}
        return cls(**{name: getattr(settings, name) for name in names}, grading=grading)

    @cached_property
    def functions(self) -> Functions:
        return Functions(self.tools)


class OpenServices:
    """The sandbox is opened only for a `dialect` that runs code, unless `runs_code` is False.

    The images that tools make go to the folder `images`, or else to a temporary one.
    """

    def __init__(
        self,
        settings: ServiceSettings,
        dialect: Dialect | None,
        images: Path | None = None,
        *,
        runs_code: bool = True,
    ) -> None:
        # The `Services` that tasks are run with.
        self.handlers: dict[type[Request], Any] = {FindLookAlike: find_look_alikes}
        self.described: dict[str, dict[str, Any]] = {}  # as a run records them
        self.images = images
        self._opened = ExitStack()
        self.close = weakref.finalize(self, self._opened.close)
        if dialect is not None and dialect.tools:
            functions = settings.functions
            functions.check(dialect)
            self.handlers[Apply] = partial(functions.apply, images=self._folder())
            self.described["tools"] = functions.describe()
        if dialect is not None and runs_code and tool_of(dialect).runs_code:
            self._open_sandbox(dialect, allowed=settings.allow_code)
        if settings.judge_url is not None or settings.judge_model is not None:
            self._open_judge(settings.judge_url, settings.judge_model)
        if settings.grading is not None:
            self.handlers[Grade] = settings.grading
            self.described["judge"] = {"function": settings.grading.name, "code": settings.grading.digest}

    def _folder(self) -> Path:
        if self.images is None:
            self.images = Path(mkdtemp(prefix="veg-rl-"))
            self._opened.callback(shutil.rmtree, self.images, ignore_errors=True)
        return self.images

    def _open_sandbox(self, dialect: Dialect, *, allowed: bool) -> None:
        if not allowed:
            raise InputError(
                f"in the dialect {dialect.name} the model writes Python; "
                "--allow-code lets it run, in a sandbox"
            )
        from veg_rl.sandbox import Sandbox  # it exists only on Linux

        sandbox = Sandbox(self._folder())
        self.handlers[Execute], self.described["sandbox"] = sandbox.execute, dict(sandbox.describe())

    def _open_judge(self, url: str | None, model: str | None) -> None:
        if url is None or model is None:
            raise InputError("a judge needs both --judge-url and --judge-model")
        judge = self._opened.enter_context(closing(RemoteJudge(url, model)))
        self.handlers[Judge], self.described["judge"] = judge.judge, dict(judge.describe())
