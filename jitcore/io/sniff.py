"""Says what a file is, once it has turned out not to be what was asked for."""

import codecs

from jitcore.support.text import shortened

HEAD_BYTES = 1024

PICKLE_REMEDY = (
    "jitcore never opens pickles, since they can run code. If you trust it, convert it with "
    "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors'), or for "
    "a transformers folder with from_pretrained and then save_pretrained. To optimize the graph "
    "too, use torch.onnx.export."
)
_SIGNATURES = (
    (4, b"ORTM", "an onnxruntime .ort file. Use the .onnx file that it was converted from."),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX first, for example with tf2onnx."),
    (0, b"GGUF", "a GGUF file. Use an ONNX export of the original model."),
    (0, b"\x89HDF", "an HDF5 (Keras) file. Convert it to ONNX first, for example with tf2onnx."),
    (0, b"\x93NUMPY", "a NumPy .npy array. Check the order of the arguments."),
    (0, b"\x1f\x8b", "a gzip archive. Unpack it first."),
    (0, b"BZh9", "a bzip2 archive. Unpack it first."),
    (0, b"\xfd7zXZ", "an xz archive. Unpack it first."),
    (0, b"\x28\xb5\x2f\xfd", "a Zstandard archive. Unpack it first."),
    (0, b"7z\xbc\xaf", "a 7-Zip archive. Unpack it first."),
    (257, b"ustar", "a tar archive. Unpack it first."),
)
_ZIP = b"PK\x03\x04"
_FEWEST_LETTERS = 8  # fewer bytes may be text by chance


def describe(head: bytes) -> str | None:
    """Return what a file that starts with `head` is, and the remedy, to follow "FILE is"."""
    if cause := failed_download(head):
        return cause
    for offset, signature, description in _SIGNATURES:
        if head.startswith(signature, offset):
            return description
    if is_pickle(head):
        if head.startswith(_ZIP):
            return f"a PyTorch checkpoint (a zip of pickles). {PICKLE_REMEDY}"
        return f"a Python pickle, such as a PyTorch checkpoint. {PICKLE_REMEDY}"
    if head.startswith(_ZIP):
        if _first_member(head).endswith(b".npy"):
            return "a NumPy .npz archive. Check the order of the arguments."
        return "a zip archive. Unpack it, and give the model inside."
    if not any(head) and len(head) == HEAD_BYTES:
        return "blank at its start, as an unfinished download can be. Download it again."
    if text := _as_text(head):
        return (
            f"text, not binary data: {shortened(text, 60)!r}. Check the path, or download the raw "
            "file again."
        )
    return None


def failed_download(head: bytes) -> str | None:
    """Like `describe`, for what can arrive in place of a file of any kind."""
    if not head:
        return "empty. Download or export it again."
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer. Fetch the real file with `git lfs pull`."
    if text.startswith(b"/annex/objects/"):
        return "a git-annex pointer. Fetch the real file with `git annex get`."
    if text.startswith((b"<!", b"<h", b"<?xml")):
        return "an HTML or XML page, probably from a failed download. Download the raw file again."
    return None


def is_pickle(head: bytes) -> bool:
    """A plain pickle, or PyTorch's zip of them."""
    if head.startswith(_ZIP):
        is_other = _first_member(head).endswith((b".npy", b".onnx"))
        return not is_other and (b".pkl" in head or b"/data/" in head)
    return b"\x80\x02" <= head[:2] <= b"\x80\x05" and not is_safetensors(head)


def _first_member(head: bytes) -> bytes:
    return head[30 : 30 + int.from_bytes(head[26:28], "little")]


def _as_text(head: bytes) -> str | None:
    """The head as one line, if it is text: often a server's error message, saved as the file."""
    try:
        text = " ".join(codecs.getincrementaldecoder("utf-8-sig")().decode(head).split())
    except UnicodeDecodeError:
        return None
    return text if len(text) >= _FEWEST_LETTERS and text.isprintable() else None


def is_safetensors(head: bytes) -> bool:
    """The format starts with the 64-bit length of a JSON object."""
    return head[4:9] == b"\0\0\0\0{"
