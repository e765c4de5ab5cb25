"""`Model`: which model to audit, and where it runs."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import REMEMBERED, load_dialect, published_dialect
from veg_rl.backends.remote import connect
from veg_rl.errors import InputError
from veg_rl.protocol import Backend, Score
from veg_rl.settings.audit import BATCH_SIZE, CONCURRENCY, DialectChoice, DialectSettings, ModelSettings
from veg_rl.settings.fields import check_fields, declared

if TYPE_CHECKING:  # torch takes seconds to import, and neither bad input nor a server should wait for it
    from veg_rl.backends.checkpoint import Checkpoint
    from veg_rl.backends.tokens.encoding import Encoder
    from veg_rl.models.loaded import Loaded

log = logging.getLogger(__name__)

# A hub id, a folder, what a server calls it, a loaded `(model, processor)`, or a backend of your own.
Source = str | Path | tuple[Any, Any] | Backend

_OPTIONS = {
    "a backend of your own": {"batch_size"},
    "your own program": {"batch_size", "cache_gib", "feature_dir"},
    "a server": {"base_url", "concurrency", "timeout"},
    "transformers": {"engine", "device", "dtype", "load_in_4bit", "batch_size", "cache_gib", "feature_dir"},
    "vllm": {"engine", "dtype", "tensor_parallel_size", "engine_args"},
}


@dataclass
class Model(ModelSettings):
    """It loads or connects on first use, and serves any number of audits until it is closed."""

    source: Source

    def __post_init__(self) -> None:
        self._own: Backend | None = None
        self._loaded: Loaded | None = None
        where: str = "a server" if self.served else self.engine or "transformers"
        if isinstance(self.source, tuple | list):
            from veg_rl.models import loaded

            self._loaded, where = loaded.Loaded.of(self.source), "your own program"
        elif not isinstance(self.source, str | Path):
            if not hasattr(self.source, "describe"):
                raise InputError(
                    f"a {type(self.source).__name__} is not a name, a folder or a backend; "
                    "give a loaded model as (model, processor)"
                )
            self._own, where = self.source, "a backend of your own"
        if where not in _OPTIONS:
            raise InputError(f"the engine is transformers or vllm, not {self.engine!r}")
        for option in declared(ModelSettings):
            if getattr(self, option) is not None and option not in _OPTIONS[where]:
                raise InputError(f"--{option.replace('_', '-')} does not apply to a model run by {where}")
        check_fields(self)
        self._backend: Any = None
        self._encoder: Encoder | None = None  # of a loaded model, whose backend is never kept
        self._image_settings: Mapping[str, Any] = {}

    @staticmethod
    def of(given: "Source | Model", **options: Any) -> "Model":
        """The `given` one, or else a new one with these options."""
        options = {name: value for name, value in options.items() if value is not None}
        if isinstance(given, Model) and options:
            raise InputError(f"give {', '.join(options)} to the Model itself")
        return given if isinstance(given, Model) else Model(given, **options)

    def closed_after(self, *, unless: object) -> AbstractContextManager["Model"]:
        """A function closes a `Model` that it has made, but not the one that its caller gave it."""
        return nullcontext(self) if self is unless else self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        backend, self._backend, self._encoder = self._backend, None, None
        if hasattr(backend, "close"):
            backend.close()

    @property
    def served(self) -> bool:
        return self.base_url is not None

    @property
    def in_process(self) -> bool:
        """Whether one of our own engines runs it. They all give exact scores."""
        return not (self.served or self._own)

    @property
    def name(self) -> str:
        """As a run records it. Asking fails if there is no such checkpoint."""
        if self._own:
            return str(self._own.describe()["name"])
        return str(self.source) if self.served else (self._loaded or self._checkpoint).name

    @property
    def width(self) -> int:
        """How many items to keep going at once."""
        if self.served:
            return self.concurrency or CONCURRENCY
        return self.batch_size or getattr(self._own or self._backend, "batch_size", BATCH_SIZE)

    def dialect(
        self,
        given: str | Path | Dialect | None = None,
        wording: str | Path | None = None,
        *,
        otherwise: Dialect | None = None,
    ) -> Dialect:
        """The one given; else the one that the checkpoint remembers, its name's, its family's, or `plain`."""
        source = given or self.known_dialect() or otherwise
        if source is None and self._own:
            raise InputError("give a dialect with a backend of your own")
        if source is None:
            log.warning(
                "Using the `plain` dialect for %s. If it was trained to call a tool, give --dialect.",
                self.name,
            )
        return load_dialect(source or "plain", wording)

    def chosen_dialect(self, choice: DialectSettings, *, otherwise: Dialect | None = None) -> Dialect:
        names = declared(DialectChoice if isinstance(choice, DialectChoice) else DialectSettings)
        changes = {name: getattr(choice, name) for name in names}
        dialect = self.dialect(changes.pop("dialect"), changes.pop("wording"), otherwise=otherwise)
        return dialect.with_settings(**changes)

    def backend(self, dialect: Dialect, example: Score) -> Backend:
        """A server is asked for the `example`, to find out what it can do.

        A loaded model gets a new backend each time, so ask again whenever its weights may have changed.
        """
        if self._own:
            return self._own
        if self._image_settings != dialect.images.processor:
            self.close()
            self._image_settings = dialect.images.processor
        if self._loaded:
            from veg_rl.models.encoders import make_encoder

            self._encoder = self._encoder or make_encoder(self._loaded.processor, dialect)
            return self._loaded.backend(self._encoder, self.batch_size, self.cache_gib, self.feature_dir)
        if self._backend is None:
            self._backend = self._start(dialect, example)
        backend: Backend = self._backend
        return backend

    @cached_property
    def _checkpoint(self) -> "Checkpoint":
        from veg_rl.backends.checkpoint import Checkpoint

        return Checkpoint.find(str(self.source), in_4bit=self.load_in_4bit)

    def known_dialect(self) -> str | Path | None:
        if self._own:
            return None
        if self._loaded:
            return self._loaded.default_dialect()
        if self.served:
            remembered = Path(self.name) / REMEMBERED
            return remembered if remembered.is_file() else published_dialect(self.name)
        from veg_rl.backends.families import family_of

        checkpoint = self._checkpoint
        return (
            checkpoint.file(REMEMBERED)
            or published_dialect(str(self.source))
            or published_dialect((checkpoint.base or checkpoint).name)
            or family_of(checkpoint.config).dialect
        )

    def _start(self, dialect: Dialect, example: Score) -> Backend:
        if self.base_url is not None:
            return connect(self.base_url, self.name, example, concurrency=self.width, timeout=self.timeout)

        from veg_rl.models.encoders import make_encoder

        encoder = make_encoder(self._checkpoint.load_processor(), dialect)
        if self.engine == "vllm":
            from veg_rl.backends.vllm.backend import VllmBackend

            return VllmBackend.load(
                self._checkpoint,
                encoder,
                dtype=self.dtype,
                tensor_parallel_size=self.tensor_parallel_size or 1,
                engine_args=self.engine_args,
            )

        from veg_rl.backends.hf.backend import TransformersBackend

        return TransformersBackend.load(
            self._checkpoint,
            encoder,
            device=self.device,
            dtype=self.dtype,
            batch_size=self.batch_size,
            cache_gib=self.cache_gib,
            feature_dir=self.feature_dir,
        )
