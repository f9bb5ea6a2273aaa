"""Detects test-set contamination: evaluation rows whose prompt the model was trained on."""

import dataclasses
import itertools

from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.origins import PromptKeys
from determined_llm.data.tokens.overlap import find_trained, name_rows, read_origins
from determined_llm.inference.inputs import template_of
from determined_llm.inference.model import InferenceModel
from determined_llm.models.lineage import trained_prompts
from determined_llm.utils.console import log


@dataclasses.dataclass
class Overlap:
    """Which of the scored rows have a prompt that the model was trained on."""

    rows: int = 0
    """The number of rows that were compared."""
    places: list[str] = dataclasses.field(default_factory=list)
    """The location in the input of each row that was trained on, such as `line 4`."""
    unlisted: frozenset[str] = frozenset()
    """The names of the training sources whose prompts are unknown, and so were not checked."""

    def counts(self) -> dict[str, int]:
        """Return the counts `rows_in_training` and `rows_unchecked`, omitting any that is 0.

        If any training source is `unlisted`, all rows that were not found count as unchecked.
        """
        unchecked = self.rows - len(self.places) if self.unlisted else 0
        counts = {"rows_in_training": len(self.places), "rows_unchecked": unchecked}
        return {name: count for name, count in counts.items() if count}

    def tell(self, model: str) -> None:
        """Log the contaminated rows and the unchecked sources. `model` is the model's name."""
        if self.places:
            log.warning(
                "%s of %s rows also stand in the data that %s was trained on, so the scores "
                "flatter it. Remove them from one of the two: %s.",
                f"{len(self.places):,}",
                f"{self.rows:,}",
                model,
                name_rows(self.places),
            )
        if self.unlisted:
            sources = ", ".join(sorted(self.unlisted))
            log.info("The rows were not compared with %s, which %s learned from.", sources, model)


def find_in_input(model: InferenceModel) -> Overlap:
    """Compare the job's input with the prompts that `model` was trained on.

    Models that this library trains are saved with hashes of their training prompts. The result is
    empty if those prompts are unknown, as when another tool trained the model.
    """
    job = model.job
    trained = trained_prompts(model.spec.location)
    if not (trained and job.input):
        return Overlap()
    opened = open_source(job.input, "hyperparameters.input", "test")
    template = template_of(job.generation)
    layouts = Layouts(job.input.columns, prefer_text=False, for_prompts=True, template=template)
    origins = read_origins(opened, layouts, lines_are_prompts=job.generates)
    # Check only a chat's last prompt, which is the one answered, unless perplexity is computed.
    # Perplexity scores every reply of the chat, so then all of its prompts are checked.
    last_alone = not job.scores_perplexity
    questions: list[PromptKeys] = []
    for origin, _ in itertools.islice(origins, job.evaluation.rows):
        questions += origin.questions(last_alone=last_alone)
    rows = len({question.place for question in questions})
    return Overlap(rows, find_trained(questions, trained), trained.unlisted)
