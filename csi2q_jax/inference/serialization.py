"""The stored form of a model: a directory, or a zip of one, with a JSON header and Orbax weights.

Nothing in it is code. The header holds a checksum of each weights file, and one of itself.
"""

import contextlib
import hashlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from csi2q_jax.errors import InputError
from csi2q_jax.inference.migration import migrate_model
from csi2q_jax.utils.checkpoint_format import decode_checkpoint, encode_checkpoint
from csi2q_jax.utils.paths import StoragePath, is_directory, list_directory, path_exists, read_file
from csi2q_jax.utils.storage import Tree, load_arrays, write_json
from csi2q_jax.utils.system_errors import is_out_of_memory, raise_if_unpacking_failed
from csi2q_jax.utils.temporary import (
    create_temporary_directory,
    download_if_remote,
    write_atomically,
)

FORMAT_VERSION = 2
HEADER_NAME = "model.json"
_WEIGHTS_PREFIX = "weights/"
MAX_ARCHIVE_BYTES = 2**30
MAX_ARCHIVE_FILES = 1000
_KIND_DESCRIPTIONS = {
    "fingerprinter": "a trained model (model/)",
    "source": "a source extractor (source/)",
    "": "the model/ directory",
}


class CorruptModelError(InputError):
    """A stored model that is incomplete or was modified."""

    def __init__(self, path: StoragePath, cause: str) -> None:
        super().__init__(f"{path}: this model is damaged or partial: {cause}. Copy it again.")


def write_model(path: StoragePath, kind: str, header: dict[str, Any], arrays: Tree) -> None:
    """Writes a model atomically.

    Args:
        path: A new directory, or a new archive if the name ends in .zip.
        kind: "fingerprinter" or "source".
        header: JSON values.
        arrays: Nested dicts of arrays.

    Raises:
        InputError: `path` exists.
        WriteError: The model cannot be written.
    """
    require_new_path(path)
    is_archive = path.suffix.lower() == ".zip"
    with write_atomically(path) as temporary_path:
        directory = temporary_path.with_name("model") if is_archive else temporary_path
        checksums = {}
        for name, content in sorted(encode_checkpoint(arrays).items()):
            file = directory / _WEIGHTS_PREFIX / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            checksums[_WEIGHTS_PREFIX + name] = hashlib.sha256(content).hexdigest()
        header = {"format_version": FORMAT_VERSION, "kind": kind} | header
        header["header_checksum"] = _hash_header(header)
        write_json(directory / HEADER_NAME, header | {"checksums": checksums})
        if is_archive:
            Path(shutil.make_archive(str(directory), "zip", directory)).rename(temporary_path)
        # Another process may have created the path in the meantime.
        require_new_path(path)


def update_about(directory: StoragePath, about: dict[str, Any]) -> None:
    """Replaces the `about` of the card of the model in `directory`, which no checksum covers."""
    header = json.loads(read_file(directory / HEADER_NAME))
    header["card"]["about"] = about
    write_json(directory / HEADER_NAME, header)


def require_new_path(path: StoragePath) -> None:
    """Raises an `InputError` if `path` exists."""
    if path_exists(path):
        raise InputError(f"{path}: exists already, and is not overwritten. Choose a new name.")


def read_model(path: StoragePath, kind: str = "") -> tuple[dict[str, Any], Tree]:
    """Reads and verifies a model, and migrates it to the current format.

    Args:
        path: A model directory, or a zip archive of one.
        kind: The required kind, "fingerprinter" or "source"; empty for either.

    Returns:
        The header, whose "format_version" is the stored one, and the arrays.

    Raises:
        InputError: The model is missing, corrupt, too large, too new or of another kind.
    """
    if not path_exists(path):
        raise InputError(
            f"{path}: there is no such model. Give {_KIND_DESCRIPTIONS[kind]} from a run."
        )
    if is_directory(path):
        _require_header(path, path, kind)
    with download_if_remote(path, MAX_ARCHIVE_BYTES) as local_path:
        if local_path.is_dir():
            return _read_directory(local_path, path, kind)
        with create_temporary_directory() as temporary_directory:
            directory = _extract_archive(local_path, path, temporary_directory)
            _require_header(directory, path, kind)
            return _read_directory(directory, path, kind)


@contextlib.contextmanager
def translate_header_errors(path: StoragePath) -> Iterator[None]:
    """Raises a missing or ill-typed field of the header of `path` as a `CorruptModelError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise CorruptModelError(path, f"{HEADER_NAME} cannot be read") from None


def _require_header(directory: StoragePath, path: StoragePath, kind: str) -> None:
    if not path_exists(directory / HEADER_NAME):
        nested = (x for x in list_directory(directory) if path_exists(x / HEADER_NAME))
        hint = f"Give {_KIND_DESCRIPTIONS[kind]} from a run."
        if nested_path := next(nested, None):
            hint = f"Did you mean {nested_path}?"
        raise InputError(f"{path}: not a model, as it has no {HEADER_NAME}. {hint}")


def _read_directory(directory: Path, path: StoragePath, kind: str) -> tuple[dict[str, Any], Tree]:
    with translate_header_errors(path):
        header = json.loads((directory / HEADER_NAME).read_bytes())
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path}: has model format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade csi2q-jax."
            )
        if header["header_checksum"] != _hash_header(header):
            raise CorruptModelError(path, f"{HEADER_NAME} is changed")
        if kind not in ("", header["kind"]):
            stored_kind = _KIND_DESCRIPTIONS[header["kind"]]
            raise InputError(f"{path}: is {stored_kind}. Give {_KIND_DESCRIPTIONS[kind]}.")
        if not (checksums := header["checksums"]):
            raise CorruptModelError(path, f"{HEADER_NAME} lists no weights")
        files = _list_weights(directory)
        for name, checksum in checksums.items():
            if name not in files or _hash_file(files[name]) != checksum:
                status = "changed" if name in files else "missing"
                raise CorruptModelError(path, f"{name} is {status}")
        if version == 1:
            return migrate_model(header, load_arrays(directory / _WEIGHTS_PREFIX))
        contents = {x.removeprefix(_WEIGHTS_PREFIX): files[x].read_bytes() for x in checksums}
        return migrate_model(header, decode_checkpoint(contents))


def _list_weights(directory: Path) -> dict[str, Path]:
    files = sorted(filter(Path.is_file, (directory / _WEIGHTS_PREFIX).rglob("*")))
    return {file.relative_to(directory).as_posix(): file for file in files}


def _extract_archive(file: Path, path: StoragePath, destination: Path) -> Path:
    """Returns the model's directory, which an archive made by a user holds one level down."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            byte_count = sum(member.file_size for member in members)
            if byte_count > MAX_ARCHIVE_BYTES or len(members) > MAX_ARCHIVE_FILES:
                raise InputError(
                    f"{path}: unpacks to over {MAX_ARCHIVE_BYTES >> 30} GiB or "
                    f"{MAX_ARCHIVE_FILES:,} files, the limit for a model. Archive model/ alone."
                )
            archive.extractall(destination)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        UnicodeDecodeError,
        OSError,
    ) as error:
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        raise_if_unpacking_failed(error, path)
        raise InputError(
            f"{path}: not a model, or an archive that is damaged or truncated ({error}). Give a "
            "model's directory, or a complete .zip of it."
        ) from None
    headers = sorted(destination.rglob(HEADER_NAME), key=lambda file: (len(file.parts), file))
    return headers[0].parent if headers else destination


def _hash_header(header: dict[str, Any]) -> str:
    """Excludes the card's `about`, which gains the test scores after the model is saved."""
    fields = {key: value for key, value in header.items() if "checksum" not in key}
    fields["card"] = header.get("card", {}) | {"about": None}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _hash_file(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
