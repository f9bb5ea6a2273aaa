"""Pushes an exported model to the Hugging Face Hub in one commit that replaces any older model.

Each export includes a listing file, which names the export's files. On a later push, that file
shows which files in the repository came from an export, and whether the model card was edited.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError

from determined_llm.records.run_folder import PROMPTS_FILE
from determined_llm.storage.listing import LISTING_FILE, MODEL_CARD, has_edited_card, listed_files
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

_KEY = "hyperparameters.export.hub"
# Top-level files of an older model or tokenizer, which a loader would mix with the new files.
_TOKENIZER_FILES = re.compile(
    r"chat_template\.(jinja|json)|(added_tokens|special_tokens_map)\.json|tokenizer\.model"
)
_MODEL_FILES = re.compile(
    r"(adapter_model|model|pytorch_model|consolidated|tf_model|flax_model)(-\d+-of-\d+|\.\w+)?"
    r"\.(safetensors|bin|pth|h5|msgpack)(\.index\.json)?"
    r"|(adapter|generation)_config\.json|[^/]+\.gguf"
)


class HubRepository:
    """The Hub repository that an export is pushed to. It is private unless `is_public` is set.

    The constructor contacts the Hub, and raises `UserError` if the repository is public although
    `is_public` is false. The export thus fails before any work is done.
    """

    def __init__(self, name: str, is_public: bool) -> None:
        self._name = name
        self._is_public = is_public
        self._hub = HfApi()
        with self._explaining():
            if "/" not in name:
                self._name = f"{outages.retry(self._hub.whoami)['name']}/{name}"
            with contextlib.suppress(RepositoryNotFoundError):
                outages.retry(self._refuse_if_public)

    def push(self, folder: Path) -> None:
        """Upload the export in this folder, creating the repository if need be.

        The same commit deletes the model and tokenizer files that a loader would mix with the new
        ones. A model card that someone wrote on the Hub stays.
        """
        with self._explaining():
            outages.retry(lambda: self._commit(folder))
        log.info("Pushed it to %s on the Hub.", self._name)

    def _refuse_if_public(self) -> None:
        if not self._hub.model_info(self._name).private and not self._is_public:
            raise UserError(
                f"{_KEY}: {self._name} is public, so anyone could download the model. Name a "
                "private repository, or add --public (in a job, `export.public: true`)."
            )

    def _commit(self, folder: Path) -> None:
        self._hub.create_repo(self._name, private=not self._is_public, exist_ok=True)
        self._refuse_if_public()  # Check again: it may have been created or made public since.
        held = set(self._hub.list_repo_files(self._name))
        new = listed_files(folder)
        # Never upload the prompt hashes, with which anyone could test for a training prompt.
        new.discard(PROMPTS_FILE)
        stale = _stale_files(held, new)
        # If the new GGUF has no Modelfile, delete one that we pushed for the old model.
        if "model.gguf" in new and "Modelfile" in held - new:
            stale |= {"Modelfile"} & self._files_pushed_before(held)
        if MODEL_CARD in held & new and not has_edited_card(folder) and self._has_own_card(held):
            new.remove(MODEL_CARD)
            log.info("%s keeps its own %s. Delete that to get ours.", self._name, MODEL_CARD)
        additions = [CommitOperationAdd(name, folder / name) for name in sorted(new)]
        deletions = [CommitOperationDelete(name) for name in sorted(stale)]
        self._hub.create_commit(self._name, [*deletions, *additions], commit_message="Export")

    def _files_pushed_before(self, held: set[str]) -> set[str]:
        if LISTING_FILE not in held:
            return set()
        with tempfile.TemporaryDirectory() as scratch:
            self._hub.hf_hub_download(self._name, LISTING_FILE, local_dir=scratch)
            return listed_files(Path(scratch))

    def _has_own_card(self, held: set[str]) -> bool:
        """Whether someone wrote or edited the card that is on the Hub."""
        if LISTING_FILE not in held:
            return True
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(EntryNotFoundError):
            for name in (LISTING_FILE, MODEL_CARD):
                self._hub.hf_hub_download(self._name, name, local_dir=scratch)
            return has_edited_card(Path(scratch))
        return True

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # huggingface_hub's and httpx's errors share no base class.
            problem = f"{_KEY}: cannot push to {self._name}: {first_line(error)}"
            remedy = "Check the name, and that HF_TOKEN may write."
            raise outages.explain(error, problem, remedy) from None


def _stale_files(held: set[str], new: set[str]) -> set[str]:
    """Return the repository's files (`held`) to delete when the `new` files are uploaded.

    If only a tokenizer is uploaded, the model's files are kept.
    """
    patterns = [_TOKENIZER_FILES, _MODEL_FILES] if "config.json" in new else [_TOKENIZER_FILES]
    stale = {name for name in held - new if any(each.fullmatch(name) for each in patterns)}
    if "model.gguf" in stale:  # Delete the Modelfile too, since it refers to that file.
        stale |= held & {"Modelfile"}
    return stale
