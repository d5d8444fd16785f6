"""Gives a public function the fields of a dataclass as its parameters, so that no signature repeats the options."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Arguments = TypeVar("_Arguments")
_Result = TypeVar("_Result")


def takes_fields_of(
    arguments_class: Callable[_Parameters, _Arguments],
) -> Callable[[Callable[[_Arguments], _Result]], Callable[_Parameters, _Result]]:
    """Decorates a function of one dataclass, so that it is called as the constructor of that dataclass is.

    `help`, `inspect.signature` and type checkers all show the fields as the function's parameters.
    """

    def decorate(function: Callable[[_Arguments], _Result]) -> Callable[_Parameters, _Result]:
        returns = inspect.signature(function).return_annotation
        signature = inspect.signature(arguments_class).replace(return_annotation=returns)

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
        return public_function

    return decorate
