"""A traced program as ONNX. Imported on use, since onnx is an extra.

`translator` walks a jaxpr and applies a rule for each primitive, so a layer needs no code here.
`builder` collects the nodes, and `file` puts a model's inputs and outputs around them.
"""

from axonal.core.extras import require

require("onnx", "onnx")
