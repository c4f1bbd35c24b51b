"""Wording that messages, logs and reports share."""


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def shorten(text: str, limit: int) -> str:
    """Keeps the start and the end."""
    half, extra = limit // 2, len(text) - limit
    if extra <= 0:
        return text
    return f"{text[:half]}\n[{plural(extra, 'character')} left out]\n{text[-half:]}"
