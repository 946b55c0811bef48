"""The model being served, which is always what its file last held."""

from collections.abc import Callable
from pathlib import Path

from everlearn.core.draft import Draft
from everlearn.core.loaded_model import LoadedModel
from everlearn.core.model_file import RETRY_SECONDS, FollowedFile
from everlearn.errors import EverlearnError
from everlearn.images.views import RegionLike
from everlearn.model.model import Model

PATIENCE = 1
MOST_AUTHORS = 1000


class ServedModel(FollowedFile[LoadedModel]):
    def __init__(
        self,
        path: Path,
        loaded: LoadedModel,
        backbone: str | None,
        region: RegionLike | None = None,
    ) -> None:
        """`loaded` has the settings for a file that does not exist yet."""
        super().__init__(
            path,
            loaded.within(region),
            stamp=(),
            reopen=lambda last: last.reopened(path, backbone).within(region),
            warning="Serving the model as it was.",
        )
        self.authors: dict[str, str] = {}
        """Who asked for the latest changes, by version. A model file is shared, so it has none."""

    def current(self) -> LoadedModel:
        """Nothing changes it, so it may be used for as long as a request takes."""
        self.refresh(retry_after=RETRY_SECONDS)
        return self.model

    def change(
        self, change: Callable[[Draft], object], version: str | None = None, by: str | None = None
    ) -> Model:
        """Change the model and save it. If a version is given, the model must still have it.

        Raises `Busy` if another writer has the file, and `UnusableFile` if it is damaged.
        """
        with self.editing(PATIENCE) as draft:
            if version not in (None, draft.model.card.version):
                raise EverlearnError(
                    "The model has changed meanwhile, so nothing was done. Look at it again first."
                )
            earlier = {entry.version for entry in draft.model.card.history}
            change(draft)
        saved = draft.model
        if saved.card.version not in earlier:  # an undo goes back to another's version
            self._note_author(saved.card.version, by)
        del draft  # or its fitted head would be in memory beside the one that is about to open
        self.refresh()
        return saved

    def _note_author(self, version: str, by: str | None) -> None:
        authors = self.authors | {version: by or ""}
        self.authors = {key: who for key, who in list(authors.items())[-MOST_AUTHORS:] if who}
