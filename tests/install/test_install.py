"""Installing jitcore as users do, into a new environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import onnx
import pytest

from bench.demo import small_network
from tests.graphs import relative_error, run
from tests.traps.kit import rand

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
# The tests' own settings must not lead a new interpreter back to the checkout or its cache.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "JITCORE_", "VIRTUAL_ENV", "GIT_"))
}


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that nothing left from an earlier build counts."""
    folder = tmp_path_factory.mktemp("source") / "jitcore"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv", "build"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        call("git", *command, cwd=folder)
    call("git", "clean", "-fdX", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def oldest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["runtime"]]
    return ["==".join(re.match(r"([\w-]+)>=([\d.]+)", line).groups()) for line in needed]


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(call("git", "ls-files", "jitcore", cwd=repository).splitlines())
    assert {"jitcore/py.typed", "jitcore/cuda/kernels/quantize.cu"} <= packed
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("source", ["wheel", "git URL", "wheel, oldest dependencies"])
def test_the_main_job_runs_without_and_with_onnxruntime(source, wheel, repository, tmp_path):
    if "oldest" in source and sys.version_info >= (3, 13):
        pytest.skip("the oldest dependencies have no wheels for this Python")
    # pip 23 takes no URL without a host.
    url = f"git+file://localhost{repository}" if source == "git URL" else wheel.as_uri()
    (tmp_path / "pins.txt").write_text("\n".join(oldest_versions() if "oldest" in source else []))
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/jitcore"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    model, feed = small_network(), {"image": rand(4, 3, 32, 32)}
    onnx.save(model, tmp_path / "model.onnx")

    for extra in ("", "[runtime]"):
        call(*pip, "--constraint", "pins.txt", f"jitcore{extra} @ {url}", cwd=tmp_path)
        job = [command, "optimize", "model.onnx", "-o", f"small{extra}.onnx", "--preset", "mobile"]
        call(*job, "--report", "report.json", cwd=tmp_path)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["bytes_after"] < 0.3 * report["bytes_before"]
        assert report["verification"]["verified"] == bool(extra)
        assert extra or "onnxruntime" in report["verification"]["reason"]
        result = onnx.load(tmp_path / f"small{extra}.onnx")
        assert relative_error(run(model, feed)[0], run(result, feed)[0]) < 0.03

    call(*job, "--report", "report.html", cwd=tmp_path)
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")
    home = call(python, "-c", "import jitcore; print(jitcore.__file__)", cwd=tmp_path)
    assert Path(home.strip()).is_relative_to(tmp_path / "env")
    shutil.rmtree(tmp_path / "env")  # pytest would keep several of these
