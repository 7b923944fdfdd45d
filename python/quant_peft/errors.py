"""The exceptions of the package."""


class Error(Exception):
    """A model could not be loaded or called."""


class CompileError(Error):
    """The compiler refused its input. The message holds its diagnostics."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed. The message says how to install it."""
