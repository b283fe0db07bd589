"""A traced program as text."""

from typing import Literal

import jax

from axonal.core.errors import lookup
from axonal.nn.execution import marks

Form = Literal["jaxpr", "stablehlo"]


def program_text(traced: jax.stages.Traced, form: Form) -> str:
    """A program with the layer behind each operation, and last a comment for each kernel."""
    comment = lookup("form", form, {"jaxpr": "#", "stablehlo": "//"})
    if form == "jaxpr":
        text = traced.jaxpr.pretty_print(name_stack=True, use_color=False)
    else:
        text = traced.lower().as_text(debug_info=True)
    kernels = marks.describe(marks.kernels_in(traced.jaxpr.jaxpr))
    return "\n".join([text, *(f"{comment} {line}" for line in kernels)])
