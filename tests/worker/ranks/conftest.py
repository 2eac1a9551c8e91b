import pytest

from tests.support.checkpoints import write_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """It has biases, a tied head, a vocabulary that no TP divides, 2 KV heads, and 5 layers."""
    sizes = {"vocab_size": 271, "num_hidden_layers": 5, "tie_word_embeddings": True}
    return write_tiny_model(tmp_path_factory.mktemp("model"), attention_bias=True, **sizes)
