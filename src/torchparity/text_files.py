"""Reading files that people edit."""

from pathlib import Path

from torchparity.errors import TorchparityError


def read_edited_text(path: Path) -> str:
    """Without a byte-order mark. Line ends are left as they are."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise TorchparityError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise TorchparityError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
