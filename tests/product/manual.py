"""Extract and run the tested code blocks of a documentation page."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# These need nothing but the installed package. The other pages may use a clone's examples and scripts.
_GUIDES = "first-image", "quick-training", "reproducing", "generating", "other-pipelines", "changing-the-method", "code"
GUIDES = [ROOT / f"docs/{name}.md" for name in _GUIDES]


def extract_examples(page):
    return re.findall(r"^```(bash|python) test\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, scripts_directory, working_directory):
    """Run the examples of `page` in `working_directory`, with the executables in `scripts_directory`."""
    blocks = extract_examples(page)
    assert blocks
    environment = os.environ | {"PATH": f"{scripts_directory}{os.pathsep}{os.environ['PATH']}"}
    commands, session = ("".join(code for kind, code in blocks if kind == language) for language in ("bash", "python"))
    # A page's Python blocks share one interpreter, and may use the output of its commands.
    for command in ["bash", "-euo", "pipefail", "-c", commands], [scripts_directory / "python", "-c", session]:
        result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        assert "leaked" not in result.stderr  # what Triton prints if Python skips its last garbage collection
