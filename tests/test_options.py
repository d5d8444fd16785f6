"""Options are declared once, and show in every function and command that takes them."""

import inspect
import pydoc
import re
from typing import Literal, get_type_hints

import pytest
from support import EXAMPLE

import maskfuse
from maskfuse.cli.arguments import given_options, parser
from maskfuse.flags import flags_of
from maskfuse.options import BenchOptions, ConvertOptions


@pytest.mark.parametrize(
    ("function", "positional"),
    [
        ("fuse", "model check"),
        ("inspect", "model"),
        ("check", "a b"),
        ("bench", "a b"),
        ("from_keras", "model input_signature opset"),
    ],
)
def test_the_arguments_that_may_be_given_by_position(function, positional):
    parameters = inspect.signature(getattr(maskfuse, function)).parameters.values()
    assert [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD] == positional.split()


def test_help_shows_the_options_with_their_defaults():
    text = pydoc.render_doc(maskfuse.fuse, renderer=pydoc.plaintext)
    assert "provider: Literal['cpu', 'cuda'] = 'cpu'" in text
    assert "Rewrites the recurrent layers" in text


@pytest.mark.parametrize("name", ["fuse", "inspect", "check", "bench", "from_keras"])
def test_the_docstring_explains_every_argument(name):
    function = getattr(maskfuse, name)
    explained = re.findall(r"^    (\w+): \S|`(\w+)[`=]", function.__doc__, re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= {word for pair in explained for word in pair}


def test_choices_are_literals():
    flags = flags_of(ConvertOptions) | flags_of(BenchOptions)
    types = get_type_hints(maskfuse.fuse) | get_type_hints(maskfuse.bench)
    for name, flag in flags.items():
        if "choices" in flag.settings:
            literal = Literal[tuple(flag.settings["choices"])]
            assert types[name] in (literal, literal | None), name


def test_a_keyword_that_a_function_does_not_take_is_a_type_error():
    with pytest.raises(TypeError, match=r"fuse\(\) got an unexpected keyword argument 'may_raise_opset'"):
        maskfuse.fuse(EXAMPLE, may_raise_opset=False)
    with pytest.raises(TypeError, match=r"check\(\) got an unexpected keyword argument 'int8'"):
        maskfuse.check(EXAMPLE, EXAMPLE, int8=True)


def test_flags_become_the_keywords_of_the_python_function():
    args = parser().parse_args(["convert", "m", "--no-check", "--shape", "a:0:1,2", "--shape", "b:3", "--int8"])
    assert given_options(args) == {"check": False, "shapes": {"a:0": [1, 2], "b": [3]}, "int8": True}
    args = parser().parse_args(["bench", "m", "--batch", "1,2", "8"])
    assert given_options(args) == {"batches": [1, 2, 8]}
