"""Loads an EAGLE-3 draft, and checks it against its target."""

from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.speculation.eagle3.config import read_eagle3_config
from pdserve_worker.speculation.eagle3.layers import Eagle3Layers, Fusion
from pdserve_worker.speculation.interface import Draft, Target
from pdserve_worker.speculation.mtp.draft import MtpDraft
from pdserve_worker.speculation.mtp.extend import Taps
from pdserve_worker.speculation.mtp.predictor import Predictor
from pdserve_worker.speculation.standalone import check_target, load_head


def load_eagle3(checkpoint: Checkpoint, target: Target, block_size: int) -> Draft:
    model, config = target.model, read_eagle3_config(checkpoint, target.model.layer_count)
    check_target(checkpoint, config.target, target)
    weights = Weights(checkpoint, target.ops, target.dtype, mesh=target.mesh)
    tokens = config.settings.draft_vocab_size or model.vocab_size
    head = load_head(weights, model.head, tokens, config.layers.hidden_size)
    predictor = Predictor(Eagle3Layers(weights, config, model), target, *head)
    draft = MtpDraft(
        block_size, predictor, Taps(config.target.taps, model.hidden_size, Fusion(weights, config))
    )
    for prefix in (config.first_layer, "layers", "fc", "input_norm"):  # a norm that its config leaves out
        checkpoint.refuse_unused(prefix)
    draft.fingerprint = checkpoint.fingerprint()
    return draft
