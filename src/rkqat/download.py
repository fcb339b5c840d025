import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path

from rkqat.errors import RkqatError
from rkqat.storage import replacing


def download(url: str, path: Path) -> None:
    """Fetches the file unless it is there. A broken transfer leaves nothing behind."""
    if path.exists():
        return
    try:
        with replacing(path) as scratch, urllib.request.urlopen(url, timeout=30) as response:
            with scratch.open("wb") as file:
                shutil.copyfileobj(response, file)
            if response.length:
                raise OSError(f"the connection closed {response.length} bytes early")
    except (OSError, HTTPException) as error:
        raise RkqatError(
            f"Could not download {path.name} ({error}). Get {url} and save it as {path}"
        ) from error
