"""Taking passwords and tokens out of URLs, and out of what installers print about them."""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from torchparity.errors import TorchparityError

_URL = re.compile(r"(?P<scheme>[\w+]+://)(?:(?P<user>[^/?#]*)@)?(?P<place>[^?#]*)(?:\?(?P<query>[^#]*))?")
# In running text: a user and password, a query (pip prints one without its host too), and conda's /t/TOKEN.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\")]+|/t/[\w-]+(?=/)")
# A shorter word, such as the user "me", is part of too many others.
_SHORTEST_SECRET = 4


def public_url(index: str) -> str:
    """`index` without its user, password, query and fragment. pip also takes a folder."""
    if not (url := _URL.match(index.strip())):
        return index
    if url["scheme"] != "file://" and "@" in url.string[url.start("place") :]:
        raise TorchparityError(
            "Cannot tell where the password in --index-url ends. In a password, write / ? # as %2F %3F %23; "
            "after the host, write @ as %40."
        )
    return url["scheme"] + url["place"]


def secrets_in(arguments: Iterable[str]) -> list[str]:
    """The credentials in the URLs among `arguments`, in each spelling that a tool may print. The longest come first."""
    parts: list[str] = []
    for url in filter(None, map(_URL.search, arguments)):
        parts += (url["user"] or "").split(":", 1)
        parts += [pair.partition("=")[2] or pair for pair in (url["query"] or "").split("&")]
    spellings = {spelling for part in parts for spelling in (part, unquote(part), quote(unquote(part), safe=""))}
    return sorted((secret for secret in spellings if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, "****")
    return _CREDENTIALS.sub("", text)
