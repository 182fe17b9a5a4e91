"""Errors that the user can mend. The command line shows them without a traceback."""


class DataError(ValueError):
    """A wrong argument or unusable data. The message names the cause and the remedy."""


class MissingFileError(DataError, FileNotFoundError):
    """A file or folder that is not there."""


class SourceError(DataError):
    """A server or an archive has failed. No sample is to blame, so none is dropped for it."""


class RefusedError(SourceError):
    """The user may not read or write a file: permission is denied, or the credentials are wrong."""


class UnreachableError(SourceError):
    """A server failed or did not answer, also when asked again. A later try may succeed."""


class UnknownArgumentError(DataError, TypeError):
    """A keyword that the DataModule does not take."""


class SampleError(DataError, RuntimeError):
    """The user's own code failed on a sample. The original error is the cause."""
