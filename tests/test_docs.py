"""The docs' code runs, and the reference names the whole API."""

import contextlib
import pathlib
import re

import pytest
import tensorflow.compat.v1 as tf

import hvp_tf
from tests.truth import IS_TF1

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
CODE = {name: re.findall("```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", sorted(name for name, blocks in CODE.items() if blocks))
def test_code_prints_what_its_comments_say(page, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script.py"])
    if IS_TF1 and page in ("keras.md", "uncertainty.md"):
        pytest.skip("TensorFlow 1 is not eager")
    source = "\n".join(block for block in CODE[page] if not (IS_TF1 and "import keras" in block))
    with contextlib.ExitStack() as scopes:
        if "import keras" not in source:
            scopes.enter_context(tf.Graph().as_default())
            scopes.enter_context(tf.Session())
        exec(compile(source, page, "exec"), {})
    promised = re.findall(r"print\(.*\)  # (.*)", source)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.parametrize(
    ("package", "page"),
    [
        ("", "guide"),
        ("heads", "export"),
        *((n, n) for n in ("distributed", "export", "keras", "spectrum", "methods")),
    ],
)
def test_the_docs_name_the_whole_api(package, page):
    names = (getattr(hvp_tf, package) if package else hvp_tf).__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", PAGES[f"{page}.md"])] == []
