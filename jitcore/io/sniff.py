"""Says what a file is, once it has turned out not to be what was asked for."""

HEAD_BYTES = 256

PICKLE_REMEDY = (
    "jitcore never opens pickles, since they can run code. If you trust it, convert it with "
    "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors'), or for "
    "a transformers folder with from_pretrained and then save_pretrained. To optimize the graph "
    "too, use torch.onnx.export."
)
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the real file with `git lfs pull`."),
    (4, b"ORTM", "an onnxruntime .ort file. Use the .onnx file that it was converted from."),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX first, for example with tf2onnx."),
    (0, b"GGUF", "a GGUF file. Use an ONNX export of the original model."),
    (0, b"\x89HDF", "an HDF5 (Keras) file. Convert it to ONNX first, for example with tf2onnx."),
    (0, b"\x93NUMPY", "a NumPy .npy array. Check the order of the arguments."),
    (0, b"\x1f\x8b", "a gzip archive. Unpack it first."),
)


def describe(head: bytes) -> str | None:
    """Return what a file that starts with `head` is, and the remedy, to follow "FILE is"."""
    if not head:
        return "empty. Download or export it again."
    for offset, signature, description in _SIGNATURES:
        if head.startswith(signature, offset):
            return description
    if head.startswith(b"PK\x03\x04"):
        if b".pkl" in head or b"/data/" in head:
            return f"a PyTorch checkpoint (a zip of pickles). {PICKLE_REMEDY}"
        return f"a zip archive. Unpack it. If it is a PyTorch .pt file: {PICKLE_REMEDY}"
    if (
        head[0] == 0x80
        and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
        and not is_safetensors(head)
    ):
        return f"a Python pickle, such as a PyTorch checkpoint. {PICKLE_REMEDY}"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!", b"<h", b"<?xml")):
        return "an HTML or XML page, probably from a failed download. Download the raw file again."
    return None


def is_safetensors(head: bytes) -> bool:
    """The format starts with the 64-bit length of a JSON object."""
    return head[4:9] == b"\0\0\0\0{"
