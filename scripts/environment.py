"""Prints the path of a Python that has the given packages, each NAME or NAME==VERSION.

That is this interpreter if it has them all. Otherwise it is .venv, which sees this interpreter's packages and
adds the missing ones, so that an installed PyTorch is used and nothing is installed outside the checkout.
"""

import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path


def installed(requirement: str, folders: list[str]) -> bool:
    name, _, version = requirement.partition("==")
    found = next(iter(metadata.distributions(name=name, path=folders)), None)
    return found is not None and version in ("", found.version)


def python_with(requirements: list[str]) -> Path:
    if all(installed(requirement, sys.path) for requirement in requirements):
        return Path(sys.executable)

    root = Path(__file__).resolve().parent.parent / ".venv"
    python = root / "bin" / "python"
    packages = root / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    if Path(sys.prefix) != root:
        # --system-site-packages would miss them if this interpreter is itself in a virtual environment.
        link = packages / "outer.pth"
        outer = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
        listing = "".join(f"{folder}\n" for folder in outer)
        if not link.exists() or link.read_text() != listing:
            venv.create(root, clear=True, symlinks=True, with_pip=True)
            link.write_text(listing)

    missing = [r for r in requirements if not installed(r, [str(packages), *sys.path])]
    if missing:
        subprocess.run([python, "-m", "pip", "install", *missing], stdout=sys.stderr, check=True)
    return python


if __name__ == "__main__":
    print(python_with(sys.argv[1:]))
