"""A reward of your own gets a prompt's answers, and the row's columns by their names."""


def brief(prompts: list[str], completions: list[str], **columns: list) -> list[float]:
    """1 for a bare number, and less for each word around it."""
    return [1 / max(len(text.split()), 1) for text in completions]
