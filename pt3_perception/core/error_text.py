"""A sentence for any exception, for a report or a log that a user reads."""

from __future__ import annotations

from pt3_perception.core.errors import InputError


def describe_error(error: BaseException) -> str:
    """The cause of `error`, and what to do about it."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "the process ran out of memory. Free some, or lower --jobs, and repeat the command"
    if isinstance(error, OSError) and error.strerror:
        location = f"{error.filename}: " if error.filename else ""
        return f"{location}{error.strerror}. Check the path, its permissions and the free space"
    detail = f": {error}" if str(error) else ""
    return (
        f"pt3 failed with an internal {type(error).__name__}{detail}. Repeat the command; if it "
        "fails again, report it as a bug with the traceback from the log"
    )
