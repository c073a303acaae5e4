"""The flow's Triton backend.

`backend` selects a kernel path, `launches` allocates buffers and launches the kernels, and `layout`
defines the offsets in those buffers. The other modules hold the kernels, which loop with `while`
because Triton 3.6's interpreter does not support `range` with run-time bounds.
"""
