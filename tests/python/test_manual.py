"""Runs the snippets of the README and of docs/, page by page and in order, as a reader would.

A snippet that cannot run here has `<!-- not run: why -->` on the line above it. A page that imports a framework runs
only where that is installed.
"""

import importlib.util
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from architectures import tiny
from checkpoints import tiny_config, write_folder
from small_models import ROOT, command, model_bytes
from text_models import write_model

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^(<!-- not run: .+ -->\n)?```(python|sh|c|cpp)\n((?:.*\n)*?)```", re.MULTILINE)
FRAMEWORKS = ("torch", "tensorflow", "jax")

# What the pages take a reader to have.
MODEL = model_bytes("g (float[batch, 4] x) => (float[batch, 4] scores) { scores = Softmax(x) }")
PRELUDE = 'import numpy as np, pumice\nx = np.load("x.npy")\nmodel = pumice.load("model.onnx")\n'
# The real one would build, test and download. Of those commands, only the names are checked.
DEV = f"""#!/bin/sh
case $1 in
  run) exec pumice "$@" ;;
  install) exec cmake --install '{ROOT}/build' --prefix "$2" ;;
  *) exec grep -q "^./dev $1 " '{ROOT}/dev' ;;
esac
"""


def has_frameworks(page):
    wanted = [name for name in FRAMEWORKS if re.search(rf"^(import|from) {name}\b", page, re.MULTILINE)]
    return all(map(importlib.util.find_spec, wanted))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_the_snippets_run(page, tmp_path):
    if not has_frameworks(page.read_text()):
        pytest.skip("`./dev test` runs this page with its framework's tests")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "model.onnx").write_bytes(MODEL)
    (tmp_path / "decoder.onnx").write_bytes(tiny("llama"))
    write_folder(tmp_path / "llama", tiny_config())
    write_model(tmp_path / "chat-model")
    np.save(tmp_path / "x.npy", np.ones((8, 4), np.float32))
    (tmp_path / "dev").write_text(DEV)
    (tmp_path / "dev").chmod(0o755)
    path = f"{os.environ['PATH']}:{ROOT}/.dev/tools/bin"

    def run(*words):
        subprocess.run(words, cwd=tmp_path, env={**os.environ, "PATH": path}, check=True, timeout=600)

    python = ""
    for is_left_out, language, code in SNIPPET.findall(page.read_text()):
        if is_left_out:
            continue
        if language == "python":
            python += code
        elif language == "sh":
            run("bash", "-ec", code)
        else:
            (tmp_path / f"program.{language}").write_text(code)
            compiler = ["cc", "-std=c99"] if language == "c" else ["c++", "-std=c++20"]
            library = ROOT / "build/python/pumice"
            run(
                *compiler,
                f"program.{language}",
                f"-I{ROOT}/include",
                f"-L{library}",
                f"-Wl,-rpath,{library}",
                "-lpumice",
            )
            run("./a.out")
    if python:
        (tmp_path / "snippets.py").write_text(PRELUDE + python)
        run(sys.executable, "snippets.py")


@pytest.mark.devices("vulkan")
def test_the_dumps_of_the_architecture_are_real(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/architecture.md").read_text()
    subprocess.run([sys.executable, "-c", SNIPPET.search(page)[3]], check=True)
    shown = "".join(re.findall(r"^```text\n((?:.*\n)*?)```", page, re.MULTILINE))
    assert command("inspect", "classify.onnx", "--dump", "--device", device) == shown


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, section in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)`+.*?`+", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if section:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], path
