"""Whole training jobs on rows with pictures."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from determined_llm.config.validation import validate_job
from determined_llm.config.with_pictures import problems_with_pictures
from tests.parallel.test_deepspeed import using
from tests.support import faults, tiny, vision
from tests.support.processes import detllm

FSDP = "training.fsdp=true"
LORA = "lora.r=4"
QLORA = [LORA, "model.quantization=nf4"]
LONG = [pytest.mark.slow, pytest.mark.long]


def job_for(folder, name, task="sft", train="none", counts=(1, 0, 2)):
    """Six steps. With a token limit below any row's length, some ranks have only a row of text."""
    rows = vision.rows(folder, 11, counts=counts)
    for number, row in enumerate(rows):
        if task == "dpo":
            row |= {"chosen": f"please {row.pop('completion')}", "rejected": "broken box"}
        if task == "kto":
            row["label"] = number % 2
    file = str(tiny.write_jsonl(folder / "rows.jsonl", rows))
    data = {"train": file, "validation": file, "cache": str(folder / "cache")}
    teacher = []
    if task == "distill":
        teacher = [f"teacher={vision.save(folder / 'teacher', name, initializer_range=0.3)}"]
    return [
        *teacher,
        f"task={task}",
        f"model={vision.save(folder / 'base', name)}",
        f"data={json.dumps(data)}",
        f"images.train={train}",
        "training.learning_rate=1e-3",
        "training.weight_decay=0.1",
        "samples=0",
    ]


def plain_loss(model, processor, folder):
    """Return the validation loss of a job from `job_for`, in plain transformers."""
    total = 0
    count = 0
    for row in map(json.loads, (folder / "rows.jsonl").read_text().splitlines()):
        pictures = [str(folder / name) for name in row["images"]]
        asked = [vision.user_turn(row["prompt"], len(pictures))]
        turns = [*asked, {"role": "assistant", "content": row["completion"]}]
        start = vision.plain_inputs(processor, asked, pictures)["input_ids"].shape[1]
        inputs = vision.plain_inputs(processor, turns, pictures, add_generation_prompt=False)
        targets = inputs["input_ids"][0, start:-1]  # The last token is a newline after the reply.
        with torch.no_grad():
            logits = model(**inputs).logits[0, start - 1 : -2]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        count += len(targets)
    return total / count


CASES = [
    pytest.param("idefics3", "sft", "none", [LORA, FSDP], marks=LONG),
    pytest.param("qwen3_vl", "dpo", "all", [FSDP], marks=LONG),
    pytest.param("gemma3", "sft", "projector", [LORA], marks=LONG),
    pytest.param("llava", "kto", "all", using("zero2"), marks=LONG),
    pytest.param("mistral3", "sft", "all", [*QLORA, FSDP], marks=LONG),
    pytest.param(
        "gemma4", "sft", "all", [LORA, "training.activation_checkpointing=true"], marks=LONG
    ),
    pytest.param("qwen2_5_vl", "sft", "projector", [FSDP, "padding=longest"], marks=LONG),
    pytest.param("gemma3", "distill", "none", [FSDP], marks=LONG),
    pytest.param("qwen3_5", "dpo", "none", ["dpo.loss_type=orpo"], marks=LONG),
]


@pytest.mark.parametrize(("name", "task", "train", "variant"), CASES, ids=str)
def test_resumes_exactly_and_is_the_same_on_two_ranks(run, tmp_path, name, task, train, variant):
    job = job_for(tmp_path, name, task, train)
    run("one", *job, *(word for word in variant if word != FSDP and "deepspeed" not in word)).ok()
    job += [*variant, "micro_batch_tokens=16"]
    run("unbroken", *job, slots=2).ok()
    assert run("run", *job, slots=2, fault=(faults.kill_last_rank, 5)).status
    for number, path in enumerate(sorted(tmp_path.glob("cache/features/*"))):
        if number % 2:  # The resumed run has kept features and fresh ones.
            path.unlink()
    run("run", *job, slots=2).ok()
    assert tiny.resumes(tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    paths = tiny.paths(tmp_path / "run")
    assert paths["forward"] == ("padded" if "padding=longest" in variant else "flat")
    assert paths["picture_features"] == ("cached" if train == "none" else "trained")
    assert (paths["wrapper"] == "FSDP2") == (FSDP in variant)
    assert_same_curves(tmp_path / "one", tmp_path / "run")


def assert_same_curves(first, second):
    for group, key in (
        ("training", "loss"),
        ("training", "grad_norm"),
        ("validation", "eval_loss"),
    ):
        one, two = (dict(tiny.curve(each, group, key)) for each in (first, second))
        assert two == pytest.approx(one, abs=1e-4, rel=1e-3 if key == "grad_norm" else 1e-4)


@pytest.mark.parametrize(
    ("name", "task", "train", "variant"),
    [
        pytest.param("qwen3_vl", "sft", "all", [FSDP], marks=pytest.mark.slow),
        pytest.param("smolvlm", "dpo", "none", [FSDP, LORA], marks=LONG),
        pytest.param("llava_next", "sft", "projector", [], marks=LONG),
    ],
    ids=str,
)
def test_a_rank_may_have_no_picture_in_any_step(run, tmp_path, name, task, train, variant):
    """One row of the eleven has pictures, so only one rank ever has any, in one step of three."""
    job = job_for(tmp_path, name, task, train, counts=[2, *[0] * 10])
    run("one", *job, *(word for word in variant if word != FSDP)).ok()
    run("two", *job, *variant, slots=2).ok()
    paths = tiny.paths(tmp_path / "two")
    assert paths["wrapper"] == ("FSDP2" if FSDP in variant else "DistributedDataParallel")
    assert paths["picture_features"] == ("cached" if train == "none" else "trained")
    assert_same_curves(tmp_path / "one", tmp_path / "two")


@pytest.mark.parametrize(
    ("name", "task", "train", "variant"),
    [
        pytest.param("idefics3", "dpo", "none", [LORA], marks=pytest.mark.slow),
        pytest.param("idefics3", "sft", "none", ["images.max_pixels=900"], marks=LONG),
        pytest.param("qwen2_5_vl", "sft", "all", [LORA, "lora.lora_dropout=0.2"], marks=LONG),
        pytest.param("gemma3", "sft", "none", [LORA, "training.bf16=true"], marks=LONG),
    ],
    ids=str,
)
def test_one_rank_resumes_exactly(resumes_exactly, tmp_path, name, task, train, variant):
    job = job_for(tmp_path, name, task, train) + variant
    if name == "idefics3":
        job.append("images.processor.do_image_splitting=false")
    paths = resumes_exactly(*job)
    if train == "none":  # The resumed run found all features, and ran the tower for its probe.
        assert paths["tower_runs"] == 1


@pytest.mark.slow
@pytest.mark.long
def test_a_model_learns_answers_that_only_the_picture_tells(run, tmp_path):
    job = job_for(tmp_path, "idefics3")
    answers = {0: "lamp", 4: "box", 8: "tent"}  # These pictures have one size.
    rows = [
        {"prompt": "what", "completion": answer, "image": vision.write_picture(tmp_path, seed).name}
        for seed, answer in answers.items()
    ]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    training = ("learning_rate=1e-2", "num_train_epochs=40", "save_steps=40", "eval_steps=40")
    run("run", *job, *(f"training.{setting}" for setting in training)).ok()
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model")
    processor = AutoProcessor.from_pretrained(tmp_path / "run/model")
    for seed, answer in answers.items():
        inputs = vision.plain_inputs(processor, [vision.user_turn("what")], [vision.picture(seed)])
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        reply = tokens[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(reply, skip_special_tokens=True) == answer


@pytest.mark.parametrize(
    ("name", "train", "variant"),
    [
        pytest.param("idefics3", "projector", [LORA], marks=LONG),
        pytest.param("qwen3_vl", "projector", [], marks=LONG),
        pytest.param("qwen3_vl", "all", [LORA], marks=LONG),
        # Its config and its tokenizer name different padding tokens.
        pytest.param("gemma4", "all", ["lora.target_modules=[q_proj]"], marks=LONG),
        pytest.param("gemma3", "projector", QLORA, marks=LONG),
        pytest.param("llava_next", "none", [], marks=LONG),
    ],
    ids=str,
)
def test_the_named_parts_learn_and_the_export_is_the_same(run, tmp_path, name, train, variant):
    job = job_for(tmp_path, name, train=train) + variant
    if name == "idefics3":
        job.append("images.processor.do_image_splitting=false")
    run("run", *job).ok()
    detllm("export", tmp_path / "run", "--to", tmp_path / "export").ok()
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    processor = AutoProcessor.from_pretrained(tmp_path / "export")
    *_, (_, loss) = tiny.curve(tmp_path / "run", "validation", "eval_loss")
    assert plain_loss(exported, processor, tmp_path) == pytest.approx(loss, abs=1e-4)

    base = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    before = base.state_dict()
    changed = set()
    for key, weight in exported.state_dict().items():
        if not weight.equal(before[key]):
            is_projector = any(
                w in key for w in ("connector", "projector", "merger", "embed_vision", "newline")
            )
            is_encoder = "vision" in key or "visual" in key
            changed.add("projector" if is_projector else "encoder" if is_encoder else "text")
    expected = {"none": [], "projector": ["projector"], "all": ["projector", "encoder"]}
    assert changed == {"text", *expected[train]}
    if variant == [LORA]:
        adapted = PeftModel.from_pretrained(base, tmp_path / "run/model")
        processor = AutoProcessor.from_pretrained(tmp_path / "run/model")
        assert plain_loss(adapted, processor, tmp_path) == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_plain_transformers_pans_and_scans_as_training_did(run, tmp_path):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    job = [*job_for(tmp_path, "gemma3"), f"images.processor={json.dumps(settings)}"]
    run("run", *job, "training.max_steps=1").ok()
    detllm("export", tmp_path / "run", "--to", tmp_path / "export").ok()
    *_, (_, loss) = tiny.curve(tmp_path / "run", "validation", "eval_loss")
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    for folder, is_same in [("export", True), ("run/model", True), ("base", False)]:
        found = plain_loss(exported, AutoProcessor.from_pretrained(tmp_path / folder), tmp_path)
        assert (found == pytest.approx(loss, abs=1e-4)) == is_same


@pytest.mark.slow
@pytest.mark.long
def test_kept_features_do_not_hide_a_changed_picture_of_prepared_data(run, tmp_path):
    job = job_for(tmp_path, "llava")
    rows = {"train": str(tmp_path / "rows.jsonl"), "validation": str(tmp_path / "rows.jsonl")}
    prepare = {"task": "prepare", "model": str(tmp_path / "base"), "data": rows}
    prepare["output"] = str(tmp_path / "prepared")
    file = tiny.write_experiment(tmp_path / "prepare.yaml", prepare)
    detllm("run", file, "--out", tmp_path / "preparing").ok()
    data = {"train": prepare["output"], "cache": str(tmp_path / "cache")}
    job = [word for word in job if not word.startswith("data=")]
    job += [f"data={json.dumps(data)}", "training.max_steps=1"]
    assert "[a picture of " in run("first", *job).ok().stderr
    pictures = sorted(tmp_path.glob("*.png"))
    assert len(list(tmp_path.glob("cache/features/*"))) >= len(pictures)
    vision.picture(999).save(pictures[0])
    run("changed", *job).refused(f"{pictures[0].name} has changed", "Prepare")
    pictures[0].unlink()
    run("missing", *job).refused(f"{pictures[0].name} is not there", "Prepare")


@pytest.mark.slow
def test_features_serve_later_epochs_and_runs_but_not_another_tower(run, tmp_path):
    job = [*job_for(tmp_path, "llava"), LORA]
    pictures = len(list(tmp_path.glob("*.png")))
    run("first", *job).ok()
    run("second", *job, "training.learning_rate=1e-4").ok()
    changed = vision.model("llava")
    changed.model.vision_tower.pre_layrnorm.bias.data[0] += 0.5
    changed.save_pretrained(tmp_path / "base")
    run("changed", *job, "training.max_steps=1").ok()
    runs = [tiny.paths(tmp_path / name)["tower_runs"] for name in ("first", "second", "changed")]
    assert runs == [1 + pictures, 1, 1 + pictures]  # One is the probe's.
    arguments = ("export", tmp_path / "changed", "--to", tmp_path / "out", "--gguf", "f16")
    (tmp_path / "convert_hf_to_gguf.py").touch()
    detllm(*arguments, "--llama-cpp", tmp_path).refused("was tuned on pictures")


@pytest.mark.slow
@pytest.mark.long
def test_pairs_that_differ_only_in_their_picture_have_their_own_reference(run, tmp_path):
    job = job_for(tmp_path, "idefics3", "dpo")
    pair = {"prompt": "what is it", "chosen": "the lamp", "rejected": "my box"}
    rows = [pair | {"image": vision.write_picture(tmp_path, 4 * n).name} for n in range(5)]
    tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    run("run", *job).ok()
    state = torch.load(max(tmp_path.glob("run/checkpoints/*/method.pt")))
    assert len({round(chosen, 3) for chosen, _ in state.values()}) == 5
    (_, first), *_ = tiny.curve(tmp_path / "run", name="rewards/margins")
    assert first == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_a_job_refuses_what_its_pictures_do_not_allow(run, tmp_path, model_dir):
    job = job_for(tmp_path, "llava")
    run("a", *job, *using("zero3")).refused("hyperparameters.deepspeed", "`training.fsdp`")
    run("b", *job, f"model={model_dir}", "images.max_pixels=99").refused("takes no pictures")
    other = vision.processor("llava")
    other.image_processor.do_center_crop = False
    other.save_pretrained(vision.save(tmp_path / "other", "llava"))
    teaching = ("task=distill", f"teacher={tmp_path / 'other'}")
    run("d", *job, *teaching).refused("does not prepare pictures as the student does")
    job = job_for(tmp_path, "llava", train="all", counts=[0])
    run("c", *job).refused("images.train: no training row has a picture")


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"task": "reward"}, "task"),
        ({"task": "grpo", "rewards": {"liked": {"model": "scorer"}}}, "rewards.liked.model"),
        ({"parallel": {"sequence": 2}}, "parallel.sequence"),
        (
            {
                "images": {"train": "all"},
                "training": {
                    "activation_checkpointing": True,
                    "activation_checkpointing_kwargs": {"use_reentrant": True},
                },
            },
            "training.activation_checkpointing_kwargs",
        ),
    ],
    ids=str,
)
def test_the_settings_that_refuse_pictures(changes, key):
    plain = {"task": "sft", "model": "small", "data": {"train": "rows.jsonl"}}
    assert problems_with_pictures(validate_job(plain, {}, 2)) == []
    (problem,) = problems_with_pictures(validate_job(plain | changes, {}, 2))
    assert problem.startswith(f"hyperparameters.{key}: ")
