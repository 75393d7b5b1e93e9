"""An extension of Griffe, which reads the source for the API pages of `scripts/manual`."""

from typing import Any

import griffe


class Fields(griffe.Extension):
    """Shows a field's default without its check, and the comment after it as its description."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        call = attr.value
        if isinstance(call, griffe.ExprCall) and str(call.function) == "checked":
            attr.value = None if str(call.arguments[0]) == "MISSING" else call.arguments[0]
        comment = "".join(attr.lines[-1:]).partition("  # ")[2]
        if comment and attr.annotation and not attr.docstring:
            first = comment[0].upper() if comment[0].isascii() else comment[0]  # β stays β
            attr.docstring = griffe.Docstring(f"{first}{comment[1:]}.", parent=attr)
