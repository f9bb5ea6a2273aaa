import functools
import json
import random
import shutil
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from determined_llm.config.experiment import experiment_of
from determined_llm.config.stages import MetricBounds, Stage
from determined_llm.data.reading.sampling import sample
from determined_llm.pipeline import local
from determined_llm.pipeline.checking import Review
from determined_llm.pipeline.stages import identity, stage_experiment
from determined_llm.records.run_folder import RunFolder
from determined_llm.storage import files
from determined_llm.utils.trees import read_yaml, to_yaml
from tests.pipeline import shrunk
from tests.support import faults, tiny
from tests.support.processes import detllm, start_detllm, until


def note_starts(journal):
    original = local._run_stage

    def run_stage(experiment, folder, slots):
        with journal.open("a") as stream:
            stream.write(f"{folder.root.name}\n")
        original(experiment, folder, slots)

    local._run_stage = run_stage


class Project:
    def __init__(self, folder, model_dir, name="release", searches=False):
        self.folder, self.out = folder, RunFolder(folder / "out")
        folder.mkdir(exist_ok=True)
        for shipped in ("experiments", "searchers"):
            (folder / shipped).symlink_to(tiny.ROOT / shipped)
        self.config = shrunk.recipe(name, folder, str(model_dir), searches)
        self.stage = functools.partial(shrunk.stage, self.config)

    def write(self):
        (self.folder / "pipeline.yaml").write_text(to_yaml(self.config))
        return "pipeline.yaml"

    def start(self, before=None):
        (journal := self.folder / "starts").write_text("")
        before = before or functools.partial(note_starts, journal)
        return start_detllm("run", self.write(), "--out", "out", cwd=self.folder, before=before)

    def run(self):
        """The stages that it started."""
        self.start().wait().ok()
        return self.started()

    def started(self):
        return (self.folder / "starts").read_text().split()

    def states(self):
        return {stage["name"]: stage["state"] for stage in self.out.state()["stages"]}


@pytest.fixture
def project(tmp_path, model_dir):
    return Project(tmp_path, model_dir)


def test_a_gate_publishes_nothing_and_only_what_changed_runs_again(project):
    project.stage("score")["require"] = {"perplexity": {"max": 2}}
    stopped = project.start().wait()
    value = json.loads((project.out.stage("score").root / "scores.json").read_text())["perplexity"]
    assert stopped.status == 1
    assert f"Stage score did not meet its `require`: perplexity is {value:.6g}" in stopped.stderr
    assert "out/stages/score/log.txt. Not run: publish, answer." in stopped.stderr
    assert list(project.states().values()) == ["finished", "rejected", "blocked", "blocked"]
    assert not project.out.stage("publish").root.exists()
    assert 'class="rejected"' in project.out.report.read_text()

    project.stage("score")["require"] = {"perplexity": {"max": 1000}}
    assert project.run() == ["publish", "answer"]
    assert project.out.final_metrics()["score/perplexity"] == value
    first = (project.out.stage("answer").root / "answers.jsonl").read_text()

    project.stage("answer")["set"]["generation.max_new_tokens"] = 2
    project.stage("tune")["set"]["resources.priority"] = 7  # It changes no result.
    assert project.run() == ["answer"]
    assert (project.out.root / "superseded/answer-1/answers.jsonl").read_text() == first
    assert (project.out.stage("answer").root / "answers.jsonl").read_text() != first


@pytest.mark.slow
def test_a_changed_input_runs_its_stage_and_those_after_it(project):
    project.stage("publish")["set"]["output"] = "released"
    project.run()
    assert project.run() == []
    tiny.write_jsonl(project.folder / "test.jsonl", tiny.rows(3, seed=2))
    assert project.run() == ["score", "publish", "answer"]
    tiny.assert_same_weights(
        project.folder / "released", project.out.root / "superseded/publish-1/output/released"
    )
    shutil.rmtree(project.folder / "released")
    assert project.run() == ["publish", "answer"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "output", "file"),
    [
        ("answer", "answers.jsonl", "answers.jsonl"),
        ("score", "results", "results/answers.jsonl"),
        ("publish", "released", "released/config.json"),
    ],
)
def test_a_result_that_was_edited_does_not_count(project, model_dir, name, output, file):
    stage = project.stage(name)
    project.config["hyperparameters"]["stages"] = [stage]
    stage.pop("after", None)
    stage["set"] |= {"model.name": str(model_dir), "output": output}
    if name == "score":
        stage["set"]["evaluation.against"] = None
    project.run()
    path = project.folder / file
    written = path.read_text()
    if path.parent != project.folder:
        (path.parent / "README.md").write_text("Mine.")
    assert project.run() == []
    path.write_text(written[:20])
    failed = project.start().wait()
    assert failed.status == 1 and f"{file} was edited or replaced" in failed.stderr
    (project.folder / output).rename(project.folder / "moved")
    assert project.run() == [name] and path.read_text() == written


@pytest.mark.long
def test_an_output_that_another_pipeline_replaced_does_not_count_and_stays(tmp_path):
    job = {"task": "curate", "input": "rows.jsonl", "output": "kept.jsonl"}
    (tmp_path / "curate.yaml").write_text(to_yaml({"hyperparameters": job}))
    pipeline = {"task": "pipeline", "stages": [{"name": "keep", "config": "curate.yaml"}]}
    (tmp_path / "all.yaml").write_text(to_yaml({"hyperparameters": pipeline}))

    def run(out, rows):
        tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(rows))
        return detllm("run", "all.yaml", "--out", out, cwd=tmp_path)

    run("first", rows=6).ok()
    run("second", rows=6).ok()
    run("second", rows=4).ok()
    of_second = (tmp_path / "kept.jsonl").read_text()
    unchanged = run("first", rows=6)
    assert unchanged.status == 1 and "kept.jsonl was edited or replaced" in unchanged.stderr
    changed = run("first", rows=5)
    assert changed.status == 1 and "begun by a different job" in changed.stderr
    assert (tmp_path / "kept.jsonl").read_text() == of_second


def test_a_changed_evaluation_sets_aside_only_its_own_files(project, model_dir):
    score, output = project.stage("score"), project.folder / "results"
    project.config["hyperparameters"]["stages"] = [score]
    score["set"] |= {"model.name": str(model_dir), "output": "results"}
    score["set"]["evaluation.against"] = str(tiny.save_model(project.folder / "other"))
    project.run()
    first = {path.name: path.is_file() and path.read_text() for path in output.iterdir()}
    (output / "notes.txt").write_text("mine")
    (output / "mine.jsonl.parts").mkdir()

    tiny.write_jsonl(project.folder / "test.jsonl", tiny.rows(3, seed=2))
    assert project.run() == ["score"]
    aside = project.out.root / "superseded/score-1/output"
    assert {path.name: path.is_file() and path.read_text() for path in aside.iterdir()} == first
    assert json.loads((output / "scores.json").read_text())["rows"] == 3


@pytest.mark.slow
def test_a_failed_stage_stops_only_what_depends_on_it(project):
    project.stage("score")["set"]["input"] = "broken.jsonl"
    (project.folder / "broken.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 2)
    project.stage("score")["set"]["evaluation.window"] = 4096
    project.stage("answer")["set"]["model.name"] = "${tune}"
    failed = project.start().wait()
    assert (
        failed.status == 1
        and "Stage score failed: hyperparameters.evaluation.window" in failed.stderr
    )
    assert list(project.states().values()) == ["finished", "failed", "blocked", "finished"]


@pytest.mark.slow
def test_a_pause_reaches_the_stage_and_a_resume_takes_a_free_change(project):
    project.stage("tune")["set"]["training.max_steps"] = 4
    paused = project.start(functools.partial(*faults.pause_at(2))).wait().ok()
    assert "Paused" in paused.stderr and project.states()["tune"] == "paused"
    project.stage("tune")["set"]["micro_batch_tokens"] = 128
    assert project.run() == ["tune", "score", "publish", "answer"]
    assert len(tiny.resumes(project.out.stage("tune").root)) == 1
    assert not (project.out.root / "superseded").exists()


def pause_only_the_stage(step):
    original = local._run_stage

    def run_stage(*arguments):
        faults.signal_launcher(step, signal.SIGTERM)
        original(*arguments)

    local._run_stage = run_stage


@pytest.mark.slow
def test_a_stage_that_is_paused_by_itself_pauses_the_pipeline(project, model_dir):
    project.config["hyperparameters"]["stages"] = [project.stage("tune"), project.stage("score")]
    project.stage("tune")["set"]["training.max_steps"] = 4
    project.stage("score")["set"] |= {"model.name": str(model_dir), "evaluation.against": None}
    paused = project.start(functools.partial(pause_only_the_stage, 2)).wait().ok()
    assert "Paused" in paused.stderr
    assert project.states() == {"tune": "paused", "score": "waiting"}
    assert project.run() == ["tune", "score"]


@pytest.mark.slow
def test_the_gate_judges_the_model_that_is_kept(project):
    project.config["hyperparameters"]["stages"] = [project.stage("tune")]
    project.stage("tune")["set"] |= {
        "lora": False,
        "training": {
            "learning_rate": 3,  # So large that the last is not the best.
            "lr_scheduler_type": "constant_with_warmup",
            "warmup_steps": 24,
            "save_steps": 2,
            "load_best_model_at_end": True,
        },
        "training.max_steps": 8,
    }
    for key in ("lora.r", "training.learning_rate"):
        del project.stage("tune")["set"][key]
    project.run()
    losses = dict(tiny.curve(project.out.stage("tune").root, "validation", "eval_loss")[1:])
    assert project.out.final_metrics()["tune/eval_loss"] == min(losses.values()) < losses[8]


@pytest.mark.slow
def test_an_old_adapter_keeps_its_own_base(project):
    base = project.stage("tune")
    adapter = {"name": "adapter", "config": base["config"]}
    adapter["set"] = base["set"] | {"model.name": "${tune}"}
    del base["set"]["lora.r"]
    base["set"]["lora"] = False
    project.config["hyperparameters"]["stages"] = [base, adapter]

    def perplexity(model):
        flags = ("--model", model, "--data", "test.jsonl", "--json")
        return json.loads(detllm("evaluate", *flags, cwd=project.folder).ok().stdout)["perplexity"]

    project.run()
    before = perplexity("out/stages/adapter")
    base["set"]["training.learning_rate"] = 0.1
    assert project.run() == ["tune", "adapter"]
    assert perplexity("out/superseded/adapter-1") == before != perplexity("out/stages/adapter")


@pytest.mark.slow
def test_a_new_language(tmp_path, model_dir):
    project = Project(tmp_path, model_dir, "thai")
    assert project.run() == ["tokenizer", "prepare", "pretrain", "score", "publish"]
    export = project.out.stage("publish").result()
    tokenizer, model = (
        AutoTokenizer.from_pretrained(export),
        AutoModelForCausalLM.from_pretrained(export),
    )
    assert len(tokenizer.encode(" ตะเกียง")) < len(tiny.tokenizer().encode(" ตะเกียง")) / 3
    assert model.get_input_embeddings().num_embeddings >= len(tokenizer)


@pytest.mark.slow
def test_it_ends_with_the_scores_and_the_winning_values(tmp_path, model_dir):
    project = Project(tmp_path, model_dir, searches=True)
    printed = project.start().wait().ok().stdout
    rate = read_yaml(project.out.stage("tune").root / "best.yaml")["hyperparameters"]["training"]
    scores = json.loads((project.out.stage("score").root / "scores.json").read_text())
    answers = (project.out.stage("answer").root / "answers.jsonl").read_text().splitlines()
    rows = [
        ["tune", "training.learning_rate", f"{rate['learning_rate']:.5g}"],
        ["score", "perplexity", f"{scores['perplexity']:.4f}"],
        ["answer", "rows", str(len(answers))],
    ]
    page = project.out.report.read_text()
    for row in rows:
        assert row in [line.split()[:3] for line in printed.splitlines()]
        assert "</td><td>".join(row) in page
    assert max(map(len, printed.splitlines())) <= 100


@pytest.mark.long
def test_ten_kills_run_no_stage_twice_and_change_nothing(tmp_path, model_dir):
    unbroken, killed = (Project(tmp_path / name, model_dir, searches=True) for name in "ab")
    began = time.monotonic()
    unbroken.run()
    seconds, rng, finished = time.monotonic() - began, random.Random(0), set()
    for _ in range(10):
        driver = killed.start()
        until(lambda driver=driver: killed.started() or not driver.process.is_alive())
        time.sleep(rng.uniform(0, seconds / 4))
        driver.process.kill()
        assert driver.wait().status in (0, -signal.SIGKILL)
        assert not finished & set(killed.started())
        stages = killed.out.root.glob("stages/*")
        finished = {path.name for path in stages if "stage_done" in RunFolder(path).state()}
    assert finished and not finished & set(killed.run())
    assert not (killed.out.root / "superseded").exists()
    tiny.assert_same_weights(*(each.out.stage("publish").result() for each in (unbroken, killed)))
    for name, metrics in unbroken.out.final_metrics().items():
        assert name.endswith(("_runtime", "_second")) or killed.out.final_metrics()[name] == metrics


MISTAKES = {
    "Did you mean `tune`?": ("score", {"set": {"model.name": "${tuen}"}}),
    "there is no stage `nothing`": ("publish", {"after": ["nothing"]}),
    "waits for tune": ("tune", {"after": ["answer"]}),
    "two stages are called tune": ("answer", {"name": "Tune"}),
    "Did you mean `exact_match`?": ("score", {"require": {"exact_mach": {"min": 1}}}),
    "Did you mean `eval_loss`?": ("tune", {"require": {"loss": {"max": 1}}}),
    "It reports none": ("publish", {"require": {"loss": {"max": 1}}}),
    "no value could pass": ("score", {"require": {"loss": {"min": 2, "max": 1}}}),
    "the stage score makes no model": ("answer", {"set": {"model.name": "${score}"}}),
    "Stage answer: Cannot read absent.yaml": ("answer", {"config": "absent.yaml"}),
    "is a pipeline itself": ("answer", {"config": "pipeline.yaml"}),
    "Did you mean `temperature`?": ("answer", {"set": {"generation.temprature": 1}}),
    "Did you mean `slots_per_trial`?": ("answer", {"set": {"resources.slots_per_trail": 1}}),
}


@pytest.mark.parametrize("phrase", MISTAKES)
def test_a_mistake_is_refused_before_any_stage_runs(project, phrase):
    name, changes = MISTAKES[phrase]
    project.stage(name).update(changes)
    project.start().wait().refused(phrase)
    assert project.started() == []


def test_a_reference_in_a_stages_own_file_is_refused(project):
    config = read_yaml(tiny.ROOT / "experiments/export.yaml")
    config["hyperparameters"]["model"]["name"] = "${tune}"
    (project.folder / "export.yaml").write_text(to_yaml(config))
    project.stage("publish").update(config="export.yaml", set={})
    project.start().wait().refused("${tune} is filled in only under the stage's `set`")


def test_a_scripts_arguments_count_in_their_order(tmp_path):
    def known_by(words):
        config = {"entrypoint": f"python3 own.py {words}", "searcher": {"metric": "loss"}}
        return identity(experiment_of(config, tmp_path, ()), {})

    assert known_by("--a 1 --b 2") == known_by("--a 1 --b 2") != known_by("--a 2 --b 1")


@pytest.mark.parametrize("start", ["code/own.py", "-m code.own"])
def test_the_modules_that_a_script_imports_count(tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    used = {
        "code/own.py": "import json, determined_llm, beside\ndef f(): from tools.text import clean",
        "code/beside.py": "import own",
        "tools/__init__.py": "",
        "tools/text.py": "from . import marks\nfrom .deep.words import *",
        "tools/marks.py": "not Python at all",
        "tools/deep/words.py": "from .. import lists",
        "tools/lists.py": "",
    }
    texts = used | {"tools/unused.py": "", "determined_llm/__init__.py": ""}
    for name, text in texts.items():
        files.write_text(tmp_path / name, text)
    config = {"entrypoint": f"python3 {start}", "searcher": {"metric": "loss"}}
    for name, text in texts.items():
        before = identity(experiment_of(config, tmp_path, ()), {})
        files.write_text(tmp_path / name, f"{text}\n# edited")
        assert (identity(experiment_of(config, tmp_path, ()), {}) != before) == (name in used), name


def test_check_looks_into_every_stage(project):
    check = functools.partial(detllm, "check", cwd=project.folder)
    notes = check(project.write(), "--local").ok().stdout
    assert "Stage score: ${tune} is not checked, as the stage tune makes it." in notes
    project.stage("answer")["set"]["input"] = "absent.jsonl"
    project.stage("score")["require"] = {"exact_mach": {"min": 1}}
    project.stage("tune")["set"]["lora.target_modules"] = ["query"]
    check(project.write(), "--local").refused(
        "3 problems", "Stage answer: hyperparameters.input", "`exact_match`?", "no module `query`"
    )


def test_a_driver_on_a_cluster_holds_no_slot_and_sees_the_inputs(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.config["resources"]["slots_per_trial"] = 1
    stages = [Stage(**each) for each in project.config["hyperparameters"]["stages"]]
    slots, mount = Review(experiment_of(project.config, project.folder, ()), stages, True).problems
    assert "Write 0 here" in slots and "the pipeline's own `bind_mounts`" in mount


def test_stages_inherit_the_cluster_sections_and_text_stays_text():
    pipeline = {"environment": {"image": "mine", "environment_variables": ["A=1"]}, "project": "p"}
    given = {"model.name": "${a}/model", "generation.prompt_template": "It costs ${a}"}
    stage = Stage(name="b", config=str(tiny.ROOT / "experiments/infer.yaml"), set=given)
    config = stage_experiment(stage, pipeline, {"a": "/runs"}.get).config
    assert config["environment"]["environment_variables"] == ["A=1", "PIP_BREAK_SYSTEM_PACKAGES=1"]
    assert config["environment"]["image"].startswith("pytorch/") and config["project"] == "p"
    assert config["hyperparameters"]["model"]["name"] == "/runs/model"
    assert config["hyperparameters"]["generation"]["prompt_template"] == "It costs ${a}"


@pytest.mark.parametrize("value", [None, float("nan"), "NaN"])
def test_what_is_no_number_passes_no_gate(value):
    assert MetricBounds(min=0).objection(value) and MetricBounds(max=0).objection(value)


@given(st.integers(0, 200), st.floats(0.001, 0.999))
def test_a_negative_fraction_is_the_rest(count, share):
    picked, rest = (list(sample(range(1, count + 1), each)) for each in (share, -share))
    assert sorted(filter(None, picked + rest)) == list(range(1, count + 1))


@pytest.mark.slow
def test_the_pipeline_from_init_tests_on_rows_that_it_did_not_train_on(tmp_path, model_dir):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(30))
    detllm("init", tmp_path / "work", "--model", model_dir, "--data", rows).ok()
    log = detllm("run", "pipeline.yaml", cwd=tmp_path / "work").ok().stderr
    run = RunFolder(tmp_path / "work/runs/work-pipeline")
    assert "warning" not in log and len(run.stage("tune").trials()) == 4
    scores = json.loads((run.stage("score").root / "scores.json").read_text())
    assert scores["perplexity"] < scores["against"]["perplexity"]
    assert AutoModelForCausalLM.from_pretrained(run.stage("publish").result())
