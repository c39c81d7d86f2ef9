"""The base classes of errors that are shown to users without a traceback."""


class InputError(Exception):
    """A file, option or request is invalid. The message names the cause.

    The message may quote the input, so an error from a hidden run must not leave the site.
    """


class TransientError(InputError):
    """The server is unreachable or unavailable, so the same request may succeed later."""


def build_missing_extra_error(feature: str, error: ModuleNotFoundError, extra: str) -> InputError:
    """Return the error for a `feature` whose library, which `extra` installs, is absent."""
    return InputError(
        f"{feature} needs {error.name}, which comes with the extra '{extra}'. "
        f'In a checkout of Housecall, run: pip install ".[{extra}]"'
    )
