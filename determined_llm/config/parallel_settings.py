"""How a training job groups its slots."""

from determined_llm.config.fields import Count, Section


class Parallel(Section):
    """Each size must divide the number of slots. None of them changes what is learned."""

    sequence: Count = 1
    """Slots that share each sequence."""
    expert: Count = 1
    """Slots that share a mixture's experts, under `training.fsdp`."""
    shard: Count | None = None
    """Slots that share one copy of the weights, under `training.fsdp`. By default all. With one
    node's number, weights are sharded within a node and replicated across nodes."""
