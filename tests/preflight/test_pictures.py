"""`detllm init` and `detllm check` on data with pictures, with the estimate and the rehearsal."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from determined_llm.cli import scaffold
from determined_llm.cli.starter_pictures import PICTURE_MODEL
from determined_llm.config.experiment import load_experiment
from determined_llm.config.validation import validate_job
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models.loading import ModelSpec
from determined_llm.models.tower_shape import PictureLoad
from determined_llm.plan import Hardware, make_plan
from determined_llm.preflight.check import check
from determined_llm.preflight.shrinking import shrunken
from determined_llm.utils.trees import read_yaml
from tests.support import tiny, vision
from tests.support.processes import detllm


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("seeing") / "model", "idefics3")


@pytest.fixture
def rows_file(tmp_path):
    """Rows with one question, in a folder beside that of their pictures."""
    for name in ("scans", "rows"):
        (tmp_path / "mine" / name).mkdir(parents=True)
    names = [vision.write_picture(tmp_path / "mine/scans", seed).name for seed in range(12)]
    rows = [{"image": f"../scans/{name}", "prompt": "my", "completion": "box"} for name in names]
    vision.write_picture(tmp_path / "mine/scans", 99)  # No row names it.
    return tiny.write_jsonl(tmp_path / "mine/rows/train.jsonl", rows)


def job_in(folder):
    return read_yaml(folder / "const.yaml")["hyperparameters"]


def test_init_picks_a_model_and_brings_the_pictures_along(tmp_path, rows_file):
    assert scaffold.create(tmp_path / "work", "const", None, rows_file, {})
    job = job_in(tmp_path / "work")
    assert job["model"]["name"] == PICTURE_MODEL
    assert job["images"] == {"processor": {"do_image_splitting": False}}
    copied = tmp_path / "work" / job["data"]["train"]
    for row in map(json.loads, copied.read_text().splitlines()):
        original = rows_file.parent / row["image"]
        assert (copied.parent / row["image"]).read_bytes() == original.read_bytes()
    assert len(list((tmp_path / "work/data").rglob("*.png"))) == 12
    tune = read_yaml(tmp_path / "work/pipeline.yaml")["hyperparameters"]["stages"][0]
    assert tune["set"]["data.train"]["by"] == ["prompt", "image"]


@pytest.mark.long
def test_init_finds_a_late_picture_in_each_of_two_columns(tmp_path, rows_file):
    rows = [{"prompt": f"my {number}", "completion": "box"} for number in range(301)]
    rows[-1] |= {"front": "../scans/picture1.png", "back": "../scans/picture2.png"}
    tiny.write_jsonl(rows_file, rows)
    assert scaffold.create(tmp_path / "work", "const", None, rows_file, {"image": "front+back"})
    assert job_in(tmp_path / "work")["model"]["name"] == PICTURE_MODEL
    copied = sorted(path.name for path in (tmp_path / "work/data/scans").iterdir())
    assert copied == ["picture1.png", "picture2.png"]


def test_init_leaves_many_pictures_where_they_are(tmp_path, rows_file, monkeypatch):
    monkeypatch.setattr(scaffold, "_MAX_BYTES_TO_COPY", rows_file.stat().st_size + 500)
    scaffold.create(tmp_path / "work", "parcels", "other/model", rows_file, {})
    job = job_in(tmp_path / "work")
    assert job["data"]["train"] == str(rows_file) and not (tmp_path / "work/data").exists()
    assert job["model"]["name"] == "other/model" and "images" not in job


def test_the_recipes_pictures_are_drawn_for_the_shipped_rows(tmp_path):
    scaffold.create(tmp_path / "work", "parcels", None, None, {})
    drawn = tmp_path / "work/experiments/parcels"
    for name in ("train.jsonl", "validation.jsonl"):
        assert (drawn / name).read_text() == (tiny.ROOT / "experiments/parcels" / name).read_text()
    assert len({path.read_bytes() for path in drawn.glob("pictures/*.png")}) == 27


@pytest.fixture
def work(tmp_path, rows_file, seeing_model, monkeypatch):
    scaffold.create(tmp_path / "work", "const", str(seeing_model), rows_file, {})
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("DET_MASTER", raising=False)
    return tmp_path / "work"


def findings(work, *overrides, local=False):
    return check(load_experiment(work / "const.yaml", overrides), local, None)


@pytest.mark.slow
def test_check_wants_each_picture_uploaded_or_mounted(work, rows_file):
    found = findings(work)
    assert found.problems == [] and any("pictures 0." in note for note in found.notes)
    (problem,) = findings(work, "images.processor={do_image_spliting: false}").problems
    assert "do_image_splitting" in problem

    zero3 = ("training.deepspeed=deepspeed_configs/zero3.json", "resources.slots_per_trial=2")
    assert any("same number of pictures" in each for each in findings(work, *zero3).problems)
    (problem,) = findings(work, "images.train=all", "data.columns={image: none}").problems
    assert "no training row has a picture" in problem

    # The upload lands in another folder, so an absolute path into this one does not hold there.
    row = {"image": str(work / "data/scans/picture0.png"), "prompt": "my", "completion": "box"}
    tiny.write_jsonl(work / "absolute.jsonl", [row])
    (problem,) = findings(work, "data.train=absolute.jsonl").problems
    assert "absolute.jsonl, line 1" in problem and "is on no mount" in problem
    assert findings(work, "data.train=absolute.jsonl", local=True).problems == []

    def mount(path):
        return f"bind_mounts=[{{host_path: /data, container_path: {path}}}]"

    mounted_rows = f"data.train={rows_file}"
    assert findings(work, mounted_rows, mount(rows_file.parents[1])).problems == []
    (problem,) = findings(work, mounted_rows, mount(rows_file.parent)).problems
    assert "scans/picture0.png is on no mount" in problem

    tiny.write_jsonl(work / "far.jsonl", [row | {"image": "/far/away/1.png"}])
    found = findings(work, "data.train=far.jsonl", mount("/far"))
    assert found.problems == [] and "/far/away is not checked" in " ".join(found.notes)
    assert "is not there" in findings(work, "data.train=far.jsonl").problems[0]

    with (work / ".detignore").open("a") as rules:
        rules.write("picture7.png\n")
    (problem,) = findings(work).problems
    assert "line 8: the picture data/scans/picture7.png is not uploaded" in problem


@pytest.mark.slow
@pytest.mark.long
def test_a_job_with_pictures_is_rehearsed(work, tmp_path):
    shutil.rmtree(tmp_path / "mine")
    result = detllm("check", "const.yaml", "--rehearse", cwd=work).ok()
    assert "shrunken" in result.stderr and "Rehearsed 4 steps" in result.stdout


def job_of(model, **changes):
    values = {"task": "sft", "model": str(model), "data": {"train": "rows.jsonl"}}
    return validate_job(values | changes, {}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.FAMILIES)
def test_a_shrunken_model_of_each_family_still_sees(tmp_path, name):
    spec = ModelSpec.of(job_of(vision.save(tmp_path / "base", name)).base_model)
    folder = shrunken({}, spec, tmp_path / "small")["name"]
    small = AutoModelForImageTextToText.from_pretrained(folder)
    turns = [vision.user_turn("my box")]
    inputs = vision.plain_inputs(AutoProcessor.from_pretrained(folder), turns, [vision.picture(0)])
    assert small.config.get_text_config().intermediate_size == 128
    assert small(**inputs).logits.isfinite().all()


def estimate_of(model, load, **changes):
    job = job_of(model, **changes)
    shape = Shape(ModelSpec.for_job(job), job)
    return MemoryEstimate(make_plan(job, Hardware(1)), shape, 256, pictures=load)


def test_the_estimate_counts_a_towers_state_only_where_it_learns(seeing_model):
    model = AutoModelForImageTextToText.from_pretrained(seeing_model).model
    tower = model.vision_model.num_parameters()
    projector = sum(weight.numel() for weight in model.connector.parameters())
    load = PictureLoad(share=0.5, largest=20)
    none, some, whole = (
        estimate_of(seeing_model, load, images={"train": train}).parts
        for train in ("none", "projector", "all")
    )
    assert none["weights"] == some["weights"] == whole["weights"]
    assert some["gradients"] - none["gradients"] == 4 * projector
    assert whole["gradients"] - none["gradients"] == 4 * (projector + tower)
    assert whole["pictures"] > 5 * none["pictures"] > 0
    assert "pictures" not in estimate_of(seeing_model, PictureLoad()).parts


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.FAMILIES)
def test_the_estimate_is_near_what_a_learning_tower_keeps(tmp_path, name):
    """The reference is the bytes that autograd saves in the model's own pass over a picture."""
    folder = vision.save(tmp_path / "base", name)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    inputs = vision.plain_inputs(
        vision.processor(name), [vision.user_turn("my box")], [vision.picture(3)]
    )
    tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}
    is_in_decoder = []

    def keep(tensor):
        storage = tensor.untyped_storage()
        if not is_in_decoder and storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    model.get_decoder().register_forward_pre_hook(lambda *_: is_in_decoder.append(True))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(**inputs)
    job = job_of(folder, images={"train": "all"})
    tower = Shape(ModelSpec.for_job(job), job).tower
    ratio = tower.working_bytes(tokens, tokens, 4, recomputes=False) / sum(saved.values())
    assert 0.6 < ratio < 2
