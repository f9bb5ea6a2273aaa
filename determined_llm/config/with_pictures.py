"""What a training job cannot do if its rows have pictures.

Only the data shows whether they do. So these checks run once it has been read, in `run` and in
`check` alike, and not with the job's other checks.
"""

from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims

NO_PICTURE_TO_LEARN = (
    "hyperparameters.images.train: no training row has a picture, so those weights would learn "
    "nothing. Remove it, or name the pictures' column in `data.columns.image`."
)


def problems_with_pictures(job: Job) -> list[str]:
    """Return a message for each of a training job's settings that does not work with pictures."""
    dims = ParallelDims.of(job, slots=1)
    problems = []
    if job.data_task.is_reward_model:
        problems.append("task: a reward model takes no pictures. Train on the pairs with `dpo`.")
    for name, source in job.rewards.items():
        if source.model:
            problems.append(
                f"rewards.{name}.model: a reward model takes no pictures. Use a `function`, which "
                "gets them as `images`."
            )
    if job.parallel.sequence > 1:
        problems.append(
            "parallel.sequence: sequences with pictures cannot be split over slots. Remove it."
        )
    if dims.stage == 3 or dims.tensor > 1:
        problems.append(
            "deepspeed: with ZeRO-3 or tensor parallelism, every slot would need the same number "
            "of pictures. Use `training.fsdp`, or ZeRO-2."
        )
    for name in ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"):
        if (job.training.get(name) or {}).get("use_reentrant") and job.images.train != "none":
            problems.append(
                f"training.{name}: with `use_reentrant`, a tower that learns would hand in its "
                "gradients once for each picture. Remove it."
            )
    return [f"hyperparameters.{problem}" for problem in problems]
