"""Runs each `Execute` request in its own sandbox, and separates program errors from sandbox failures."""

import json
import math
import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from veg_rl.errors import InputError, brief
from veg_rl.files import check_writable
from veg_rl.images import Box, Photo, Size, View
from veg_rl.protocol import Execute, Failure, Output
from veg_rl.sandbox.bubblewrap import INSTALL, Bubblewrap
from veg_rl.sandbox.guest import contract

_LONGEST_LINE = 2**20
_DAMAGED = Output(error="the program interfered with the sandbox's report")
_OVERHEAD_SECONDS = 60.0  # to start Python and hand images back, on a slow disk
_SIGNALLED = 128  # bubblewrap exits with this plus the signal that ended the program


class _Image(BaseModel):
    size: tuple[int, int]
    box: tuple[int, int, int, int] | None


class _Report(BaseModel):
    printed: str = Field(max_length=contract.PRINTED_CHARACTERS)
    error: str | None = Field(max_length=contract.PRINTED_CHARACTERS)
    images: list[_Image]


def count_started(stream: IO[bytes]) -> int:
    """How many programs started. This first line is written even if the last program crashed."""
    return stream.readline(_LONGEST_LINE).count(contract.STARTED)


def read_output(stream: IO[bytes], size: Size, outputs: Path) -> Output:
    try:
        report = _Report.model_validate_json(stream.readline(_LONGEST_LINE))
    except ValidationError:
        return _DAMAGED
    if error := report.error or contract.fault_of([image.size for image in report.images]):
        return Output(printed=report.printed, error=error)
    images = []
    for image in report.images:
        length = 3 * image.size[0] * image.size[1]
        if len(pixels := stream.read(length)) < length:
            return _DAMAGED
        images.append((Image.frombytes("RGB", image.size, pixels), _within(image.box, size)))
    return Output(tuple((Photo.saved(image, outputs), box) for image, box in images), report.printed)


def _within(corners: tuple[int, int, int, int] | None, size: Size) -> Box | None:
    box = corners and Box(*corners)
    return box if box and 0 <= box.x1 < box.x2 <= size.width and 0 <= box.y1 < box.y2 <= size.height else None


class Sandbox:
    """`seconds` is CPU time, for each program. Returned images are saved under `outputs`."""

    def __init__(self, outputs: Path, *, seconds: float = 10, memory_mib: int = 2048) -> None:
        if not (0 < seconds < math.inf and memory_mib > 0):
            raise InputError(f"the sandbox's limits must be above 0, not {seconds} s and {memory_mib} MiB")
        check_writable(outputs)
        self._outputs, self._seconds, self._memory_mib = outputs, seconds, memory_mib
        self._bubblewrap = Bubblewrap()
        self._prove()
        self._workers = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="sandbox")

    def execute(self, requests: Sequence[Execute]) -> list[Output | Failure]:
        """Any number of threads may call this. Together they run one program per core."""
        return list(self._workers.map(self._serve, requests))

    def describe(self) -> dict[str, Any]:
        return {
            "name": "bubblewrap",
            "seconds": self._seconds,
            "memory_mib": self._memory_mib,
            "processes": 1,
            "folder_mib": contract.FOLDER_MIB,
            "tmp_mib": contract.TMP_MIB,
            "printed_characters": contract.PRINTED_CHARACTERS,
            "images": contract.IMAGES,
            "pixels": contract.PIXELS,
        }

    def _prove(self) -> None:
        try:
            request = Execute(Photo("", "", Size(1, 1)), ("print(cv2.imread(image_path).shape)",), seed=0)
            reply = self._run(Image.new("RGB", (1, 1)), request)
        except OSError as error:
            reply = Failure(f"bwrap: {brief(error)}")
        if reply.error is None:
            return
        if "bwrap:" in reply.error:
            advice = f"{INSTALL}, and allow it to make user namespaces"
        else:
            advice = f"check that opencv-python-headless imports, within {self._memory_mib} MiB of memory"
        raise InputError(f"a model's code runs only in a sandbox, and {reply.error}; {advice}")

    def _serve(self, request: Execute) -> Output | Failure:
        if not request.programs:
            return Failure("there is no program to run")
        photo = request.photo
        try:
            return self._run(View(photo, photo.box, request.notebook or photo.size).render(), request)
        except (InputError, OSError) as error:
            return Failure(f"the sandbox could not run a program: {brief(error)}")

    def _run(self, photo: Image.Image, request: Execute) -> Output | Failure:
        programs, size = request.programs, request.photo.size
        seconds = self._seconds * (contract.CELL_TIME if request.notebook else 1)
        job = {
            "programs": programs,
            "raised": request.raised,
            "notebook": request.notebook is not None,
            "size": size,
            "seed": request.seed,
            "seconds": seconds,
            "memory_mib": self._memory_mib,
        }
        # The guest's timers normally fire first. This timeout catches a program that disables them.
        timeout = len(programs) * seconds * contract.PATIENCE + _OVERHEAD_SECONDS
        with TemporaryFile() as out, TemporaryFile() as log:
            try:
                status = self._bubblewrap.run(photo, json.dumps(job).encode(), out, log, timeout)
            except subprocess.TimeoutExpired:
                status = _SIGNALLED + signal.SIGALRM
            out.seek(0)
            started = count_started(out)
            if not started:
                return Failure(f"the sandbox did not start ({_last_line(log) or f'status {status}'})")
            if status < 0 or status == _SIGNALLED + signal.SIGKILL:  # Ctrl-C, or the host ran out of memory
                return Failure("the sandbox was killed from outside")
            output = _stopped(status, seconds) if status else read_output(out, size, self._outputs)
        if started < len(programs):
            return Failure(f"program {started} succeeded earlier, but failed when replayed: {output.error}")
        return output


def _stopped(status: int, seconds: float) -> Output:
    if status - _SIGNALLED in (signal.SIGPROF, signal.SIGALRM):
        return Output(error=f"the program ran for more than {seconds:g} seconds")
    return Output(error=f"the program crashed, with status {status}")


def _last_line(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read(2**16).decode(errors="replace").strip().rpartition("\n")[2]
