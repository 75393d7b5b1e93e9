"""HTML pages, from the templates beside this file."""

from typing import Any

import jinja2

import gril_jax


def page(template: str, **values: Any) -> str:
    """The `values` are escaped, so that a user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gril_jax._results._figures"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(version=gril_jax.__version__, **values)
