"""`treadle serve`."""


def serve() -> None:
    """Serve outside trainers."""
    raise NotImplementedError
