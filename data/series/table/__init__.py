"""Series in tables, with times and groups. Imported on use, since Arrow is an extra."""

from axonal.core.extras import require

require("pyarrow", "tables")
