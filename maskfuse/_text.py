"""Text from a model is untrusted: it must reach a terminal or a log as plain characters."""


def printable(text: str) -> str:
    """The text with control and format characters spelled out, as in `\\x1b`."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode("ascii") for c in text)


def one_line(text: str) -> str:
    return printable(" ".join(part.strip() for part in text.split("\n") if part.strip()))


def summary(error: object, limit: int = 240) -> str:
    """Another library's error, short enough to quote in ours."""
    text = one_line(str(error)) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
