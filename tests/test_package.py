"""The package as users get it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import foveal

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd=None, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_only_foveals_own_symbols_are_exported():
    """So that another library with similar kernels, or its own CUDA runtime, can share the process."""
    binaries = sorted(Path(foveal.__file__).parent.glob("*.so*"))
    assert len(binaries) >= 2
    for binary in binaries:
        names = [line.split()[-1] for line in run("nm", "-D", "--defined-only", binary).splitlines()]
        assert names
        assert [name for name in names if not name.startswith(("fv_", "PyInit_"))] == []
        assert not any(
            name in run("readelf", "-d", binary) for name in ("libtorch", "libc10", "libcuda", "libpython")
        )


def test_the_command_lists_the_back_ends():
    lines = run(sys.executable, "-m", "foveal").splitlines()
    assert lines[0].startswith(f"foveal {foveal.__version__}")
    assert lines[1].endswith("back ends: cpu")


def test_a_wheel_built_from_the_sdist_installs_and_runs(tmp_path):
    for module in ("build", "scikit_build_core"):
        pytest.importorskip(module, reason="needed to build a wheel without a network")
    build = [sys.executable, "-m", "build", "--no-isolation", "--config-setting=cmake.define.FOVEAL_CUDA=OFF"]
    run(*build, "--outdir", tmp_path, ROOT, CMAKE_ARGS="")  # which would override the setting
    (wheel,) = tmp_path.glob("foveal-*-cp310-abi3-*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert {path.name for path in site.iterdir()} == {"foveal", f"foveal-{foveal.__version__}.dist-info"}

    program = (
        "import foveal, torch; print(foveal.__file__, foveal.topk(torch.tensor([[1., 3, 2]]), 2)[0].tolist())"
    )
    printed = run(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
    assert printed == f"{site}/foveal/__init__.py [[1, 2]]\n"
