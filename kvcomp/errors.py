"""The error for work that kvcomp cannot do exactly."""


class UnsupportedError(NotImplementedError):
    """A model, cache or option that kvcomp cannot compute exactly, and so refuses."""
