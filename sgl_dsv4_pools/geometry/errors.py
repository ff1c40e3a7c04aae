"""The error for input that its author can correct."""


class ConfigError(ValueError):
    """A file, flag or value cannot be used. The message names the cause and the way out."""
