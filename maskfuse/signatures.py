"""Gives a public function the fields of a dataclass as its parameters, so that no signature repeats the options."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast, get_type_hints

_Parameters = ParamSpec("_Parameters")
_Arguments = TypeVar("_Arguments")
_Result = TypeVar("_Result")


def takes_fields_of(
    arguments_class: Callable[_Parameters, _Arguments],
) -> Callable[[Callable[[_Arguments], _Result]], Callable[_Parameters, _Result]]:
    """Decorates a function of one dataclass, so that it is called as the constructor of that dataclass is.

    `help`, `inspect.signature` and type checkers all show the fields as the function's parameters.
    The docstring gains a line for each option.
    """
    fields_class = cast(type[Any], arguments_class)

    def decorate(function: Callable[[_Arguments], _Result]) -> Callable[_Parameters, _Result]:
        """Turns a function of one dataclass into a function of its fields, with their signature and documentation."""
        returns = get_type_hints(function)["return"]
        signature = inspect.Signature(_parameters_of(fields_class), return_annotation=returns)

        @functools.wraps(function)
        def public_function(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                # The constructor would raise this too, but under the name of a class that the caller never saw.
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(arguments_class(*args, **kwargs))

        public_function.__signature__ = signature  # type: ignore[attr-defined]
        public_function.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
        public_function.__annotations__["return"] = returns
        public_function.__doc__ = f"{inspect.getdoc(function)}\n\n{explained(fields_class)}"
        return public_function

    return decorate


def explained(options: type[Any]) -> str:
    """The paragraph of a docstring that explains each field whose metadata has a `doc`."""
    lines = ["Options:"]
    for field in dataclasses.fields(options):
        if "doc" in field.metadata:
            lines.append(f"    {field.name}: {field.metadata['doc']}")
    return "\n".join(lines)


def _parameters_of(fields_class: type[Any]) -> list[inspect.Parameter]:
    """The constructor's parameters with their types evaluated, so that `help` shows the choices and not an alias."""
    types = get_type_hints(fields_class)
    parameters = inspect.signature(fields_class).parameters.values()
    return [parameter.replace(annotation=types[parameter.name]) for parameter in parameters]
