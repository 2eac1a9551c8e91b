"""Compares what a prefill and a decode worker must agree on before they exchange KV."""

from collections.abc import Iterator

from msgspec import Struct, structs

from pdserve_api.layout import StateLayout

_MAX_COMPONENT_DIFFERENCES = 4


class ModelIdentity(Struct, frozen=True, kw_only=True):
    """Identifies the weights, tokenizer and precision. A request resumes only where this is equal."""

    weights: str  # fingerprint of the tensors and config
    tokenizer: str  # fingerprint of the tokenizer and chat template
    dtype: str
    quantization: str | None = None
    cache_dtype: str | None = None
    images: str = ""  # fingerprint of the image processor, if it reads images


class Compatibility(Struct, frozen=True, kw_only=True):
    """Holds all that must be equal on a prefill and a decode worker for them to pair."""

    model: ModelIdentity
    layout: StateLayout  # of all ranks together, the draft's components included
    transfer_backend: str
    transfer_protocol: str
    speculative_method: str | None = None
    draft_weights: str | None = None
    dspark_block_size: int | None = None


def differences(prefill: Compatibility, decode: Compatibility) -> list[str]:
    """One line for each field that keeps the two from pairing. Empty if they are compatible."""
    return list(_field_differences("", prefill, decode))


def _field_differences(prefix: str, prefill: Struct, decode: Struct) -> Iterator[str]:
    for field in structs.fields(prefill):
        ours, theirs = getattr(prefill, field.name), getattr(decode, field.name)
        if ours == theirs:
            continue
        if isinstance(ours, Struct):
            yield from _field_differences(f"{prefix}{field.name}.", ours, theirs)
        elif isinstance(prefill, StateLayout) and isinstance(decode, StateLayout) and isinstance(ours, tuple):
            # A deep model repeats one difference in every layer.
            lines = list(_component_differences(prefix, prefill, decode))
            yield from lines[:_MAX_COMPONENT_DIFFERENCES]
            if len(lines) > _MAX_COMPONENT_DIFFERENCES:
                yield f"{prefix}components: {len(lines) - _MAX_COMPONENT_DIFFERENCES} more differences"
        else:
            yield f"{prefix}{field.name}: prefill has {ours}, decode has {theirs}"


def _component_differences(prefix: str, prefill: StateLayout, decode: StateLayout) -> Iterator[str]:
    ours = {component.label: component for component in prefill.components}
    theirs = {component.label: component for component in decode.components}
    for label in ours | theirs:
        if label in ours and label in theirs:
            yield from _field_differences(f"{prefix}{label}.", ours[label], theirs[label])
        else:
            yield f"{prefix}{label}: only {'prefill' if label in ours else 'decode'} has it"
