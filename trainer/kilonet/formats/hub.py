"""Fetches a model's files from Hugging Face's hub, into that library's own cache."""

from pathlib import Path

from kilonet.errors import InputError

_PREFIXES = ("hf:", "hf-hub:", "hf_hub:")


def repository_in(name: str | Path) -> str | None:
    """The OWNER/NAME[@REVISION] of a name such as hf:timm/resnet18.a1_in1k, or None if it is not on the hub."""
    return str(name).partition(":")[2] if str(name).lower().startswith(_PREFIXES) else None


def fetch(repository: str, file: str) -> Path:
    """Downloads one file of a repository unless it is cached, and returns its path."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(f"hf:{repository}: needs huggingface_hub; pip install '.[hub]'") from None
    name, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(name, file, revision=revision or None))
    except errors.LocalEntryNotFoundError as error:
        problem = f"{file} is not in the cache, and the hub does not give it ({_first_line(error.__cause__ or error)})"
    except errors.EntryNotFoundError:
        problem = f"has no {file}, and kilonet reads timm's models only as safetensors"
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        problem = "there is no such model on the hub, or it needs a login"
    except Exception as error:  # the library lets its HTTP client's errors through, and has changed client before
        problem = f"cannot be fetched: {_first_line(error)}"
    raise InputError(f"hf:{repository}: {problem}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
