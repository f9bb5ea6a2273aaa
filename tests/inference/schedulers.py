"""The local engine on bare weights, for tests that need no job."""

from determined_llm.config.model import ModelConfig
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.models.loading import ModelSpec


def spec_of(model, tokenizer):
    """Describe a model that has no files."""
    return ModelSpec(ModelConfig(name="in-memory"), None, tokenizer, model.config)


def scheduler(model, tokenizer, batch_size):
    return Scheduler(model, spec_of(model, tokenizer), batch_size, memory_share=1.0)
