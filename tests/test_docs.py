"""The docs' code runs, and the reference names the whole API."""

import pathlib
import re

import pytest
import tensorflow.compat.v1 as tf

import hvp_tf

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
CODE = {name: re.findall("```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}


@pytest.mark.parametrize("page", sorted(name for name, blocks in CODE.items() if blocks))
def test_code_prints_what_its_comments_say(page, capsys):
    source = "\n".join(CODE[page])
    with tf.Graph().as_default(), tf.Session():
        exec(compile(source, page, "exec"), {})
    promised = re.findall(r"print\(.*\)  # (.*)", source)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


def test_the_guide_names_the_whole_api():
    assert [name for name in hvp_tf.__all__ if f"`{name}" not in PAGES["guide.md"]] == []
