"""Finding objects by words."""

from collections.abc import Sequence

from frcnn.utils.errors import SettingError


def as_words(given: str | Sequence[str]) -> tuple[str, ...]:
    """A list's items as they are, or the parts of one text between its commas."""
    words = [word.strip() for word in (given.split(",") if isinstance(given, str) else given)]
    if not (words := list(filter(None, words))):
        raise SettingError('give at least one word, as in "lemon, kiwi"')
    if len({word.casefold() for word in words}) < len(words):
        raise SettingError(f"each word is a class, so give it only once, unlike in {', '.join(words)}")
    return tuple(words)
