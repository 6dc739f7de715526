"""Text for the ledger and for operators: safe to store, and free of secrets."""

import re

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,200}:)[^\s/]{1,500}@")
# Hiding every "a" or "1234" would garble messages, and so give the secret away.
_SHORTEST_HIDDEN = 6
_secrets: set[str] = set()


def storable(text: str) -> str:
    """Replace what Postgres refuses in text and jsonb: NUL and lone surrogates."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def remember_secret(secret: str) -> None:
    if len(secret) >= _SHORTEST_HIDDEN:
        _secrets.add(secret)


def redact(text: str) -> str:
    """Hide the process's secrets, which servers and drivers like to quote back."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _URL_PASSWORD.sub(r"\1***@", text)


def excerpt(text: str, limit: int) -> str:
    """Text fit for the ledger: storable, free of secrets and at most `limit` characters long."""
    # The margin keeps a secret whole, and so recognisable, when it straddles the cut.
    text = storable(redact(text[: limit + 1000]))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def one_line(error: BaseException) -> str:
    return " ".join(redact(str(error) or type(error).__name__).split())


def counted(number: int, one: str, many: str = "") -> str:
    """As in "1 row" and "2,000 rows"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"
