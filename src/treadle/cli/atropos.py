"""`treadle atropos`."""


def atropos() -> None:
    """Run an Atropos environment file."""
    raise NotImplementedError
