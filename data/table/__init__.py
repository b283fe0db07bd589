"""Tables, read with Arrow. Imported on use, since Arrow is an extra.

`files` and `delimited` cut a source into fragments, `survey` decides each column's type (with
`numbers` and `dates`), `load` gathers the columns into arrays and `encoder` applies the encoding.
"""

from axonal.extras import require

require("pyarrow", "tables")
