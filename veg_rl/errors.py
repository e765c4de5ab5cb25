"""The two ways to fail. What a model does wrong is a result, and never one of these."""


class InputError(ValueError):
    """Something the user gave is unusable. The message names it and the cause."""


class BackendError(RuntimeError):
    """A request could not be served, so there is no result to score."""


class ItemFailed(BackendError):
    """The failure is one item's. Other items may yet be served."""


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
