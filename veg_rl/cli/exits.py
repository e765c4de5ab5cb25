"""What every entry point shares: results on standard output, logs on standard error, and exit codes."""

import errno
import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from veg_rl.errors import BackendError, InputError


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the result as JSON, and nothing else.")


def show(args: Namespace, result: dict[str, Any], as_text: Callable[[dict[str, Any]], str]) -> int:
    print(json.dumps(result, indent=2) if args.json else as_text(result))
    return 0


def run_command(command: Callable[[], int]) -> int:
    """Exit 2 on bad input and 130 on Ctrl-C, each with one message. A bug keeps its traceback."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = logging.StreamHandler()
    handler.setFormatter(_Format())
    log = logging.getLogger("veg_rl")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return command()
    except (InputError, BackendError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "Make room; the same command keeps what was finished."
        print(f"error: {error.strerror}. {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command again keeps the work that was finished.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
