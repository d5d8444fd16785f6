"""Groups of operators stand beside the operator table, so that a new operator is added to them in one file."""

import ast
from pathlib import Path

import onnx
import pytest

import maskfuse
from maskfuse.graph import operators

PACKAGE = Path(maskfuse.__file__).parent
NAMES = {schema.name for schema in onnx.defs.get_all_schemas()} | {*operators.OPERATORS, *operators.CUDNN_OPS}


def lines_with_lists(source):
    """The lines on which a list, a tuple or a set has two or more operator names. A dict is a dispatch table."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            words = [item.value for item in node.elts if isinstance(item, ast.Constant)]
            if len(NAMES.intersection(words)) > 1:
                lines.append(node.lineno)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = set(node.value.split())
            if len(words) > 1 and words <= NAMES:
                lines.append(node.lineno)
    return sorted(lines)


@pytest.mark.parametrize("source", ['op in ("Add", "Mul")', 'OPS = {"Not", *MOVES, "Cast"}', '"Add Mul".split()'])
def test_a_list_is_found(source):
    assert lines_with_lists(source) == [1]


def test_dispatch_tables_and_single_names_are_no_lists():
    assert lines_with_lists('RULES = {"Add": add, "Mul": multiply}; op in ("Add", *MOVES)') == []


def test_no_list_of_operators_stands_outside_the_table():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        if path != Path(operators.__file__):
            lines = lines_with_lists(path.read_text(encoding="utf-8"))
            found += [f"{path.relative_to(PACKAGE)}:{line}" for line in lines]
    assert not found, "name these groups in maskfuse/graph/operators.py"
