"""Fetching a model's files from Hugging Face, and saying why that failed."""

import os
from contextlib import suppress
from functools import partialmethod
from pathlib import Path

from seqloom.errors import InputError, import_extra

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def download(name: str, files: list[str]) -> Path:
    """Return the folder of those of the files that it has. Offline, that may lack some."""
    try:
        hub = import_extra("huggingface_hub", "bert")
        bar = import_extra("huggingface_hub.utils", "bert").tqdm

        class Progress(bar):  # type: ignore[misc, valid-type]
            """It shows only once there is something to wait for."""

            __init__ = partialmethod(bar.__init__, delay=1)

        return Path(hub.snapshot_download(name, allow_patterns=files, tqdm_class=Progress))
    except Exception as error:  # its errors come from whichever HTTP library it is built on
        raise InputError(f"{name} is not a folder here, and {_cause_of(error, name)}") from error


def is_known_to_lack(name: str, file: str) -> bool:
    """Tell whether a file that `download` did not give is one that the hub does not have."""
    hub = import_extra("huggingface_hub", "bert")
    with suppress(Exception):  # newer versions cache the list of a model's files
        return file not in (entry.path for entry in hub.get_cached_repo_tree(name))
    with suppress(Exception):  # older ones cache the answer to this
        hub.hf_hub_download(name, file)
    return hub.try_to_load_from_cache(name, file) is hub._CACHED_NO_EXIST


def _cause_of(error: BaseException, name: str) -> str:
    """The hub gives a stranger the same answer for a private model as for none at all."""
    errors = [error]
    while errors[-1].__cause__:
        errors.append(errors[-1].__cause__)
    kinds = {type(x).__name__ for x in errors}
    statuses = {getattr(getattr(x, "response", None), "status_code", None) for x in errors} - {None}
    if "GatedRepoError" in kinds:
        return (
            f"on Hugging Face it is gated: accept its terms at huggingface.co/{name}, and {_LOG_IN}"
        )
    if "RepositoryNotFoundError" in kinds or statuses & {401, 403, 404}:
        return (
            "Hugging Face has no such model that is open to you: check the spelling or, if it is "
            f"private, {_LOG_IN}, with a token that may read it"
        )
    if isinstance(error, FileNotFoundError) and not statuses:
        is_offline = "OfflineModeIsEnabled" in kinds or os.environ.get("HF_HUB_OFFLINE") == "1"
        remedy = "unset HF_HUB_OFFLINE" if is_offline else "check the connection to Hugging Face"
        return f"the cache has no whole copy of it: {remedy}, or give the model's folder"
    return "Hugging Face did not supply it: " + str(error).strip().partition("\n")[0]
