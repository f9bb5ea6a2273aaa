"""Finds out whether a source's replies are a few labels."""

from collections.abc import Iterable, Mapping

_MOST_LABELS, _LONGEST_LABEL = 1000, 100


class ShortReplies:
    """Collects the different replies, for as long as they are few and short."""

    def __init__(self) -> None:
        self.prompts: dict[str, list[int]] | None = {}
        """For each reply, the keys of up to two prompts that got it. None if they are no labels."""

    def add(self, reply: str, prompts: Iterable[int]) -> None:
        if self.prompts is None or not reply.strip():
            return
        if len(reply) > _LONGEST_LABEL or len(self.prompts) > _MOST_LABELS:
            self.prompts = None
            return
        known = self.prompts.get(reply.strip(), [])
        self.prompts[reply.strip()] = sorted({*known, *prompts})[:2]

    @classmethod
    def joined(cls, several: Iterable[Mapping[str, list[int]] | None]) -> "ShortReplies":
        """Join the `prompts` of several shards or sources."""
        whole = cls()
        for each in several:
            if each is None:
                whole.prompts = None
            for reply, prompts in (each or {}).items():
                whole.add(reply, prompts)
        return whole

    def labels(self, rows: int, is_classifier: bool) -> list[str] | None:
        """Return the replies if they may be saved with a model.

        A reply that only one prompt got may be somebody's private answer, even if its row has
        copies. It is a label only if the job says that it trains a classifier.
        """
        if self.prompts is None or len(self.prompts) < 2:
            return None
        all_recur = all(len(prompts) > 1 for prompts in self.prompts.values())
        if is_classifier or (all_recur and len(self.prompts) <= rows / 2):
            return sorted(self.prompts)
        return None
