"""Exit statuses, and the errors that are shown as a message without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

CRASHED = 1  # running it again may help
MISTAKE = 2  # running it again will not help until the user acts
INTERRUPTED = 75  # stopped on request, with its work saved (EX_TEMPFAIL)


class UserError(Exception):
    """A fault that the user can cure. Its message names the file, the cause and the cure."""

    status = MISTAKE


class PassingFault(UserError):
    """The machine has failed in a way that may pass, so a restart is worth trying."""

    status = CRASHED


def first_line(error: Exception) -> str:
    """Returns the start of another library's error, to quote as the cause in one of ours."""
    return str(error).strip().partition("\n")[0][:300]


@contextmanager
def explaining_paths() -> Iterator[None]:
    """Turns a wrong path or a missing permission into a `UserError`."""
    try:
        yield
    except (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise UserError(
            f"{error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error
