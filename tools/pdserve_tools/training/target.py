"""Reads the target's config, embedding and head for training."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models import family_of
from pdserve_worker.models.layers.decoder import vocabulary_names
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.llama import read_config

HIDDEN_SIZES = range(32, 2049)  # the statistics grow with its square
_TAP_COUNT = 6


@dataclass(frozen=True)
class TargetWeights:
    name: str
    checkpoint: Checkpoint
    config: DecoderConfig
    embedding: Tensor  # float32 [vocabulary, hidden]
    head: Tensor  # the same
    final_norm: Tensor  # [hidden]

    @classmethod
    def read(cls, name: str, checkpoint: Checkpoint) -> Self:
        config = target_config(name, checkpoint)
        shape = config.vocab_size, config.hidden_size
        first, last = vocabulary_names(checkpoint, config)
        embedding = checkpoint.weight(f"{first}.weight", *shape).float()
        head = embedding if last == first else checkpoint.weight(f"{last}.weight", *shape)
        final_norm = checkpoint.weight("model.norm.weight", config.hidden_size)
        return cls(name, checkpoint, config, embedding, head.float(), final_norm.float())

    @property
    def taps(self) -> list[int]:
        """Evenly spaced, from the embedding to the last layer's output."""
        layers = self.config.num_hidden_layers
        return sorted({round(index * layers / (_TAP_COUNT - 1)) for index in range(_TAP_COUNT)})


def target_config(name: str, checkpoint: Checkpoint) -> DecoderConfig:
    """Refuses a model that cannot be a target. It reads no tensor."""
    family_of(checkpoint)
    config = read_config(checkpoint)
    if config.hidden_size not in HIDDEN_SIZES:
        raise UserError(
            f"{name} has a hidden size of {config.hidden_size}; train-draft is for small models, "
            f"from {HIDDEN_SIZES[0]} to {HIDDEN_SIZES[-1]}"
        )
    return config
