"""A folder in object storage, which is reached through fsspec."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote

from hvdac.util.credentials import MASK, masked
from hvdac.util.errors import TransientError, UserError

_TIMES = "LastModified", "last_modified", "mtime"  # as S3, Azure and the others call it


def is_url(place: object) -> bool:
    return isinstance(place, str) and "://" in place


class Remote:
    """The objects under a URL such as s3://bucket/corpus. An object appears whole or not at all."""

    def __init__(self, url: str) -> None:
        self.url = masked(url.rstrip("/"))  # for messages
        # A library may quote the password by itself, where nothing would know it for one.
        self._passwords = re.findall(r"://[^/:]*:(.+)@", url)
        try:
            import fsspec

            self._system, self._root = fsspec.url_to_fs(url.rstrip("/"), skip_instance_cache=True)
        except ImportError as error:
            raise UserError(
                f"{self.url} needs a package that is not installed ({error}). For S3, run pip "
                "install 'hvdac[s3]'."
            ) from error
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self.url}: {self._cause(error)}. Give a folder, or a URL such as s3://BUCKET/NAME."
            ) from None
        except Exception as error:  # some kinds of storage connect at once
            raise self._explained(error) from None

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Returns the size of everything directly under the URL, or in a folder there, by name."""
        root = f"{self._root}/{folder}" if folder else self._root
        with self._explaining():
            try:
                found = self._system.ls(root, detail=True)
            except FileNotFoundError:
                return {}
        inside = (one for one in found if one["name"].rstrip("/") != root or one["size"])
        return {one["name"].rstrip("/").rpartition("/")[2]: one["size"] for one in inside}

    def walk(self) -> Iterator[tuple[str, int, int]]:
        """Yields the name, size and time in nanoseconds of every object at any depth."""
        with self._explaining():
            found = self._system.find(self._root, detail=True)
        for path, facts in found.items():
            if path.startswith(f"{self._root}/") and not path.endswith("/"):
                time = next((facts[key] for key in _TIMES if key in facts), 0)
                seconds = time.timestamp() if isinstance(time, datetime) else time or 0
                yield path[len(self._root) + 1 :], facts["size"], round(seconds * 1e9)

    def chunks(self, name: str, size: int) -> Iterator[bytes]:
        with self._explaining(), self._system.open(f"{self._root}/{name}", "rb") as file:
            while chunk := file.read(size):
                yield chunk

    def read(self, name: str) -> bytes | None:
        with self._explaining():
            try:
                return bytes(self._system.cat_file(f"{self._root}/{name}"))
            except FileNotFoundError:
                return None

    def write(self, name: str, data: bytes) -> None:
        with self._explaining():
            self._make_folder_of(name)
            self._system.pipe_file(f"{self._root}/{name}", data)

    def remove(self, name: str) -> None:
        with self._explaining():
            self._system.rm_file(f"{self._root}/{name}")

    def download(self, name: str, path: Path) -> None:
        with self._explaining():
            self._system.get_file(f"{self._root}/{name}", str(path))

    def upload(self, path: Path, name: str) -> None:
        with self._explaining():
            self._make_folder_of(name)
            self._system.put_file(str(path), f"{self._root}/{name}")

    def remove_folder(self, name: str) -> None:
        with suppress(Exception):  # only a storage with real folders has one
            self._system.rmdir(f"{self._root}/{name}")

    def _make_folder_of(self, name: str) -> None:
        """Makes a folder where the storage has real ones. In S3 that would make a bucket."""
        if not self._system.async_impl:
            self._system.makedirs(f"{self._root}/{name}".rpartition("/")[0], exist_ok=True)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each kind of storage has exceptions of its own
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # it is the local disk
            raise self._explained(error) from None  # whose own text may hold the password

    def _explained(self, error: Exception) -> UserError:
        is_final = isinstance(error, PermissionError | FileNotFoundError)
        kind = UserError if is_final or "Credentials" in type(error).__name__ else TransientError
        return kind(
            f"{self.url}: {self._cause(error)}. Check the URL, the credentials and the network, "
            "and run the command again."
        )

    def _cause(self, error: Exception) -> str:
        text = str(error).rstrip(".")
        for password in self._passwords:
            for part in (password, unquote(password), *re.split(r"[/@:?#]", password)):
                text = text.replace(part, MASK) if len(part) > 2 else text
        return text
