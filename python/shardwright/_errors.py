"""The library's errors. The native module raises them by name."""

import builtins


class Error(RuntimeError):
    """The base of all the others. It is a RuntimeError, as PyTorch's errors are."""


class ShapeError(Error, ValueError):
    """A shape or a cut does not fit the call. Nothing was sent or written."""


class UsageError(Error, ValueError):
    """A call breaks its contract in another way. Nothing was written."""


class LimitError(Error):
    """A size is past one of the library's limits."""


class MismatchError(Error):
    """Ranks disagree on a call."""


class PeerError(Error):
    """Another rank has failed, died or left."""


class TimeoutError(PeerError, builtins.TimeoutError):
    """Another rank did not come by the deadline."""


class BackendError(Error):
    """A call of the operating system's failed."""
