"""The exceptions of the package."""


class Error(Exception):
    """A model could not be loaded or called."""


class CompileError(Error):
    """The compiler refused its input. The message holds its diagnostics."""
