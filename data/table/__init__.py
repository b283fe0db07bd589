"""Tables, read with Arrow. Imported on use, since Arrow is an extra.

A table goes through `read`, `infer` and `load`, in that order.
"""

from axonal.core.extras import require

require("pyarrow", "tables")
