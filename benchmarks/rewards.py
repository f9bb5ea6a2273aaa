"""The reward of the GRPO benchmark. It imports nothing, so that it costs no time."""


def characters(completions: list, **_: object) -> list[int]:
    """It hardly ever ties, so that no group is skipped."""
    return [len(str(answer)) for answer in completions]
