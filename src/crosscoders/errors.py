"""The package's errors. Each is a `ValueError` whose message names the cause and the remedy."""


class ConfigError(ValueError):
    """A setting is out of range, or contradicts another."""


class DataError(ValueError):
    """Activations or weights are empty, misshapen or not finite."""


class FormatError(ValueError):
    """A folder does not hold what this package wrote, or holds something that it must not touch."""


class DivergedError(ValueError):
    """Training blew up, so there is no dictionary to return."""
