"""Runs the GPU tests marked `sanitize` under each of compute-sanitizer's tools, side by side.

Arguments go to pytest. With --bare-buffers each buffer is an allocation of its own, filled by copies, and
references run on the CPU, so the tools see exact bounds and foveal's kernels alone.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


def run(tool: str) -> bool:
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=10"]
    sanitizer += ["--show-backtrace=device"]
    # PyTorch's kernels are all in its namespace `at`.
    sanitizer += ["--kernel-name-exclude", "kns=_ZN2at"]
    if tool in ("racecheck", "synccheck"):
        sanitizer += ["--kernel-name-exclude", "kns=add_records"]  # see docs/testing.md
    if tool == "racecheck":
        # It takes even a minimal hand-over by barrier.arrive for a race. A kernel that it skips must have
        # no cluster barrier, or it crashes.
        sanitizer += ["--kernel-name-exclude", "regex=attention_backward_sm90.*Lb1EEv"]
    tests = [sys.executable, "-m", "pytest", "-qx", "-m", "sanitize and gpu", "--bare-buffers", *sys.argv[1:]]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "2"}
    done = subprocess.run([*sanitizer, *tests], env=environment, capture_output=True, text=True, check=False)
    print(f"---- {tool}: {'failed' if done.returncode else 'clean'}\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> int:
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run, TOOLS))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
