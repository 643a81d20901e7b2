"""Caches compiled networks on disk. Each file has a checksum, since the runtimes do not validate what they load."""

import hashlib
from pathlib import Path

import platformdirs

from streamer.files import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def compute_engine_key(onnx_bytes: bytes, *settings: object) -> str:
    """`settings` must include everything else that affects the compiled network, with a stable `repr`."""
    return hashlib.sha256(repr(settings).encode() + onnx_bytes).hexdigest()[:32]


def get_engine_path(runtime_name: str, file_name: str) -> Path:
    """Raises `RuntimeError` if the user has no home directory."""
    return platformdirs.user_cache_path("crack-streamer") / runtime_name / file_name


def read_engine(path: Path) -> bytes | None:
    """Return None if the file is unreadable or fails its checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, engine = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return engine if hashlib.sha256(engine).digest() == digest else None


def write_engine(path: Path, engine: bytes) -> None:
    """Atomically write the SHA-256 digest of `engine`, followed by `engine`. Raises `OutputError`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(engine).digest() + engine)
