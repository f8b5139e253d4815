import os
import zlib
from functools import cache

import pytest
import torch

import backends

pytest.register_assert_rewrite("calls", "compare")
from calls import Library  # noqa: E402

MARKERS = {
    "small": "small enough to run on the emulated GPU back ends too",
    "sanitize": "one of the few cases that run under compute-sanitizer",
    "emulator": "a test of the emulator itself",
    "card": "needs a real GPU",
    "gpu": "uses a real GPU (set automatically)",
    "xdist_group": "pytest-xdist runs these in one worker",
}

available_backends = cache(backends.available)


def pytest_addoption(parser):
    parser.addoption("--soak-calls", type=int, default=200, help="random calls for each back end in the soak")
    parser.addoption("--soak-seed", type=int, default=0)
    parser.addoption("--schedule", type=int, default=0, help="varies every emulated test's order of events")
    parser.addoption(
        "--bare-buffers",
        action="store_true",
        help="no guard bytes or junk, which hide faults from compute-sanitizer; references on the CPU",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))


def pytest_report_header():
    return f"back ends: {', '.join(backend.id for backend in available_backends())}"


def _parametrize(metafunc, name, choices):
    """`choices` holds (value, id, device). A test marked `card` gets the GPU's alone."""
    if metafunc.definition.get_closest_marker("card"):
        choices = [choice for choice in choices if choice[2] == "cuda"]
    params = [
        pytest.param(value, id=label, marks=[pytest.mark.gpu] if device == "cuda" else [])
        for value, label, device in choices
    ]
    no_gpu = pytest.param(None, id="gpu", marks=pytest.mark.skip(reason="needs a GPU"))
    metafunc.parametrize(name, params or [no_gpu], indirect=name == "backend")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        _parametrize(metafunc, "backend", [(b, b.id, b.device) for b in available_backends()])
    elif "device" in metafunc.fixturenames:
        devices = sorted({backend.device for backend in available_backends()})
        _parametrize(metafunc, "device", [(device,) * 3 for device in devices])


def _suits_the_library(item):
    """The emulated library runs its own tests and the kernels' small ones. The real one runs all others."""
    own = item.get_closest_marker("emulator")
    if not backends.EMULATED:
        return not own
    return own or ("backend" in item.fixturenames and item.get_closest_marker("small"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("card") and not item.get_closest_marker("gpu"):
        pytest.skip("sized for a GPU")


def pytest_collection_modifyitems(items):
    items[:] = filter(_suits_the_library, items)


@pytest.fixture(autouse=True)
def _default_state(monkeypatch):
    monkeypatch.delenv("FOVEAL_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch, _default_state):
    """Each back end in turn, forced for the length of the test."""
    monkeypatch.setenv("FOVEAL_BACKEND", request.param.name)
    if request.param.emulated:
        seed = zlib.crc32(request.node.name.encode()) % 60_000 + request.config.getoption("--schedule")
        monkeypatch.setenv("FOVEAL_EMULATOR_SEED", str(seed))
    return request.param


@pytest.fixture
def lib(backend, request):
    """The C operators on each back end, with guarded buffers."""
    return Library(backend, bare=request.config.getoption("--bare-buffers"))


@pytest.fixture
def deterministic_mode():
    """torch.use_deterministic_algorithms, undone after the test."""
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)
