"""User-facing errors."""


class InputError(ValueError):
    """A scan, file or setting is invalid. The message gives the cause and what to change."""


def is_keyboard_interrupt(error: BaseException | None) -> bool:
    """Whether Ctrl-C is in `error`'s cause chain: a Numba kernel wraps it in a SystemError."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None
