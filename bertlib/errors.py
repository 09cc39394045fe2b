"""The one exception for faults that the user can mend."""


class UserError(ValueError):
    """Bad input. The message gives the file, place, cause and remedy; scripts show it alone."""
