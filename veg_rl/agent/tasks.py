"""Work that needs a model, written without I/O, and the two drivers that run it.

A task is a generator. It yields a list of requests, is sent their replies, and returns its result.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, Generic, TypeVar, overload

from veg_rl.errors import ItemFailed
from veg_rl.protocol import (
    Apply,
    Backend,
    Completion,
    Execute,
    Failure,
    FindLookAlike,
    Forced,
    Generate,
    Judge,
    Output,
    Region,
    Reply,
    Request,
    Score,
    Scores,
    Verdict,
)

T = TypeVar("T")
Task = Generator[Sequence[Request], Sequence[Reply], T]
# Handlers of the requests that are not for the model: a sandbox's `execute`, a judge's `judge`.
Services = Mapping[type[Request], Callable[[Sequence[Any]], Sequence[Reply]]]


@overload
def ask(requests: Sequence[Execute | Apply]) -> Task[Sequence[Output]]: ...
@overload
def ask(requests: Sequence[FindLookAlike]) -> Task[Sequence[Region]]: ...
@overload
def ask(requests: Sequence[Generate]) -> Task[Sequence[Completion]]: ...
@overload
def ask(requests: Sequence[Score]) -> Task[Sequence[Scores]]: ...
@overload
def ask(requests: Sequence[Judge]) -> Task[Sequence[Verdict]]: ...
def ask(requests: Sequence[Request]) -> Task[Sequence[Any]]:
    """The replies, or ItemFailed if any request failed."""
    replies = yield requests
    for reply in replies:
        if isinstance(reply, Failure):
            raise ItemFailed(reply.error)
    return replies


def together(tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Run tasks side by side as one task. The results keep the tasks' order."""
    pool: _Pool[T] = _Pool()
    for index, task in enumerate(tasks):
        pool.advance(index, task, None)
    while pool.waiting:
        pool.deliver((yield pool.requests()))
    return [pool.results[index] for index in range(len(pool.results))]


def answering(task: Task[T], reply_to: Callable[[Request], Reply | None]) -> Task[T]:
    """Answer some of a task's requests here. Those for which `reply_to` gives None are passed on."""
    try:
        requests = next(task)
        while True:
            own = list(map(reply_to, requests))
            rest = [request for request, reply in zip(requests, own, strict=True) if reply is None]
            others = iter((yield rest) if rest else ())
            requests = task.send([next(others) if reply is None else reply for reply in own])
    except StopIteration as end:
        result: T = end.value
        return result


def drive(
    backend: Backend | None, tasks: Iterable[Task[T]], width: int, services: Services | None = None
) -> Iterator[T]:
    """Keep `width` tasks going in lock step, with their requests batched. Yield each result as it comes."""
    pool: _Pool[T] = _Pool()
    queue = enumerate(tasks)
    while True:
        fresh = list(itertools.islice(queue, width - len(pool.waiting)))
        if not fresh and not pool.waiting:
            return
        for index, task in fresh:
            pool.advance(index, task, None)
        pool.deliver(_serve(backend, services or {}, pool.requests()))
        yield from pool.results.values()
        pool.results.clear()


def drive_freely(
    backend: Backend, tasks: Iterable[Task[T]], width: int, services: Services | None = None
) -> Iterator[T]:
    """As `drive`, for a server, which does its own batching: no task waits for another."""
    with ThreadPool(width) as threads:  # its threads are daemons, so Ctrl-C need not wait for a reply
        yield from threads.imap_unordered(lambda task: run(backend, task, services), tasks)


def run(backend: Backend | None, task: Task[T], services: Services | None = None) -> T:
    (result,) = drive(backend, [task], 1, services)
    return result


def _serve(backend: Backend | None, services: Services, requests: Sequence[Request]) -> list[Reply]:
    """A request carries its seed, so equal requests have equal replies and are sent once."""
    model: Services = {} if backend is None else {Generate: backend.generate, Score: backend.score}
    servers = {**model, **services}
    replies: dict[Request, Reply] = {}
    for kind in dict.fromkeys(map(type, requests)):
        alike = list(dict.fromkeys(request for request in requests if type(request) is kind))
        replies.update(zip(alike, servers[kind](alike), strict=True))
    return [replies[request] for request in requests]


class _Pool(Generic[T]):
    """Tasks that wait for replies, and the results of those that have ended."""

    def __init__(self) -> None:
        self.waiting: dict[int, tuple[Task[T], Sequence[Request]]] = {}
        self.results: dict[int, T] = {}

    def advance(self, index: int, task: Task[T], replies: Sequence[Reply] | None) -> None:
        try:
            self.waiting[index] = task, next(task) if replies is None else task.send(replies)
        except StopIteration as end:
            self.waiting.pop(index, None)
            self.results[index] = end.value

    def requests(self) -> list[Request]:
        return [request for _, requests in self._due().values() for request in requests]

    def deliver(self, replies: Sequence[Reply]) -> None:
        remaining = iter(replies)
        for index, (task, requests) in self._due().items():
            self.advance(index, task, list(itertools.islice(remaining, len(requests))))

    def _due(self) -> dict[int, tuple[Task[T], Sequence[Request]]]:
        """The waiting tasks whose requests are to be served next."""
        ranks = {i: min(map(_rank, requests), default=0) for i, (_, requests) in self.waiting.items()}
        first = min(ranks.values(), default=0)
        return {index: each for index, each in self.waiting.items() if ranks[index] == first}


def _rank(request: Request) -> int:
    """A user's function goes first, or the model's batches would fall out of step.

    Forced answers wait until nothing else does, as decoding many takes little longer than decoding one.
    """
    return -1 if isinstance(request, Apply) else isinstance(request, Forced)
