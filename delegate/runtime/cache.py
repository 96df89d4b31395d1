"""The user's cache folder, and the version that its entries belong to."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("delegate", appauthor=False)


def version() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("delegate")
    except metadata.PackageNotFoundError:
        return "(not installed)"
