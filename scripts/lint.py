"""Runs clang-format, ruff, mypy and clang-tidy over the repository. With --format, formats it instead."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = "build/lint"
UNITS = ("*.c", "*.cpp", "*.cu")
HEADERS = ("*.h", "*.cuh")


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def sources(*patterns: str) -> list[str]:
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *patterns)
    return [name for name in listed.split("\0") if Path(name).is_file()]


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode:
        print(result.stdout, flush=True)
    return result.returncode == 0


def tidy_commands() -> list[list[str]]:
    """The emulated build covers all code but the PTX layer, which gets one pass as CUDA."""
    options = ["FOVEAL_CUDA=EMULATED", "FOVEAL_PYTHON=ON", f"Python_EXECUTABLE={sys.executable}"]
    options += ["CMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    output_of("cmake", "-S", ".", "-B", BUILD, *(f"-D{option}" for option in options))
    # clang-tidy lacks these headers. It can read the compiler's, but not the intrinsics that lie beside them.
    compiler_headers = Path(output_of("cc", "-print-file-name=include").strip())
    shutil.copy(compiler_headers / "omp.h", BUILD)
    shutil.copytree(compiler_headers / "sanitizer", f"{BUILD}/sanitizer", dirs_exist_ok=True)
    extra = [f"-idirafter{ROOT / BUILD}", "-D__malloc__(...)=__malloc__", "-Wno-unknown-warning-option"]
    tidy = ["clang-tidy", "--quiet", "-p", BUILD, *(f"--extra-arg={flag}" for flag in extra)]
    as_cuda = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-Wno-unknown-cuda-version"]
    as_cuda += ["-Iinclude", "-Isrc", "-DFOVEAL_SM90=1", *(f"-include{h}" for h in sources("src/gpu/ptx"))]
    # These two cannot read asm statements: any two look alike to one, and operands are no expressions.
    checks = "--checks=-bugprone-branch-clone,-bugprone-macro-parentheses"
    ptx_layer = ["clang-tidy", "--quiet", checks, "src/gpu/copy.cu", "--", *as_cuda]
    return [ptx_layer, *([*tidy, unit] for unit in sources(*UNITS))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="store_true")
    formatting = parser.parse_args().format
    os.chdir(ROOT)
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    ruff, c_files = [sys.executable, "-m", "ruff"], sources(*UNITS, *HEADERS)
    if formatting:
        return int(not (passes(["clang-format", "-i", *c_files]) and passes([*ruff, "format"])))

    commands = [
        ["clang-format", "--dry-run", "--Werror", *c_files],
        [*ruff, "format", "--check"],
        [*ruff, "check"],
        [sys.executable, "-m", "mypy"],
        *tidy_commands(),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, commands)).count(False)
    print(f"lint: {len(commands) - failures} of {len(commands)} checks passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
