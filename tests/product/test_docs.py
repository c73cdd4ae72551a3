"""Run the manual's examples, and check its links and search terms."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.product.manual import GUIDES, ROOT, extract_examples, run_examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("path", [p for p in PAGES if extract_examples(p) and p not in GUIDES], ids=lambda p: p.name)
def test_examples_run(path, tmp_path):
    for directory in "examples", "scripts":
        shutil.copytree(ROOT / directory, tmp_path / directory)
    run_examples(path, Path(sys.executable).parent, tmp_path)


def read_prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of `path`."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("[bc]*/README.md")], ids=lambda p: p.name)
def test_relative_links_and_anchors_resolve(path):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(path)):
        file = path.parent / target if target else path
        if not file.exists() or (anchor and anchor not in list_anchors(file)):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def test_demo_samples_every_example_layout(cli, tmp_path):
    examples = sorted(ROOT.glob("examples/*.json"))
    assert len(cli("sample", *examples, "--steps", 1, "--out", tmp_path).stdout.split()) == len(examples) > 0


@pytest.mark.parametrize(
    ("page", "words"),
    {
        "layouts": ["bounding box", "yaw", "elevation"],
        "sampling": ["cfg", "classifier-free", "inference", "text-to-image", "vram"],
        "training": ["learning rate", "ddp", "vram", "vae"],
        "other-pipelines": ["inpainting", "img2img", "controlnet"],
    }.items(),
)
def test_pages_contain_standard_search_terms(page, words):
    text = " ".join((ROOT / f"docs/{page}.md").read_text().lower().split())
    assert [word for word in words if word not in text] == []
