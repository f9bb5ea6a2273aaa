"""Runs the commands of a page of the manual, with a tiny model in place of the recipe's own."""

import re
import shlex
import shutil

from determined_llm.utils.trees import read_yaml, to_yaml
from tests.support.processes import detllm


def follow(text, folder, model, cluster=None, shorten=None):
    """Returns all that the commands printed. `shorten(folder, model)` edits what `init` wrote."""
    lines = "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).splitlines()
    said, created = "", []
    assert len(lines) > 4

    def really(found):
        """The page counts its experiments from 1."""
        return created[int(found[0]) - 1]

    for program, *words in (shlex.split(line, comments=True) for line in lines):
        if program == "cd":
            folder /= words[0]
        elif program == "det":
            cluster.context = folder
            said += (printed := cluster.det(*words))
            created += re.findall(r"Created experiment (\d+)", printed)
        elif program == "detllm":
            words = [re.sub(r"(?<=experiment:)\d+", really, word) for word in words]
            result = detllm(*words, cwd=folder, env=cluster and cluster.variables).ok()
            said += result.stdout + result.stderr
            if words[0] == "init":
                (shorten or _shorten)(folder / words[1], model)
    return said


def _shorten(folder, model):
    file = folder / "const.yaml"
    shutil.copytree(model, folder / "tiny")
    config = read_yaml(file)
    job = config["hyperparameters"]
    job["training"] |= {"max_steps": 2, "eval_steps": 2}
    job["model"]["name"] = "tiny"
    job["data"]["max_length"] = 200
    file.write_text(to_yaml(config))
