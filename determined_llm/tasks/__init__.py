"""One script for each task, which reads from top to bottom. None imports another.

The worker calls a script's `run(plan, trial)` on every rank. The table in `config/tasks.py` names
the script of each task, and all training tasks share `train`.
"""
