"""The bubblewrap command and its filter of system calls, which define all that a program can see and do."""

import errno
import importlib.util
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from PIL import Image

from veg_rl.errors import InputError
from veg_rl.sandbox.guest import contract

INSTALL = "install bubblewrap 0.7 or later (apt install bubblewrap, or from conda-forge)"

_LIBRARIES = ("numpy", "PIL", "cv2", "autopep8", "pycodestyle", "matplotlib")
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_GUEST_PARENT = "/run/veg-rl"
_PYTHON = Path(sys.executable).resolve()
# The kernel's name for each machine's own calling convention, and its column below.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

_DENIED = {
    # Memory and time limits apply per process, and the limit on processes does not apply to root.
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    # Memory and disk that no limit would count.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "fallocate": (285, 47),
    # A network namespace does not confine every family of socket.
    "socket": (41, 198),
    "socketpair": (53, 199),
    "io_uring_setup": (425, 425),
    # New privileges, bubblewrap's own process, and the user's keyrings.
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _CONVENTION = 0, 4  # offsets in the kernel's `seccomp_data`
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_X32 = 0x40000000  # the x32 ABI repeats x86-64's system calls from this number up


class Bubblewrap:
    def __init__(self) -> None:
        if sys.platform != "linux" or platform.machine() not in MACHINES:
            raise InputError("a model's code runs only in bubblewrap, which needs Linux on x86-64 or ARM64")
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise InputError(f"a model's code runs only in a sandbox, and bwrap was not found: {INSTALL}")
        self._command = [bwrap, *_walls()]
        self._rules = _seccomp_rules(platform.machine())

    def run(self, photo: Image.Image, job: bytes, out: IO[bytes], log: IO[bytes], timeout: float) -> int:
        """The exit status. Raises `TimeoutExpired` once everything inside has been killed."""
        with TemporaryFile() as pixels, TemporaryFile() as rules:
            photo.save(pixels, "BMP")  # lossless and fast; readers detect the format from the content
            rules.write(self._rules)
            pixels.seek(0)
            rules.seek(0)
            command = [
                *self._command,
                *("--ro-bind-data", str(pixels.fileno()), contract.IMAGE_PATH),
                *("--remount-ro", "/"),
                *("--seccomp", str(rules.fileno())),
                *(str(_PYTHON), "-S", "-P", "-B", "-m", "guest"),
            ]
            files = (pixels.fileno(), rules.fileno())
            return subprocess.run(
                command, input=job, stdout=out, stderr=log, pass_fds=files, env={}, timeout=timeout
            ).returncode


def _walls() -> list[str]:
    """There is no /proc and no /dev. Through either, a program started by root could change the host."""
    prefix, packages = Path(sys.base_prefix).resolve(), _package_folders()
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    environment = {
        "PYTHONHOME": str(prefix),
        "PYTHONPATH": ":".join([_GUEST_PARENT, *packages]),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "LD_LIBRARY_PATH": str(prefix / "lib"),  # with no /proc, the loader cannot work out $ORIGIN
        "HOME": "/tmp",
        # Threads are refused, so no library may count on them.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "OPENCV_FOR_THREADS_NUM": "1",
    }
    walls = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session", "--die-with-parent"]
    walls += ["--hostname", "sandbox", "--chdir", "/tmp"]
    for folder, mib in (("/tmp", contract.TMP_MIB), (contract.OUTPUT_FOLDER, contract.FOLDER_MIB)):
        walls += ["--size", str(mib * 2**20), "--tmpfs", folder]
    for path in dict.fromkeys(map(str, (*_SYSTEM, prefix / "lib", standard, _PYTHON, *packages))):
        walls += ["--ro-bind-try", path, path]
    walls += ["--ro-bind", str(Path(contract.__file__).parent), f"{_GUEST_PARENT}/guest"]
    for name, value in environment.items():
        walls += ["--setenv", name, value]
    return walls


def _package_folders() -> list[str]:
    """The folders of the allowed libraries. `sys.path` would also expose the user's own projects."""
    folders = []
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise InputError(
                f"a model's code needs {name}, which is missing: "
                "install veg-rl's `thyme` extra (pip install '.[thyme]' in its folder)"
            )
        module = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        folders.append(str(module.parent.resolve()))
    return list(dict.fromkeys(folders))


def _seccomp_rules(machine: str) -> bytes:
    convention, column = MACHINES[machine]
    refuse = (_RETURN, 0, 0, _REFUSE)
    # Each step is: an operation, the steps to skip if it holds, those to skip if not, and an operand.
    steps = [(_LOAD, 0, 0, _CONVENTION), (_IF_EQUAL, 1, 0, convention), refuse]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for numbers in _DENIED.values():
        if (number := numbers[column]) is not None:
            steps += [(_IF_EQUAL, 0, 1, number), refuse]
    steps.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("=HBBI", *step) for step in steps)
