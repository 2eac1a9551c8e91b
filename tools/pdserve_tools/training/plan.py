"""Checks a run's options against its target and prompts, before any work is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
import xxhash

from pdserve_api.errors import UserError
from pdserve_api.hub import fetch_checkpoint, needs_download, read_config, read_json
from pdserve_api.locations import plain_name
from pdserve_tools.training import prompts
from pdserve_tools.training.answers import StoredAnswer, stored_answers
from pdserve_tools.training.model import Shape
from pdserve_tools.training.options import Options
from pdserve_tools.training.output import check_output
from pdserve_tools.training.target import TargetWeights, target_config
from pdserve_worker.checkpoint.empty import EmptyCheckpoint
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.checkpoint.tokenizer_files import read_tokenizer_files
from pdserve_worker.models.layers.decoder_config import DecoderConfig

_DEFAULT_VOCABULARY = 10_240
_DEFAULT_MARKOV_RANK = 112


@dataclass(frozen=True)
class Plan:
    options: Options
    target: TargetWeights
    shape: Shape
    stop_ids: list[int]
    positions: int  # in the longest sequence
    training: list[prompts.Job]
    validation: list[prompts.Job]
    answer_settings: dict[str, object]  # all that the answers depend on

    def answers(self, jobs: Sequence[prompts.Job]) -> list[StoredAnswer]:
        return [answer for job in jobs for answer in stored_answers(self.options.work / "answers", job)]


def make_plan(options: Options) -> Plan:
    check_output(options.output)
    chats = prompts.distinct_prompts(options.prompts)
    name = plain_name(options.model)
    if needs_download(options.model, options.revision):
        config = read_config(options.model, options.revision)
        _check_options(options, target_config(name, EmptyCheckpoint(config, name)))
    folder = fetch_checkpoint(options.model, options.revision)
    target = TargetWeights.read(name, Checkpoint(folder))
    shape = _check_options(options, target.config)
    check_output(options.output, target.checkpoint)
    files = read_tokenizer_files(folder)
    room = target.config.context_limit - options.answer_tokens
    sources = prompts.tokenise(chats, options.prompts, files, min(room, prompts.MAX_PROMPT_TOKENS))
    if unknown := sorted(options.weights.keys() - sources.keys()):
        raise UserError(
            f"--weight names {unknown}, but the sources in {options.prompts} are {sorted(sources)}"
        )
    training, validation = prompts.split(sources, options.held_out)
    return Plan(
        options,
        target,
        shape,
        stop_ids=files.eos_token_ids,
        positions=max(len(prompt) for source in sources.values() for prompt in source)
        + options.answer_tokens,
        training=list(islice(prompts.training_jobs(training, options.weights), -(-options.answers // 2))),
        validation=prompts.validation_jobs(validation),
        answer_settings={
            "model": _model_identity(options.work, target.checkpoint),
            "set of prompts": xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(sources)),
            "--weight": dict(options.weights),
            "--answer-tokens": options.answer_tokens,
            "--held-out": options.held_out,
        },
    )


def _model_identity(work: Path, checkpoint: Checkpoint) -> object:
    """A run that an earlier release began keeps that release's fingerprint of the model."""
    if (record := work / "answers.json").exists():
        recorded = read_json(record).get("model")
        if checkpoint.is_identified_by(recorded):
            return recorded
    return checkpoint.fingerprint()


def _check_options(options: Options, config: DecoderConfig) -> Shape:
    """Returns the draft's shape, if the options fit the model."""
    if options.answer_tokens >= config.context_limit:
        raise UserError(f"--answer-tokens must be below the model's context, {config.context_limit}")
    tokens, hidden = config.vocab_size, config.hidden_size
    vocabulary = options.vocabulary or min(_DEFAULT_VOCABULARY, tokens - 1)
    markov_rank = options.markov_rank or min(_DEFAULT_MARKOV_RANK, hidden)
    # With a whole vocabulary, the format would have no place for the draft's own head.
    if vocabulary >= tokens:
        raise UserError(f"--vocabulary must be below the model's, {tokens}")
    if markov_rank > hidden:
        raise UserError(f"--markov-rank must be at most the model's hidden size, {hidden}")
    return Shape(
        block_size=options.block_size, layers=options.layers, vocabulary=vocabulary, markov_rank=markov_rank
    )
