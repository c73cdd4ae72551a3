"""Identify the code that a run was trained with."""

import hashlib
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_DISTRIBUTIONS = ("poseadapter", "torch", "diffusers", "transformers")


def get_code_version(package: Path = PACKAGE_DIRECTORY) -> dict[str, str]:
    """Return the installed library versions, the commit of a checkout, and a hash of the source in `package`."""
    version, source_hash = {}, hashlib.sha256()
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):  # a checkout runs without being installed
            version[name] = metadata.version(name)
    if (package.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(package), "describe", "--always", "--dirty", "--abbrev=12"]
            version["commit"] = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    for path in sorted(package.rglob("[!.]*.py")):
        source_hash.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return version | {"source": source_hash.hexdigest()[:16]}
