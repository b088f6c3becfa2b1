"""Exit statuses, and the errors that are shown as a message without a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from hvdac.util.credentials import masked

CRASHED = 1  # running it again may help
MISTAKE = 2  # running it again will not help until the user acts
INTERRUPTED = 75  # stopped on request, with its work saved (EX_TEMPFAIL)


class UserError(Exception):
    """A fault that the user can cure. Its message names the file, the cause and the cure."""

    status = MISTAKE

    def __init__(self, message: str) -> None:
        super().__init__(masked(message))


class TransientError(UserError):
    """The machine has failed in a way that may pass, so a restart is worth trying."""

    status = CRASHED


def first_line(error: Exception) -> str:
    """Returns the start of another library's error, to quote as the cause in one of ours."""
    return masked(str(error)).strip().partition("\n")[0][:300]


def summary(error: Exception) -> str:
    """Returns an error's type, with the first line of any message."""
    message = first_line(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


@contextmanager
def explaining_paths() -> Iterator[None]:
    """Turns a wrong path or a missing permission into a `UserError`."""
    try:
        yield
    except OSError as error:
        kinds = PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError
        if not isinstance(error, kinds) and error.errno not in (errno.ENAMETOOLONG, errno.ELOOP):
            raise
        raise UserError(
            f"{error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises the errors of Python's allocator, and of torch's for GPUs and CPUs."""
    is_torchs = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return is_torchs or isinstance(error, MemoryError)


@contextmanager
def explaining_memory(what: object) -> Iterator[None]:
    """Turns a lack of memory for `what`, such as a file, into a `UserError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"There is too little memory for {what}. Allow more memory, use fewer ranks or "
            "workers, or cut long recordings into parts."
        ) from error
