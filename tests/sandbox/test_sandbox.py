"""Real programs in real bubblewrap. All that they try to reach is made by the test."""

import ast
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from veg_rl.errors import InputError
from veg_rl.images import Box, Photo, Size, View
from veg_rl.protocol import Execute, Failure, Output
from veg_rl.sandbox import Sandbox, host
from veg_rl.sandbox.guest.instrumenting import TRACKER, instrumented
from veg_rl.sandbox.guest.regions import Regions
from veg_rl.sandbox.guest.repairs import fit, repair
from veg_rl.sandbox.guest.tracking import Tracker
from veg_rl.sandbox.host import read_output

PIXELS = np.random.default_rng(0).integers(0, 256, (300, 400, 3), dtype=np.uint8)
SAVE = "Image.new('RGB', ({}, {})).save(temp_output_dir + '{}')\n".format


@pytest.fixture(scope="module")
def bubblewrap():
    """Asks bubblewrap itself, so that a fault of ours cannot turn into a skip."""
    probe = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--size", "4096", "--tmpfs", "/tmp", "true"]
    found = subprocess.run(probe, capture_output=True, text=True) if shutil.which("bwrap") else None
    if found is None or found.returncode:
        give_up = pytest.fail if os.environ.get("VEG_RL_REQUIRE_SANDBOX") else pytest.skip
        give_up(f"bubblewrap cannot run here: {found.stderr.strip() if found else 'it is not installed'}")


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "photo.png"
    Image.fromarray(PIXELS).save(path)
    return Photo.open(path)


@pytest.fixture(scope="module")
def sandbox(bubblewrap, tmp_path_factory):
    return Sandbox(tmp_path_factory.mktemp("outputs"), seconds=2, memory_mib=1024)


@pytest.fixture
def run(sandbox, photo):
    return lambda *programs, seed=0: sandbox.execute([Execute(photo, programs, seed)])[0]


@pytest.fixture
def stopped(sandbox, photo):
    """The error of a program that must fail, and must leave the next one unharmed."""

    def error(program):
        bad, good = sandbox.execute([Execute(photo, (source,), 0) for source in (program, "print(6 * 7)")])
        assert good == Output(printed="42")
        assert isinstance(bad, Output) and bad.error and not bad.images
        return bad.error

    return error


def pixels_of(photo):
    return np.asarray(View(photo, photo.box, photo.size).render())


# Containment


def test_a_program_cannot_reach_the_tests_listener(stopped):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        assert "PermissionError" in stopped(f"import socket\nsocket.create_connection({address})\nprint(1)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        socket.create_connection(address).close()  # it was there to be reached


def test_a_program_cannot_write_outside_its_folder(stopped, photo, tmp_path):
    assert "FileNotFoundError" in stopped(f"print(open('{tmp_path}/escaped', 'w').write('x'))")
    assert "Read-only" in stopped("print(open(image_path, 'w').write('x'))")
    assert "Read-only" in stopped("print(open('/mnt/data/beside.txt', 'w').write('x'))")
    assert not list(tmp_path.iterdir())
    assert Photo.open(photo.path) == photo


def test_a_program_sees_nothing_of_the_host_but_its_libraries(run, photo, monkeypatch):
    monkeypatch.setenv("VEG_RL_TEST_MARK", "set")
    hidden = [photo.path, __file__, host.__file__, "/proc", "/dev"]
    output = run(
        f"print(os.environ.get('VEG_RL_TEST_MARK'), [p for p in {hidden} if os.path.exists(p)],"
        " bool(os.statvfs(np.__file__).f_flag & os.ST_RDONLY))"
    )
    assert output == Output(printed="None [] True")


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("while True: pass", "more than 2 seconds"),
        ("kept = bytearray(2**30)", "more than 1024 MiB"),
        ("kept = []\nwhile True: kept.append(bytes(2**20))", "more than 1024 MiB"),
        ("import resource as r\nr.setrlimit(r.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("os.fork()", "PermissionError"),
        ("os.memfd_create('uncounted')", "PermissionError"),
        ("open('/tmp/big', 'wb').write(bytes(17 * 2**20))", "No space"),
        ("for n in 'abc': open(temp_output_dir + n, 'wb').write(bytes(10**8))", "No space"),
        ("os.abort()", "crashed"),
    ],
)
def test_a_program_that_takes_too_much_is_stopped(stopped, program, cause):
    assert cause in stopped(program)


@pytest.mark.parametrize("first", ["", "import signal\nsignal.setitimer(signal.ITIMER_REAL, 0)\n"])
def test_a_program_that_waits_is_stopped_even_without_its_timer(
    bubblewrap, photo, tmp_path, monkeypatch, first
):
    sandbox = Sandbox(tmp_path, seconds=0.2)
    monkeypatch.setattr(host, "_OVERHEAD_SECONDS", 5 if first else 3600)
    (output,) = sandbox.execute([Execute(photo, (first + "time.sleep(20)\nprint('woke')",), 0)])
    assert output == Output(error="the program ran for more than 0.2 seconds")


def test_a_program_dies_with_its_parent(bubblewrap, photo, tmp_path):
    script = (
        "from pathlib import Path; from veg_rl.sandbox.host import *; from veg_rl.images import Photo\n"
        f"sandbox = Sandbox(Path('{tmp_path}'), seconds=60); print(flush=True)\n"
        f"sandbox.execute([Execute(Photo.open('{photo.path}'), ('time.sleep(120)',), 0)])"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        inside = []
        while parent.poll() is None and not any(child.name().startswith("python") for child in inside[2:]):
            time.sleep(0.05)
            inside = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(inside) == 3  # bubblewrap outside, bubblewrap inside, and the program
    assert psutil.wait_procs(inside, timeout=30)[1] == []


def test_printing_is_cut_short(run):
    assert run("for _ in range(1000): print('x' * 9999)") == Output(printed="x" * 8000)


def test_without_a_working_sandbox_it_refuses(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="bubblewrap"):
        Sandbox(tmp_path / "outputs")


def test_the_refusal_names_the_cause(bubblewrap, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="within 40 MiB"):
        Sandbox(tmp_path, memory_mib=40)
    with pytest.raises(InputError, match="above 0"):
        Sandbox(tmp_path, seconds=0)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces for you' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"no namespaces for you.*install bubblewrap"):
        Sandbox(tmp_path)


# What goes in and what comes out


def test_a_typical_program_returns_its_crop_and_the_box_as_repaired(bubblewrap, photo, tmp_path):
    program = """import uuid
        image_path = "/home/someone/photo.jpg"
        image = cv.imread(image_path)
        x1, y1, x2, y2 = 380, 20, 450, 120
        processed_path = f"/mnt/data/temp_processed_images/zoom/{uuid.uuid4()}.png"
        cv2.imwrite(processed_path, image[y1:y2, x1:x2])
        print(processed_path)"""
    sandbox = Sandbox(tmp_path / "outputs")
    assert sandbox.execute([Execute(photo, ("print(f'{1 / 3:.2f}')",), 0)]) == [Output(printed="0.33333333")]
    assert not (tmp_path / "outputs").exists()
    first, second = sandbox.execute([Execute(photo, (program,), seed) for seed in (0, 1)])
    ((made, box),) = first.images
    assert box == Box(336, 20, 400, 120)
    assert np.array_equal(pixels_of(made), PIXELS[20:120, 336:400])
    assert first.printed != second.printed and first.images == second.images
    assert list((tmp_path / "outputs").iterdir()) == [Path(made.path).with_name(f"{made.digest}.png")]
    assert json.loads(json.dumps(sandbox.describe())).items() >= {"seconds": 10, "memory_mib": 2048}.items()


def test_a_program_gets_the_pixels_that_the_model_saw(sandbox, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(tmp_path / "turned.jpg", exif=exif)
    photo = Photo.open(tmp_path / "turned.jpg")
    program = (
        "a, b = temp_output_dir + 'a.png', temp_output_dir + 'b.png'\n"
        "cv2.imwrite(a, cv2.imread(image_path)); Image.open(image_path).save(b); print(a, b)"
    )
    (output,) = sandbox.execute([Execute(photo, (program,), 0)])
    assert [box for _, box in output.images] == [Box(0, 0, 300, 400)] * 2
    assert all(np.array_equal(pixels_of(made), pixels_of(photo)) for made, _ in output.images)


def test_state_and_random_names_survive_a_replay_in_any_thread(run):
    first = (
        "import uuid, tempfile\nprint(drawn := (random.random(), np.random.rand(), uuid.uuid4(),"
        " np.random.default_rng().random(), tempfile.mkdtemp(), hash('a')))"
    )
    with ThreadPoolExecutor(3) as threads:
        once, again = threads.submit(run, first), threads.submit(run, first, "print(drawn)")
        other = threads.submit(run, first, seed=2**63 - 1)
    assert once.result() == again.result() != other.result()
    assert once.result().error is other.result().error is None


def test_our_own_trouble_is_a_failure(sandbox, photo, run):
    (reply,) = sandbox.execute([Execute(replace(photo, path="/no/such.png"), ("print(1)",), 0)])
    assert isinstance(reply, Failure) and "/no/such.png" in reply.error
    replayed = run("1 / 0", "print(1)")
    assert isinstance(replayed, Failure) and "replayed" in replayed.error
    assert run("print(1)", "print(2)\n1 / 0") == Output((), "2", "ZeroDivisionError: division by zero")


def test_outputs_are_found_in_upstreams_order(run):
    def widths(*programs):
        return [made.size.width for made, _ in run(*programs).images]

    two = SAVE(10, 10, "a.png") + SAVE(20, 20, "b.jpg")
    both = (
        two + "processed_path = temp_output_dir + 'b.jpg'\nprint(temp_output_dir + 'a.png', processed_path)"
    )
    assert widths(both) == [20, 10]
    assert widths(both, "print('Saved to', repr(temp_output_dir + 'a.png'))") == [10]
    assert widths(two + "print('wrote a.png and b.jpg')") == [10, 20]
    assert run(two + "print('wrote a.png')") == Output(printed="wrote a.png")


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("x = 1", "printed nothing"),
        ("print('/mnt/data/temp_processed_images/never.png')", "no image"),
        ("os.symlink(image_path, processed_path := temp_output_dir + 'a.png')", "no image"),
        ("open(processed_path := temp_output_dir + 'a.png', 'w').close()", "cannot be read"),
        (SAVE(402, 2, "a.png") + "print('a.png')", "402x2"),
        ("Image.new('1', (9000, 9000)).save(processed_path := temp_output_dir + 'a.png')", "pixels"),
        ("print('\\ud800'); raise ValueError('\\ud800')", "ValueError"),
        ("x = (", "SyntaxError"),
    ],
)
def test_an_unusable_result_is_the_programs_error(run, program, cause):
    output = run(program)
    assert isinstance(output, Output) and not output.images and cause in output.error


def test_the_host_checks_the_report_again(tmp_path):
    def read(size, box, pixels):
        report = json.dumps({"printed": "", "error": None, "images": [{"size": size, "box": box}]})
        return read_output(io.BytesIO(report.encode() + b"\n" + pixels), Size(10, 10), tmp_path)

    assert "pixels" in read([10**6, 10**6], None, b"").error
    assert "thin" in read([-2, -2], None, bytes(12)).error
    assert "interfered" in read([2, 2], None, bytes(11)).error
    assert "interfered" in read("large", None, b"").error
    boxes = [
        read([2, 2], box, bytes(12)).images[0][1] for box in ([0, 0, 10, 10], [0, 0, 11, 10], [5, 5, 5, 6])
    ]
    assert boxes == [Box(0, 0, 10, 10), None, None]


# Repairs


@pytest.mark.parametrize(
    ("written", "run"),
    [
        ("box = (200, 150, 100, 50)", "box = (100, 50, 200, 150)"),
        ("left, up, right, down = 10, 290, 20, 295", "left, up, right, down = 10, 236, 74, 300"),
        ("coords = (500, 400, 600, 500)", "coords = (336, 236, 400, 300)"),
        ("bbox = (10.5, 10, 110.5, 110)", None),
        ("box = (-5, 0, 10, 10)", None),
        ("box = [0, 0, 10, 10]", None),
        ("a, b, c, d = 1, 2, 3, 4", None),
        ("crop = image[0:10, 0:10]", None),
        ("cv3.imread(CV.FLAG)", "cv2.imread(cv2.FLAG)"),
        ("a = 1\nb = 2\n   c = 3", "a = 1\nb = 2\nc = 3"),
        ("a = 1\n    if a:\n        b = 2", "a = 1\nif a:\n    b = 2"),
        ("for a in b:\n    c = 1\n      d = 2", "for a in b:\n    c = 1\n    d = 2"),
    ],
)
def test_repairs(written, run):
    assert ast.dump(repair(written, (400, 300))) == ast.dump(ast.parse(run or written))


@given(st.integers(0, 600), st.integers(0, 600), st.integers(1, 500))
def test_a_fitted_side_is_inside_wide_enough_and_keeps_what_was_asked(a, b, length):
    low, high = fit(a, b, length)
    assert 0 <= low <= min(a, b) and min(max(a, b), length) <= high <= length
    assert high - low == min(length, max(64, min(max(a, b), length) - min(a, b)))


# Regions


def tracked(photo, source):
    """Runs the test's own code through the tracker, in this process. Returns `out` and its box."""
    regions = Regions(photo.path, photo.size)
    names = {TRACKER: Tracker(regions), "path": photo.path, "saved": photo.path + ".saved.png"}
    prelude = (
        "import cv2, numpy as np\nfrom PIL import Image, ImageDraw, ImageEnhance, ImageOps\n"
        "a, p = cv2.imread(path), Image.open(path)\nc = a[20:120, 50:250]\n"
    )
    exec(compile(instrumented(ast.parse(prelude + source)), "<test>", "exec"), names)
    region = regions.of(names["out"])
    return names["out"], region and region.box()


C = (50, 20, 250, 120)  # the box of `c`


@pytest.mark.parametrize(
    ("source", "box"),
    [
        ("out = c", C),
        ("out = a[-100:, 350:9999]", (350, 200, 400, 300)),
        ("out = a[10:30][:, 5:25, ::-1].copy()", (5, 10, 25, 30)),
        ("out = c[..., 0][..., 10:20]", (60, 20, 70, 120)),
        ("out = cv2.resize(c, (800, 200))[50:100, 400:600]", (150, 45, 200, 70)),
        ("out = cv2.resize(c, None, fx=3, fy=3)[1:10, 4:30]", (51, 20, 60, 24)),
        ("out = cv2.createCLAHE().apply(cv2.cvtColor(c, cv2.COLOR_BGR2GRAY))", C),
        ("out = np.clip(c * 1.5 + 10, 0, 255).astype(np.uint8)", C),
        ("out = cv2.addWeighted(c, 2, cv2.GaussianBlur(c, (5, 5), 0), -1, 0)", C),
        ("out = cv2.threshold(cv2.filter2D(c, -1, np.ones((3, 3))), 9, 255, 0)[1]", C),
        ("l, m, n = cv2.split(c); out = cv2.merge([cv2.equalizeHist(l), m, n])", C),
        ("out = c.copy(); out[:, :, 0] = cv2.equalizeHist(out[:, :, 0])", C),
        ("a[200:, :] = 0; out = c", C),
        (
            "out = p.crop((100, 100, 300, 200)).resize((400, 400)).crop((0, 200, 100, 400))",
            (100, 150, 150, 200),
        ),
        ("out = ImageEnhance.Contrast(p.crop((9.6, 0, 50, 60)).convert('L')).enhance(2)", (10, 0, 50, 60)),
        ("p.thumbnail((200, 200)); out = np.array(p)[10:20, 30:40]", (60, 20, 80, 40)),
        ("out = ImageOps.autocontrast(Image.fromarray(c)).crop((0, 0, 10, 10))", (50, 20, 60, 30)),
        ("cv2.imwrite(saved, c); out = Image.open(saved).crop((5, 5, 15, 15))", (55, 25, 65, 35)),
        ("out = a[::-1][:50]", None),
        ("out = a[::2, ::2]", None),
        ("out = a[[5, 1, 9]]", None),
        ("out = a[:100, :100, 0].T[:10]", None),
        ("out = cv2.flip(a, 1)[:50, :50]", None),
        ("out = p.rotate(180).crop((0, 0, 50, 50))", None),
        ("out = np.hstack([c, c])", None),
        ("out = np.zeros_like(c)", None),
        ("out = c + a[:100, :200]", None),
        ("out = cv2.merge([c[..., 0], c[..., 1], a[:100, :200, 2]])", None),
        ("c[:] = a[150:250, :200]; out = c", None),
        ("np.copyto(a, a[::-1].copy()); out = cv2.resize(c, (9, 9))", None),
        ("out = c.copy(); out[:] = c[::-1]", None),
        ("cv2.rectangle(a, (60, 30), (90, 90), (0, 0, 0), 2); out = c", None),
        ("p.paste(p.crop((200, 200, 250, 250))); out = p.crop((0, 0, 50, 50))", None),
        ("out = p.crop((350, 0, 450, 100))", None),
        ("out = p.resize((50, 50), box=(0, 0, 100, 100))", None),
        (
            "cv2.imwrite(saved, c); Image.Image.save(p.resize((200, 100)), saved); out = Image.open(saved)",
            None,
        ),
    ],
)
def test_regions_against_boxes_worked_by_hand(photo, source, box):
    assert tracked(photo, source)[1] == box


ends = st.none() | st.integers(-450, 450)


@given(st.lists(st.tuples(ends, ends, ends, ends, st.booleans()), min_size=1, max_size=3))
def test_a_tracked_box_holds_exactly_the_pixels_returned(photo, cuts):
    source, expected = "out = np.array(p)\n", PIXELS
    for y1, y2, x1, x2, through_pillow in cuts:
        if expected[y1:y2, x1:x2].size:
            expected = expected[y1:y2, x1:x2]
            source += (
                f"out = out[{y1}:{y2}, {x1}:{x2}]\n"
                + "out = np.array(Image.fromarray(out))\n" * through_pillow
            )
    out, (x1, y1, x2, y2) = tracked(photo, source)
    assert np.array_equal(out, expected) and np.array_equal(PIXELS[y1:y2, x1:x2], expected)


def test_a_later_program_can_zoom_into_an_earlier_output(run):
    first = """
name = f"{temp_output_dir}{random.randint(0, 10**9)}.jpg"
cv2.imwrite(name, cv2.resize(cv2.imread(image_path)[100:200, 200:400], None, fx=2, fy=2))
print(name)"""
    earlier = run(first)
    second = f"""
with Image.open("{earlier.printed}") as zoomed:
    zoomed.crop((100, 50, 300, 150)).save(temp_output_dir + "inner.png")
    zoomed.rotate(10).save(temp_output_dir + "turned.png")
print(temp_output_dir + "inner.png", temp_output_dir + "turned.png")"""
    assert [box for _, box in earlier.images] == [Box(200, 100, 400, 200)]
    assert [box for _, box in run(first, second).images] == [Box(250, 125, 350, 175), None]


def test_watching_changes_no_result(run):
    program = """
image = cv2.imread(image_path)
class Twice(list):
    def __getitem__(self, i): return 2 * super().__getitem__(i)
def local(x): return sorted(locals())
image[0:2, 0:2] = 7; image[0:2, 0:2] += 1
match 1 + 2j:
    case 1 + 2j: print(type(image).__name__, image[1, 1], Twice([4])[0], local(1), f"{image.shape[0] / 2}")"""
    assert run(program) == Output(printed="ndarray [8 8 8] 8 ['x'] 150.0")
