"""The tutorial on pictures: its commands, its script, its pages, and its figures."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from determined_llm.utils.trees import read_yaml, to_yaml
from tests.support import tiny, vision
from tests.support.walks import follow

TUTORIAL = (tiny.ROOT / "docs/tutorial-pictures.md").read_text()


def plain_answers_agree(folder, monkeypatch, every):
    """Run the page's script on the export, and compare its answers with those of `infer`."""
    monkeypatch.chdir(folder)
    (script,) = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    names = {}
    exec(script, names)
    assert names["processor"].image_processor.do_image_splitting is False
    questions = (folder / "experiments/parcels/validation.jsonl").read_text().splitlines()
    answers = (folder / "answers.jsonl").read_text().split("\n")[:-1]
    pairs = list(zip(map(json.loads, questions), map(json.loads, answers), strict=True))[::every]
    for row, answer in pairs:
        plain = names["ask"](f"experiments/parcels/{row['image']}", row["prompt"])
        assert plain == answer["completion"].strip()
    return [answer["completion"] for _, answer in pairs]


def thumbnails_in(page):
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', page.read_text())
    return [Image.open(io.BytesIO(base64.b64decode(text))) for text in found]


@pytest.mark.slow
def test_the_commands(tmp_path, monkeypatch):
    def shorten(folder, model):
        config = read_yaml(folder / "const.yaml")
        config["hyperparameters"]["training"] |= {"num_train_epochs": 1}
        config["hyperparameters"]["model"]["name"] = str(model)
        (folder / "const.yaml").write_text(to_yaml(config))
        for path in folder.glob("experiments/parcels/*.jsonl"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[::5]))

    model = vision.save(tmp_path / "tiny", "idefics3")
    said = follow(TUTORIAL, tmp_path, model, shorten=shorten)
    assert "difference" in said
    folder = tmp_path / "parcels"
    assert len(set(plain_answers_agree(folder, monkeypatch, every=1))) > 1
    assert thumbnails_in(folder / "runs/parcels/report.html")
    # The first label is red, and the last of these six is blue.
    first, *_, last = shown = thumbnails_in(folder / "scores/scores.html")
    assert len(shown) == 6
    for image, strongest in ((first, 0), (last, 2)):
        colour = image.getpixel((64, 45))
        assert colour.index(max(colour)) == strongest


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(3600)
def test_smolvlm_learns_to_read_the_labels(tmp_path, monkeypatch):
    """This is the tutorial as it stands. With half of the code learned, 21 of 27 are right."""
    print(follow(TUTORIAL, tmp_path, None, shorten=lambda *_: None))
    scores = json.loads((tmp_path / "parcels/scores/scores.json").read_text())
    print(f"exact_match: {scores['against']['exact_match']:.3f} to {scores['exact_match']:.3f}")
    assert scores["exact_match"] >= 0.88
    assert scores["against"]["differences"]["exact_match"]["low"] > 0.3
    print("In plain transformers:", plain_answers_agree(tmp_path / "parcels", monkeypatch, every=4))
