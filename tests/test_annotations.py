"""Annotations mean the same on every Python.

From Python 3.14 a class's annotations are evaluated on first use, when all of its members exist (PEP 649).
So in `steps: steps.Differences`, the field hides the module.
"""

import ast
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def scope(node):
    """The nodes of a class's own scope. A method or an inner class is listed, but not entered."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from scope(child)


def hidden_names(source):
    """Each `Class.member` that an annotation in the same class names."""
    hidden = set()
    for owner in ast.walk(ast.parse(source)):
        if not isinstance(owner, ast.ClassDef):
            continue
        members, annotations = set(), []
        for node in scope(owner):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                members.add(node.id)
            elif isinstance(node, ast.AnnAssign):
                annotations.append(node.annotation)
            elif isinstance(node, FUNCTIONS):
                members.add(node.name)
                arguments = [one for one in ast.walk(node.args) if isinstance(one, ast.arg)]
                annotations += filter(None, [node.returns, *(one.annotation for one in arguments)])
        used = {node.id for one in annotations for node in ast.walk(one) if isinstance(node, ast.Name)}
        hidden |= {f"{owner.name}.{name}" for name in members & used}
    return sorted(hidden)


@pytest.mark.parametrize(
    ("body", "hidden"),
    [
        ("steps: steps.Differences", ["A.steps"]),
        ("key: bytes | None\n bytes: int = 0", ["A.bytes"]),
        ("def names(self) -> list[str]: ...\n def list(self): ...", ["A.list"]),
        ("async def put(self, *, at: time): ...\n time = 0", ["A.time"]),
        ("steps: coding.steps", []),
        ("def size(self) -> bytes:\n  bytes = 1", []),
    ],
)
def test_a_hidden_name_is_found(body, hidden):
    assert hidden_names(f"class A:\n {body}") == hidden


def test_no_member_of_a_class_hides_a_name_from_its_annotations():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    files = [file for name in packages for file in ROOT.joinpath(*name.split(".")[1:]).glob("*.py")]
    assert len(files) > len(packages)
    files += [
        file for folder in ("benchmarks", "examples", "tests") for file in (ROOT / folder).rglob("*.py")
    ]
    found = {str(file.relative_to(ROOT)): hidden_names(file.read_text()) for file in files}
    assert {file: names for file, names in found.items() if names} == {}
