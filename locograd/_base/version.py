"""The package's version, which the client and its workers must share."""

__version__ = "0.2.0.dev0"
