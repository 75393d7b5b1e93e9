"""Whether a shortcut still holds for an object, whose class may override what it stands for."""


def covers(part: object, shortcut: str, *methods: str) -> bool:
    """Whether the class that defines `shortcut` has the very `methods` that `part` has."""
    owner = next(cls for cls in type(part).__mro__ if shortcut in vars(cls))
    return unchanged(part, owner, *methods)


def unchanged(part: object, base: type, *methods: str) -> bool:
    """Whether `part` has these `methods` as `base` has them."""
    return all(getattr(type(part), name) is getattr(base, name) for name in methods)
