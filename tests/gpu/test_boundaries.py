"""The check of the serving tests can fail. It needs no GPU here: the faults are planted in a CPU's stream."""

from dataclasses import replace

import pytest

from tests.gpu import boundaries
from tests.gpu.scenarios import new_streams, receive, rescore
from tests.support.checkpoints import write_tiny_model
from tests.support.deployment import Deployment, write_manifest

LENGTH, BOUNDARY = 160, 80


@pytest.fixture(scope="module")
def faults_after(tmp_path_factory):
    """Edits an honest stream's tokens and logprobs alike. It stays as long as was asked."""
    folder = write_tiny_model(tmp_path_factory.mktemp("model"))
    with Deployment(write_manifest(folder / "manifest.yaml", folder), colocated=True) as deployment:
        (honest,) = new_streams(1, LENGTH + 1)
        receive(deployment, honest)

        def check(edit_tokens, edit_logprobs=None):
            tokens, logprobs = edit_tokens(honest.tokens), (edit_logprobs or edit_tokens)(honest.logprobs)
            stream = replace(honest, length=LENGTH, tokens=tokens[:LENGTH], logprobs=logprobs[:LENGTH])
            rescore(deployment, stream)
            return " ".join(boundaries.faults([stream]))

        yield check


def test_an_honest_stream_passes(faults_after):
    assert not faults_after(list)


@pytest.mark.parametrize("at", [1, BOUNDARY, LENGTH - 8])
def test_a_lost_or_repeated_token_fails(faults_after, at):
    assert "not drawn for its position" in faults_after(lambda values: values[:at] + values[at + 1 :])
    assert "not drawn for its position" in faults_after(lambda values: values[:at] + values[at - 1 :])


def test_logprobs_from_another_state_fail(faults_after):
    drifted = faults_after(list, lambda values: values[:BOUNDARY] + [v + 1e-6 for v in values[BOUNDARY:]])
    assert "differ from a fresh pass" in drifted


def test_a_logprob_from_a_poisoned_page_fails(faults_after):
    assert "not a number" in faults_after(
        list, lambda values: [*values[:BOUNDARY], None, *values[BOUNDARY + 1 :]]
    )


def test_a_short_stream_fails(faults_after):
    assert f"after {LENGTH - 1} of {LENGTH} tokens" in faults_after(lambda values: values[: LENGTH - 1])
