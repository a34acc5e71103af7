"""The library's own errors."""


class HvpError(Exception):
    """Base of every error that hvp_tf raises itself."""


class UnsupportedOpError(HvpError):
    """The graph holds an op through which the answer cannot be made right."""


class InputError(HvpError, ValueError):
    """An argument has a value that cannot be used."""


class InputTypeError(InputError, TypeError):
    """An argument is of the wrong kind, or there are too many or too few."""


class FinalizedGraphError(HvpError, RuntimeError):
    """Ops were needed after the graph had been finalised."""
