"""Detect a subclass's overrides, so that a fast path never skips one."""


def covers(part: object, shortcut: str, *methods: str) -> bool:
    """Whether the method `shortcut` is still equivalent to `part`'s `methods`.

    It is, unless a subclass of the class that defines `shortcut` overrides one of them.
    """
    owner = next(cls for cls in type(part).__mro__ if shortcut in vars(cls))
    return unchanged(part, owner, *methods)


def unchanged(part: object, base: type, *methods: str) -> bool:
    """Whether `part` inherits all of these `methods` from `base`, with no override."""
    return all(getattr(type(part), name) is getattr(base, name) for name in methods)
