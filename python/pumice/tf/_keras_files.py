"""Reads a `.keras` file with Keras's own loader, in the safe mode, which runs no code that the file holds."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from pumice._errors import ModelError, UnsupportedError

_HDF5_SIGNATURE = b"\x89HDF"


def _require_archive(path: Path) -> None:
    """Keras would report most of these faults as a missing file."""
    try:
        with path.open("rb") as file:
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                raise ModelError(f"{str(path)!r} is in Keras's old HDF5 format; load it with Keras, and save it again")
            if not zipfile.is_zipfile(file):
                raise ModelError(f"{str(path)!r} is cut short or is no Keras file: it is not a whole ZIP archive")
            # Keras ignores a checksum that fails, and would load the damaged weights.
            if damaged := zipfile.ZipFile(file).testzip():
                raise ModelError(f"{str(path)!r} is damaged: the checksum of {damaged!r} is wrong")
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
        raise ModelError(f"{str(path)!r} is damaged: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot open {str(path)!r}: {error.strerror}") from None


def read_keras_file(path: Path) -> Any:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise UnsupportedError(f"a .keras file needs Keras to run on TensorFlow, but KERAS_BACKEND is {backend!r}")
    if not path.is_dir():
        _require_archive(path)
    with tempfile.TemporaryDirectory() as folder:
        # Keras insists on the lower case, and would take a relative path such as hf://... for an address.
        is_accepted = path.suffix == ".keras" or path.is_dir()
        local = path.absolute() if is_accepted else shutil.copyfile(path, Path(folder, "model.keras"))
        try:
            return keras.saving.load_model(local, compile=False, safe_mode=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can make Keras, h5py or zipfile raise anything
            raise ModelError(f"Keras cannot load {str(path)!r}: {str(error) or type(error).__name__:.1000}") from None
