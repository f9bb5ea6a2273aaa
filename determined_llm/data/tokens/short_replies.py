"""Finds out whether a source's replies are a few labels, such as "yes" and "no".

Such labels are saved with the model, so that inference can choose among them.
"""

from collections.abc import Iterable, Mapping

_MOST_LABELS = 1000
_LONGEST_LABEL = 100


class ShortReplies:
    """Collects the different replies, for as long as they are few and short."""

    def __init__(self) -> None:
        self.prompts: dict[str, list[int]] | None = {}
        """For each reply, the keys of up to two prompts that got it.

        It is None once the replies have proved too many or too long to be labels.
        """

    def add(self, reply: str, prompts: Iterable[int]) -> None:
        """Note a reply, with the keys of the prompts that got it."""
        if self.prompts is None or not reply.strip():
            return
        if len(reply) > _LONGEST_LABEL or len(self.prompts) > _MOST_LABELS:
            self.prompts = None
            return
        known = self.prompts.get(reply.strip(), [])
        self.prompts[reply.strip()] = sorted({*known, *prompts})[:2]

    @classmethod
    def joined(cls, several: Iterable[Mapping[str, list[int]] | None]) -> "ShortReplies":
        """Return the replies of several shards or sources together, given `prompts` of each."""
        whole = cls()
        for each in several:
            if each is None:
                whole.prompts = None
            for reply, prompts in (each or {}).items():
                whole.add(reply, prompts)
        return whole

    def labels(self, rows: int, is_classifier: bool) -> list[str] | None:
        """Return the sorted distinct replies if they are class labels, or else None.

        There must be at least two, and they must be few and short. Unless `is_classifier` is set,
        each must also answer at least two different prompts, and there may be at most `rows / 2` of
        them, where `rows` is the number of training rows. The labels are saved with the model, and
        a reply to only one prompt may be private data, even if its row is duplicated.
        """
        if self.prompts is None or len(self.prompts) < 2:
            return None
        all_recur = all(len(prompts) > 1 for prompts in self.prompts.values())
        if is_classifier or (all_recur and len(self.prompts) <= rows / 2):
            return sorted(self.prompts)
        return None
