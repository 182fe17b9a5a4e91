"""Knows other formats by their first bytes, so that none is read as raw numbers."""

from datamodules.errors import DataError
from datamodules.sources.files import File

_UNPACK = "Unpack it first."
_CONVERT = "Load it with its own library, and pass the array or save it with np.save."
_SIGNATURES = {
    b"PK\x03\x04": ("a zip archive, as torch.save and np.savez write", _CONVERT),
    b"\x80\x02\x8a\x0a": ("a file that torch.save wrote", _CONVERT),
    b"\x80\x04\x95": ("a pickle", _CONVERT),
    b"\x80\x05\x95": ("a pickle", _CONVERT),
    b"\x89HDF\r\n": ("an HDF5 file", _CONVERT),
    b"MATLAB ": ("a MATLAB file", _CONVERT),
    b"ARROW1": ("an Arrow file", _CONVERT),
    b"PAR1\x15": ("a parquet file", _CONVERT),
    b"GGUF": ("a GGUF model", "Give the file with the data."),
    b"MMIDIDX": ("a Megatron index", "Give the .bin file that lies beside it."),
    b"\x1f\x8b\x08\x00": ("compressed with gzip", _UNPACK),
    b"\x1f\x8b\x08\x08": ("compressed with gzip", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"BZh91AY": ("compressed with bzip2", _UNPACK),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the data with `git lfs pull`."),
}


def refuse_other_format(path: File, head: bytes) -> None:
    """Raise if `head`, the first 32 or more bytes of the file, shows that it is no raw binary."""
    found = next((known for start, known in _SIGNATURES.items() if head.startswith(start)), None)
    if head[4:10] == b'\0\0\0\0{"':  # The length of a JSON header, and its start.
        found = "a safetensors file", _CONVERT
    if found:
        raise DataError(f"{path} is {found[0]}, not raw numbers. {found[1]}")
