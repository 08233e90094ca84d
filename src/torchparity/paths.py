"""Taking a machine's folders out of text that people share."""

import re

# From a slash that starts a word to the last slash of the line, since a folder's name may hold spaces and quotes.
_FOLDERS = re.compile(r"""(?<![^\s'"`=(\[{,:;<])/+(?=[^\s/])(?:.*/)?""")


def without_folders(text: str) -> str:
    """`text` with an absolute path cut down to its file name."""
    return _FOLDERS.sub("", text)
