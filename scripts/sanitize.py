"""Runs the GPU tests marked `sanitize` under each of compute-sanitizer's tools, side by side.

Arguments go to pytest. With --bare-buffers each buffer is an allocation of its own, filled by copies, and
references run on the CPU, so the tools see exact bounds and foveal's kernels alone.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


def run(tool: str) -> subprocess.CompletedProcess[str]:
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=10"]
    # PyTorch's kernels are all in its namespace `at`.
    sanitizer += ["--kernel-name-exclude", "kns=_ZN2at"]
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "sanitize and gpu", "--bare-buffers", *sys.argv[1:]]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "2"}
    return subprocess.run([*sanitizer, *tests], env=environment, capture_output=True, text=True, check=False)


def main() -> int:
    with ThreadPoolExecutor() as pool:
        results = dict(zip(TOOLS, pool.map(run, TOOLS), strict=True))
    for tool, result in results.items():
        print(f"---- {tool}: {'failed' if result.returncode else 'clean'}\n{result.stdout}{result.stderr}")
    return int(any(result.returncode for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
