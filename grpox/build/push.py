"""Uploads an exported folder to the Hugging Face hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from grpox.core.errors import UserError, require
from grpox.runtime import activity
from grpox.runtime.redaction import redact

_FILES_OF_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


def check_repository(name: str) -> None:
    """Stops unless the user is logged in, and the repository is new or empty.

    The files of an earlier model would stay beside the new ones, and might be loaded instead.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id

    require(
        isinstance(name, str) and name.count("/") == 1,
        f"--push is {name!r}, but must name a repository of the hub as OWNER/NAME.",
    )
    with _explaining(f"Cannot push to {name}", "Check the name, and log in with `hf auth login`."):
        validate_repo_id(name)
        hub = HfApi()
        hub.whoami()
        files = hub.list_repo_files(name) if hub.repo_exists(name) else []
    require(
        set(files) <= _FILES_OF_A_NEW_REPOSITORY,
        f"{name} already holds files. Give --push a new or empty repository.",
    )


def upload(folder: Path, name: str) -> None:
    """Uploads the folder. A repository that does not exist yet is made private."""
    from huggingface_hub import HfApi

    advice = f"The export is whole. To try again, run `hf upload --private {name} {folder}`."
    with _explaining(f"The upload to {name} failed", advice), activity.doing("Uploading"):
        hub = HfApi()
        hub.create_repo(name, private=True, exist_ok=True)
        hub.upload_folder(repo_id=name, folder_path=folder, commit_message="Upload from grpox")


@contextlib.contextmanager
def _explaining(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors, and those of its HTTP clients, share no class.
        raise UserError(f"{failure}: {redact(str(error))}\n{advice}") from None
