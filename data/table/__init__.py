"""Tables, read with Arrow. Imported on use, since Arrow is an extra.

`sources` cuts files or a dataframe into fragments, `survey` decides what each column means,
`convert` gives it that type, `load` gathers the columns into arrays and `encoder` applies the
encoding.
"""

from axonal.extras import require

require("pyarrow", "tables")
