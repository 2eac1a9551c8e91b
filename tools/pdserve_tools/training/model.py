"""A DSpark draft as it is trained. `tensors` gives the same function in the checkpoint's terms."""

from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional

from pdserve_tools.training.backbone import Backbone, Rows
from pdserve_tools.training.spaces import Spaces
from pdserve_worker.models.layers.decoder_config import DecoderConfig

HEADS = 9

_WINDOW = 512  # however long the context, the draft sees only distances that it was trained on
_ROPE_THETA = 1e10  # three quarters of a head hardly turn, so it can match tokens at any distance
_BIGRAM_GAIN = 0.35
_UNIGRAM_GAIN = 0.65


class Shape(Struct, frozen=True, kw_only=True):
    block_size: int
    layers: int
    vocabulary: int
    markov_rank: int


def layer_config(target: DecoderConfig, layers: int) -> DecoderConfig:
    """Sliding layers are causal within a block, which lets training cut blocks short."""
    return DecoderConfig(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=16 * -(-target.hidden_size // 12),
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        head_dim=16 * -(-target.hidden_size // (16 * HEADS)),
        max_position_embeddings=target.context_limit,
        rope_theta=_ROPE_THETA,
        sliding_window=_WINDOW,
        use_sliding_window=True,
        layer_types=["sliding_attention"] * layers,
    )


class Output(NamedTuple):
    hidden: Tensor  # [rows, hidden]
    markov: Tensor  # [rows, markov_rank]: `markov_w1` of each row's true previous token
    confidence_logits: Tensor  # [rows]


class MarkovHead(nn.Module):
    """Corrects logits by the previous token.

    Each table is a map of fixed features, which reaches unseen tokens, plus a free row for each token.

    It starts as the target's mean logits after each token. The last column is a constant: a bias.
    """

    def __init__(self, spaces: Spaces, markov_rank: int) -> None:
        super().__init__()
        vocabulary, hidden = spaces.head.shape
        self._spaces = spaces
        self._scale = 2 / markov_rank
        learned = markov_rank - 1
        self.from_successors = nn.Parameter(torch.eye(hidden)[:, :learned].clone())
        self.from_embedding = nn.Parameter(torch.zeros(hidden, learned))
        self.from_head = nn.Parameter(spaces.successor_to_stream[:learned].T * _BIGRAM_GAIN / self._scale)
        self.input_table = nn.Parameter(torch.zeros(vocabulary + 1, learned))
        self.output_table = nn.Parameter(torch.zeros(vocabulary, learned))
        log_frequency = spaces.frequency.log()
        self.bias_table = nn.Parameter(_UNIGRAM_GAIN * (log_frequency - log_frequency.mean())[:, None])

    def w1(self, tokens: Tensor) -> Tensor:
        spaces = self._spaces
        rows = spaces.successors[tokens] @ self.from_successors + self.input_table[spaces.columns[tokens]]
        rows = rows + 0.3 * (spaces.white_embedding[tokens] @ self.from_embedding)
        return torch.cat([rows, torch.ones(len(tokens), 1)], dim=1)

    def w2(self) -> tuple[Tensor, Tensor]:
        """The whole table is `head @ first + second`. Multiplying it out would cost more than using it."""
        through_head = functional.pad(self._scale * self.from_head, (0, 1))
        return through_head, torch.cat([self._scale * self.output_table, self.bias_table], dim=1)


class DraftModel(nn.Module):
    def __init__(self, target: DecoderConfig, shape: Shape, spaces: Spaces, positions: int) -> None:
        super().__init__()
        self.shape = shape
        self.spaces = spaces
        self.config = layer_config(target, shape.layers)
        self.fuse = nn.Parameter(torch.zeros(spaces.tap_whitening.shape))  # [taps, inputs, outputs]
        self.backbone = Backbone(self.config, positions + shape.block_size)
        self.markov = MarkovHead(spaces, shape.markov_rank)
        self.confidence = nn.Parameter(torch.zeros(target.hidden_size + shape.markov_rank))
        # Evens out the sizes of the two kinds of feature.
        self._confidence_scale = torch.tensor([1.0] * target.hidden_size + [0.03] * shape.markov_rank)

    def forward(self, tokens: Tensor, taps: Tensor, rows: Rows) -> Output:
        """`tokens` and `taps` are a whole sequence's."""
        spaces = self.spaces
        taps = taps[: int(rows.anchors[-1])].float().view(-1, *self.fuse.shape[:2])
        whitened = (taps.transpose(0, 1) @ spaces.tap_whitening).transpose(0, 1).flatten(1)
        previous = tokens[rows.positions]
        inputs = spaces.embedding[previous.where(rows.offsets == 0, spaces.mask_token_id)]
        hidden = self.backbone(inputs, whitened @ self.fuse.flatten(0, 1), rows)

        distinct, places = torch.unique(previous, return_inverse=True)
        markov = self.markov.w1(distinct).index_select(0, places)
        confidence = torch.cat([hidden, markov], dim=1) @ (self.confidence * self._confidence_scale)
        return Output(hidden, markov, confidence)

    def logits(self, output: Output, columns: Tensor | slice = slice(None)) -> Tensor:
        """With the Markov bias. `columns` index the draft's vocabulary."""
        through_head, table = self.markov.w2()
        hidden = output.hidden + output.markov @ through_head.T
        return (hidden @ self.spaces.head[columns].T).addmm_(output.markov, table[columns].T)

    @torch.no_grad()
    def tensors(self, confidence_slope: float = 1.0, confidence_offset: float = 0.0) -> dict[str, Tensor]:
        """The arguments calibrate the confidence's logit."""
        spaces = self.spaces
        columns = torch.arange(len(spaces.token_ids))
        through_head, table = self.markov.w2()
        return self.backbone.state_dict() | {
            "fc.weight": (spaces.tap_whitening @ self.fuse).flatten(0, 1).T,
            "lm_head.weight": spaces.head,
            "markov_head.markov_w1.weight": self.markov.w1(torch.arange(self.config.vocab_size)),
            "markov_head.markov_w2.weight": spaces.head @ through_head + table,
            "confidence_head.proj.weight": (confidence_slope * self.confidence * self._confidence_scale)[
                None
            ],
            "confidence_head.proj.bias": torch.tensor([confidence_offset]),
            "d2t": spaces.token_ids - columns,
            "t2d": spaces.columns < len(columns),
        }
