"""Working on an onnx_ir graph: what is known of its values, and how it is safely rewritten."""
