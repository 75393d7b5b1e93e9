"""Check jaxtyping's annotations, and only those, at every call within the package.

Other annotations are left alone, since bad input must reach the product's own checks.
"""

import functools
import inspect
import types
import typing

import jaxtyping
import numpy as np

JAXTYPED = jaxtyping.jaxtyped
SCALARS = (bool, int, float, np.generic)


def install():
    """jaxtyping's hook, with a leaner decorator: its own doubles the time that tracing takes."""
    jaxtyping.jaxtyped = lambda typechecker: checked
    jaxtyping.install_import_hook("gril_jax", None)


def checked(function):
    if isinstance(function, type):
        if "__dataclass_fields__" in vars(function):
            function.__init__ = checked(function.__init__)
        return function
    hints = {name: x for name, x in function.__annotations__.items() if has_shape(x)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        with JAXTYPED("context"):  # within which an axis's name stands for one size
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                many = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
                for one in value if many else [value]:
                    require(one, hints.get(name), f"{function.__qualname__}: {name}")
            found = function(*args, **kwargs)
            require(found, hints.get("return"), f"{function.__qualname__}: the result")
        return found

    return call


def is_array(hint):
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)


def has_shape(hint):
    plain = typing.get_origin(hint) in (tuple, typing.Union, types.UnionType)
    return is_array(hint) or (plain and any(map(has_shape, typing.get_args(hint))))


def require(value, hint, place):
    if not has_shape(hint) or not (isinstance(value, (*SCALARS, tuple)) or hasattr(value, "shape")):
        return
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is tuple:
        for one, part in zip(value, parts[:1] * len(value) if ... in parts else parts, strict=True):
            require(one, part, place)
        return
    if isinstance(value, tuple) and (tuples := [x for x in parts if typing.get_origin(x) is tuple]):
        require(value, tuples[0], place)
        return
    array = np.asarray(value) if isinstance(value, SCALARS) else value
    options = [x for x in parts or [hint] if isinstance(x, type)]
    if not any(isinstance(array if is_array(x) else value, x) for x in options):
        raise TypeError(f"{place} is {array.dtype}{list(array.shape)}, not {options[0].__name__}")
