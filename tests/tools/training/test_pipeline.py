import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import xxhash
from safetensors import deserialize
from transformers import AutoModelForCausalLM

from pdserve_api.errors import UserError
from pdserve_tools.training.answers import StoredAnswer
from pdserve_tools.training.options import locked
from pdserve_tools.training.pipeline import train_draft
from pdserve_tools.training.plan import make_plan
from pdserve_tools.training.trainer import Trainer
from pdserve_worker.sequence import Step
from tests.tools.training.runs import prefilled, serving_worker, write_predictable_model


def weights(options):
    return (options.output / "model.safetensors").read_bytes()


def interrupted(owner, method, calls):
    """Lets `calls` calls through, then acts as Ctrl-C."""
    original, remaining = getattr(owner, method), iter(range(calls))

    def call(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    return mock.patch.object(owner, method, call)


def copied(trained, folder, **changes):
    shutil.copytree(trained.options.work, folder / "work")
    return trained.elsewhere(folder, **changes)


def test_training_raises_held_out_acceptance(trained, tmp_path):
    options = copied(trained, tmp_path, steps=1)
    (options.work / "checkpoint.safetensors").unlink()
    untrained = train_draft(options)
    for mode in ("greedy", "sampled"):
        assert trained.lengths[mode] > untrained[mode] + 0.3


def test_a_run_interrupted_in_both_phases_ends_the_same_on_more_threads(trained, tmp_path):
    options = trained.elsewhere(tmp_path, threads=2)
    with interrupted(StoredAnswer, "write", 51), pytest.raises(KeyboardInterrupt):
        train_draft(options)
    with interrupted(Trainer, "advance", 28), pytest.raises(KeyboardInterrupt):
        train_draft(options)
    # The last run may write no answer, and take only the steps after the checkpoint at 25.
    with interrupted(StoredAnswer, "write", 0), interrupted(Trainer, "advance", options.steps - 25):
        assert train_draft(options) == trained.lengths
    assert weights(options) == weights(trained.options)


def test_a_finished_run_continues_with_more_answers_and_steps(trained, tmp_path):
    options = copied(trained, tmp_path, answers=124, steps=43)
    with interrupted(StoredAnswer, "write", 4), interrupted(Trainer, "advance", 3):
        train_draft(options)
    assert weights(options) != weights(trained.options)


def test_answers_record_what_transformers_computes(trained):
    plan = make_plan(trained.options)
    target = AutoModelForCausalLM.from_pretrained(trained.options.model, dtype=torch.float32)
    for stored in plan.answers([plan.training[0], plan.training[-1]]):
        answer = stored.read()
        with torch.no_grad():
            output = target(answer.tokens[None, :-1], output_hidden_states=True)
        *taps, last = answer.taps.float().chunk(len(plan.target.taps), dim=1)
        found = torch.stack([*taps, target.model.norm(last)])
        torch.testing.assert_close(found, torch.cat(output.hidden_states), atol=0.05, rtol=0.02)
        logprobs = output.logits[0, answer.prompt_length - 1 :].log_softmax(1)
        torch.testing.assert_close(
            answer.top_logprobs, logprobs.gather(1, answer.top_ids.long()), atol=0.1, rtol=0
        )
        if not stored.sampling.temperature:
            assert answer.tokens[answer.prompt_length :].tolist() == answer.top_ids[:, 0].tolist()


@pytest.mark.parametrize("mode", ["greedy", "sampled"])
def test_the_reported_acceptance_is_what_serving_gets(trained, mode):
    plan = make_plan(trained.options)
    worker = serving_worker(trained.options.model, trained.options.output, dtype="bfloat16")
    rounds = emitted = 0
    for stored in plan.answers(plan.validation)[mode == "sampled" :: 2]:
        answer, sampling = stored.read(), stored.sampling
        sequence = prefilled(
            worker,
            answer.tokens[: answer.prompt_length].tolist(),
            len(answer.top_ids) + 1,
            seed=sampling.seed,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
        )
        while len(sequence.tokens) < len(answer.tokens):
            samples = worker.engine.step(Step(decoding=[sequence]), 1).decoded[0].samples
            sequence.tokens += [sample.token for sample in samples]
            rounds, emitted = rounds + 1, emitted + len(samples)
        assert sequence.tokens[: len(answer.tokens)] == answer.tokens.tolist()
    assert emitted / rounds == pytest.approx(trained.lengths[mode], rel=0.04)  # export rounds the weights


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_other_families_and_extreme_options_train(trained, tmp_path, architecture):
    model = write_predictable_model(tmp_path / "model", architecture=architecture, tie_word_embeddings=True)
    small = {"answers": 2, "steps": 2, "block_size": 1, "layers": 1, "vocabulary": None, "markov_rank": None}
    options = trained.elsewhere(tmp_path, model=str(model), **small)
    assert 1 <= train_draft(options)["greedy"] <= 2
    serving_worker(model, options.output, block_size=1, architecture=architecture)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {"poems": 2}}, r"names \['poems'\], but the sources"),
        ({"weights": {}}, "begun with a different --weight"),
        ({"answer_tokens": 16}, "begun with a different --answer-tokens"),
        ({"answer_tokens": 2048}, "below the model's context"),
        ({"layers": 1}, "different layers: to reuse its answers"),
        ({"vocabulary": 272}, "--vocabulary must be below"),
        ({"markov_rank": 65}, "--markov-rank must be at most"),
        ({"steps": 39}, "has had 40 steps already"),
    ],
)
def test_options_that_cannot_work_are_refused(trained, changes, message):
    with pytest.raises(UserError, match=message):
        train_draft(dataclasses.replace(trained.options, **changes))


def test_work_for_another_model_or_other_prompts_is_refused(trained, tmp_path):
    model = write_predictable_model(tmp_path / "model", seed=1)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(trained.options.prompts.read_text() + "\n" + json.dumps({"prompt": "more"}))
    with pytest.raises(UserError, match="different model, set of prompts"):
        train_draft(
            dataclasses.replace(trained.options, model=str(model), prompts=prompts, output=tmp_path / "new")
        )


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("without", [None, "config.json", "model.safetensors"])
def test_a_model_is_never_overwritten(trained, tmp_path, without):
    write_predictable_model(tmp_path)
    if without:
        (tmp_path / without).unlink()
    with pytest.raises(UserError, match="train-draft did not write"):
        train_draft(dataclasses.replace(trained.options, output=tmp_path))


def test_a_draft_for_another_model_is_never_overwritten(trained, tmp_path):
    model = write_predictable_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="a draft for another model"):
        train_draft(dataclasses.replace(trained.options, model=str(model), work=tmp_path / "work"))


def test_an_earlier_draft_is_kept_once_and_only_if_it_differs(trained, tmp_path):
    options = copied(trained, tmp_path)
    shutil.copytree(trained.options.output, options.output)
    train_draft(options)
    assert not (options.output / "earlier-1").exists()
    with mock.patch("pdserve_tools.training.pipeline._EXPORT_STEPS", 1):
        train_draft(dataclasses.replace(options, steps=options.steps + 2))
    assert [path.name for path in options.output.glob("earlier-*")] == ["earlier-1"]
    assert (
        files_of(options.output / "earlier-1") == files_of(trained.options.output) != files_of(options.output)
    )


def test_a_run_of_the_first_release_resumes(trained, tmp_path):
    """That release hashed all tensors in one stream."""
    options, model = copied(trained, tmp_path, steps=41), Path(trained.options.model)
    shutil.copytree(trained.options.output, options.output)
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(deserialize((model / "model.safetensors").read_bytes())):
        digest.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode() + tensor["data"])
    described = json.dumps(
        [json.loads((model / "config.json").read_text()), digest.hexdigest()], sort_keys=True
    )
    for path, fields in {
        options.output / "config.json": {"target_fingerprint": digest.hexdigest()},
        options.work / "answers.json": {"model": xxhash.xxh3_128_hexdigest(described.encode())},
    }.items():
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with interrupted(StoredAnswer, "write", 0), interrupted(Trainer, "advance", 1):
        train_draft(options)
    assert weights(options) != weights(trained.options)


def test_a_users_files_in_the_work_folder_are_left_alone(trained, tmp_path):
    (tmp_path / "lock").write_text("mine")
    with locked(tmp_path):
        (tmp_path / "checkpoint.safetensors").write_text("mine")
    with pytest.raises(UserError, match="choose another --work"):
        train_draft(dataclasses.replace(trained.options, work=tmp_path))
    assert set(files_of(tmp_path).values()) == {b"mine"}


def test_two_runs_cannot_share_a_work_folder(trained):
    with locked(trained.options.work), pytest.raises(UserError, match="another train-draft"):
        train_draft(trained.options)


def test_a_full_disk_is_foreseen(trained, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    with mock.patch("shutil.disk_usage", return_value=usage), pytest.raises(UserError, match="GB free"):
        train_draft(trained.elsewhere(tmp_path))


@pytest.mark.parametrize("name", ["checkpoint", "statistics", "answers/held-out-000000-0"])
@pytest.mark.parametrize("damage", ["cut short", "other tensors"])
def test_a_damaged_file_is_named(trained, tmp_path, name, damage):
    options = copied(trained, tmp_path)
    path = options.work / f"{name}.safetensors"
    path.write_bytes(path.read_bytes()[:-9] if damage == "cut short" else weights(trained.options))
    with pytest.raises(UserError, match=f"{name}.safetensors is damaged"):
        train_draft(options)
