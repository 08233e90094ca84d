"""Reading files that people edit, however their editor saved them."""

import codecs
from pathlib import Path

from torchparity.errors import TorchparityError


def read_edited_text(path: Path) -> str:
    """Without a byte-order mark. Line ends are left as they are."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise TorchparityError(f"Cannot read {path}: {error.strerror}.") from None
    # PowerShell's `>` and Notepad's "Unicode" write UTF-16.
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise TorchparityError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
