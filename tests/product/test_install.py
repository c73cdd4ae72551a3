"""The installed package, run from an empty directory, with or without its extras."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from typing import get_args

import pytest
from packaging.requirements import Requirement
from PIL import Image

from poseadapter.rendering.exports import ExportFormat
from tests.product.manual import GUIDES, ROOT, run_examples

pytestmark = pytest.mark.slow


def run_command(*command, cwd):
    result = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0 and "nanobind: leaked" not in result.stderr, result.stderr[-3000:]
    return result.stdout.strip()


def link_required_packages(directory):
    """Link into `directory` the installed distributions that the package requires without extras."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, visited, paths = [(text, "") for text in requirements], set(), set()
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if text in visited or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
            continue
        visited.add(text)
        package = distribution(requirement.name)
        pending += [(text, extra) for text in package.requires or () for extra in ("", *requirement.extras)]
        paths |= {package.locate_file(name) for name in {file.parts[0] for file in package.files} - {".."}}
    directory.mkdir()
    for path in paths:
        (directory / path.name).symlink_to(path)
    return directory


def install_package(source, directory, has_extras):
    """Install `source` in a new venv. Return its scripts directory and a working directory with one layout."""
    venv.create(directory / "env", symlinks=True)
    scripts, working_directory = directory / "env/bin", directory / "work"
    run_command(
        sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--no-deps", source, cwd=directory
    )
    dependencies = sysconfig.get_path("purelib") if has_extras else link_required_packages(directory / "required")
    (next(directory.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(dependencies))
    working_directory.mkdir()
    shutil.copy(ROOT / "examples/truck-and-chair.json", working_directory / "layout.json")
    assert str(directory) in run_command(
        scripts / "python", "-c", "import poseadapter; print(poseadapter.__file__)", cwd=working_directory
    )
    return scripts, working_directory


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--outdir", directory, cwd=ROOT)  # by way of the sdist
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel_installation(wheel, tmp_path_factory):
    return install_package(wheel, tmp_path_factory.mktemp("full"), has_extras=True)


@pytest.fixture(scope="module")
def core_installation(wheel, tmp_path_factory):
    return install_package(wheel, tmp_path_factory.mktemp("core"), has_extras=False)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.name)
def test_each_guide_runs_in_empty_directory(guide, wheel_installation, tmp_path):
    run_examples(guide, wheel_installation[0], tmp_path)


def test_wheel_samples_trains_and_loads_trained_adapter(core_installation):
    scripts, working_directory = core_installation
    demo = run_command(scripts / "poseadapter", "sample", "layout.json", cwd=working_directory)
    launch = scripts / "python", "-m", "accelerate.commands.launch", "--num_processes", 1, "-m", "poseadapter.cli.train"
    run_command(*launch, "experiment=debug", "output_dir=run", cwd=working_directory)
    shutil.move(working_directory / "run/adapter", working_directory / "mine")
    shutil.rmtree(working_directory / "run")
    trained = run_command(scripts / "poseadapter", "sample", "layout.json", "--adapter", "mine", cwd=working_directory)
    assert Image.open(working_directory / demo).size == Image.open(working_directory / trained).size == (128, 128)
    assert Image.open(working_directory / demo).tobytes() != Image.open(working_directory / trained).tobytes()


def test_without_extras_each_command_runs_or_names_its_extra(core_installation):
    scripts, working_directory = core_installation
    scene, controlnet = ROOT / "tests/rendering/blender_scene/scene.glb", ROOT / "benchmarks/testbed-controlnet"
    with_controlnet = f"--model {ROOT / 'benchmarks/testbed'} --controlnet {controlnet} --steps 2"
    expected_errors = {
        f"sample layout.json {with_controlnet} --contact-sheet --overlay --out images": None,
        "edit images/layout_seed0.png --object 1 --azimuth 90": None,
        f"turntable {ROOT / 'examples/orbit.json'} --orbit --frames 2 --steps 2": None,
        "miniature --family flux2 --out klein": None,
        "sample layout.json --model klein": None,
        f"layout import --format gltf {scene} --out scenes": None,
        **{f"layout export scenes --format {name} --resolution 64": None for name in get_args(ExportFormat)},
        "dataset synthetic --count 4 --out toys": None,
        "dataset split toys --test 0.5 --out splits": None,
        "dataset inspect toys": None,
        "dataset export toys --format kitti --out kitti": "has no image with 3D labels",
        "dataset export toys --format coco --out coco": None,
        "bench --task sampling --size tiny --resolution 64 --steps 2 --repeats 1 --only cnocs": None,
        "sample layout.json --best-of 2": "the 'evaluation' extra",
        "evaluate toys --out report": "the 'evaluation' extra",
        "compare a b": "the 'evaluation' extra",
        "dataset generate --categories truck --out generated": "the 'evaluation' extra",
        "dataset coco coco --out read": "the 'dataset' extra",
        "layout detect images/layout_seed0.png": "the 'dataset' extra",
        "plan duck": "the 'planner' extra",
    }
    program = """
import json, sys
from typer.testing import CliRunner
from poseadapter.cli.app import app
import poseadapter.web.api.routes, poseadapter.web.api.validation, poseadapter.web.studio.app

results = [CliRunner().invoke(app, command.split()) for command in sys.argv[1:]]
print(json.dumps([result.exception and f"{result.exception!r} {result.stderr}" for result in results]))
"""
    output = run_command(scripts / "python", "-c", program, *expected_errors, cwd=working_directory)
    errors = zip(expected_errors.items(), json.loads(output), strict=True)
    assert not {
        command: error for (command, expected), error in errors if (expected not in str(error) if expected else error)
    }


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_the_demo(tmp_path):
    scripts, working_directory = install_package(f"git+{ROOT.as_uri()}", tmp_path, has_extras=False)
    assert Image.open(
        working_directory / run_command(scripts / "poseadapter", "sample", "layout.json", cwd=working_directory)
    ).size == (128, 128)
