"""Each fault planted in a copy of the shipped kernels must fail the emulated suite, for its own reason."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = [pytest.mark.emulator, pytest.mark.xdist_group("mutants")]

ROOT = Path(__file__).resolve().parent.parent


class Mutant(NamedTuple):
    file: str
    pattern: str
    replacement: str
    test: str  # it passes on the shipped source
    report: str


MUTANTS = {
    "sm90_dropped_wait": Mutant(
        "src/ops/attention_forward/sm90_scores.cuh",
        r"fv_wgmma_wait<0>\(\);",
        "",
        "test_attention.py::test_head_counts[emulated_sm90_on_sm90-32-576]",
        "emulator: .*in flight|out is (off|not finite)",
    ),
    "sm90_head_offset_right_only_at_64": Mutant(
        "src/ops/attention_forward/sm90_scores.cuh",
        r"to->stride\[0\]",
        "64",
        "test_attention.py::test_head_counts[emulated_sm90_on_sm90-32-576]",
        "attention_forward wrote out of place",
    ),
    "sm90_partners_strip_lost": Mutant(
        "src/ops/attention_backward/sm90_shared_adds.cuh",
        r"\+= pair.x",
        "+= 0",
        "test_partners.py::test_common_keys[emulated_sm90_on_sm90-40-576-190-bfloat16]",
        "dkv is off",
    ),
    "sm80_dropped_wait": Mutant(
        "src/ops/attention_backward/sm80_dkv.cu",
        r"fv_copy_wait<.*>\(\);",
        "",
        "test_attention.py::test_head_counts[emulated_sm80_on_sm80-32-576]",
        "dkv is not finite",
    ),
    "sm80_head_offset_right_only_at_64": Mutant(
        "src/ops/attention_backward/sm80_dq.cu",
        r"a->lse\.stride\[0\]",
        "64",
        "test_attention.py::test_head_counts[emulated_sm80_on_sm89-32-576]",
        "dq is (off|not finite)",
    ),
    "sm90_row_of_no_tiles": Mutant(
        "src/ops/attention_forward/sm90_loads.cuh",
        r"walk = fv_walk_start\([^;]*;",
        r"\g<0> if (!walk.live) return;",
        "test_attention.py::test_empty_rows_among_others[emulated_sm90_on_sm90-16-576]",
        r"deadlock in block \d+:\s+threads 0-\d+ have exited\s+threads \d+-\d+ wait at src/\S+ for mbarrier",
    ),
}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """The sources, less the back ends that no mutant needs, configured for the emulator."""
    root = tmp_path_factory.mktemp("mutants")
    for folder in ("cmake", "examples", "include", "python", "src", "tests/emulator"):
        shutil.copytree(ROOT / folder, root / folder)
    shutil.copy(ROOT / "CMakeLists.txt", root)
    for kernel in root.glob("src/ops/*/*.cu"):
        if not kernel.parent.name.startswith("attention"):
            kernel.unlink()
    options = ["FOVEAL_CUDA=EMULATED", "FOVEAL_TESTS=OFF", "FOVEAL_PYTHON=ON"]
    options += [f"Python_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-B", "build", *(f"-D{option}" for option in options)], cwd=root, check=True)
    return root


@pytest.mark.parametrize("mutant", MUTANTS.values(), ids=MUTANTS)
def test_a_planted_fault_is_caught(copy, mutant):
    shipped = (ROOT / mutant.file).read_text()
    faulty, count = re.subn(mutant.pattern, mutant.replacement, shipped, count=1)
    assert count, f"{mutant.file} has changed: plant this fault another way"
    (copy / mutant.file).write_text(faulty)
    try:
        build = ["cmake", "--build", "build", "--target", "foveal_python", "--parallel", "2"]
        subprocess.run(build, cwd=copy, check=True)
    finally:
        (copy / mutant.file).write_text(shipped)

    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--tb=line", f"tests/{mutant.test}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(copy / "build/python")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout
    assert re.search(mutant.report, result.stdout), result.stdout
