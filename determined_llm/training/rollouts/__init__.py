"""Samples answers from the model in training and rewards them. No loss is computed here.

A rollout is one sampled answer to a prompt, kept as a `Trajectory` whose labels mark the sampled
tokens.

- `sampler` collects a step's rollouts and their rewards, on all ranks together.
- `transcripts` reads sampled tokens back as the text that a reward sees.
- `rewards` calls the user's functions, our metrics and JSON schemas. `reward_models` runs models.
- `scored` holds a trajectory with its advantage, and packs and stores such trajectories.
"""
