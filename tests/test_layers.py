"""Imports point down and form no circle, and no package uses another's private names."""

import ast
import collections
import importlib
import pathlib

import pytest

import hvp_tf

ROOT = pathlib.Path(hvp_tf.__file__).parents[1]
# From the bottom up. Packages on one line are independent of one another.
LAYERS = """
    compat errors waiting
    checkpoint_files graph
    rules
    compile
    autodiff
    runtime
    eager solvers
    curvature
    checking optimize
    distributed export heads spectrum
    keras methods
    _api
    __init__
    cli
    __main__ legacy_compat
"""
HEIGHTS = {name: n for n, line in enumerate(LAYERS.splitlines()) for name in line.split()}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for folder in ("hvp_tf", "legacy_compat")
    for path in sorted((ROOT / folder).rglob("*.py"))
}


def package_of(module):
    top, *rest = module.split(".")
    return rest[0] if top == "hvp_tf" else top


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def imports(tree):
    """Each of our modules that is imported, in a function or for types too, and the name taken."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                source = getattr(node, "module", None)
                whole = f"{source}.{alias.name}" if source else alias.name
                candidates = (whole, f"{whole}.__init__", source, f"{source}.__init__")
                found = next((each for each in candidates if each in TREES), None)
                if found:
                    yield found, alias.name


def private_names(tree):
    """The private attributes that a module defines, and those that it reaches for."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            used.update(getattr(each, "value", getattr(each, "s", "")) for each in node.args[1:2])
    return defined, {name for name in used if isinstance(name, str) and is_private(name)}


def test_imports_point_down():
    upward = {
        (module, source)
        for module, tree in TREES.items()
        for source, _ in imports(tree)
        if package_of(source) != package_of(module)
        if HEIGHTS[package_of(source)] >= HEIGHTS[package_of(module)]
    }
    assert not upward


def test_imports_form_no_circle():
    needs = {module: {s for s, _ in imports(tree)} - {module} for module, tree in TREES.items()}
    while True:
        left = {m: sources for m, sources in needs.items() if not sources.isdisjoint(needs)}
        if len(left) == len(needs):
            break
        needs = left
    assert not needs


def test_no_package_uses_private_names_of_another():
    own = collections.defaultdict(lambda: {"_replace"})  # A named tuple's is public.
    for module, tree in TREES.items():
        own[package_of(module)] |= private_names(tree)[0]
    trespasses = set()
    for module, tree in TREES.items():
        if package_of(module) != "compat":  # It holds all of TensorFlow's.
            trespasses |= {(module, n) for n in private_names(tree)[1] - own[package_of(module)]}
        for source, name in imports(tree):
            if package_of(source) != package_of(module) and is_private(name):
                trespasses.add((module, name))
    assert not trespasses


def test_no_class_overrides_a_private_name_of_another_package():
    classes = {
        getattr(importlib.import_module(module.replace(".__init__", "")), node.name): (
            package_of(module),
            set(filter(is_private, private_names(node)[0])),
        )
        for module, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    }
    trespasses = {
        (child.__name__, name)
        for child, (package, names) in classes.items()
        for base in classes.keys() & child.__mro__
        if classes[base][0] != package
        for name in names & classes[base][1]
    }
    assert not trespasses


@pytest.mark.parametrize(
    "code", ["a._x", "a._x = 1", "a.b._x()", "getattr(a, '_x', None)", "setattr(a, '_x', 1)"]
)
def test_each_way_to_reach_a_private_name_is_seen(code):
    assert private_names(ast.parse(code)) == (set(), {"_x"})
