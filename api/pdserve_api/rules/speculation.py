"""Rules for speculative decoding."""

from pdserve_api.attention_backends import BACKENDS, MLA_BACKENDS
from pdserve_api.families import families_with, traits_of
from pdserve_api.rules.rule import RuleTable, difference
from pdserve_api.spec import ROLES, Method, RoleName, Spec

RULES = RuleTable()

_STANDALONE: tuple[Method, ...] = ("eagle3", "dflash")  # they always have a checkpoint of their own


def _uses(spec: Spec, method: Method) -> bool:
    return any(spec.speculation(role).method == method for role in ROLES)


def _standalone_method(spec: Spec) -> str | None:
    return next((f"the method is {name}" for name in _STANDALONE if _uses(spec, name)), None)


@RULES.spec_rule(
    "speculative-method",
    "spec.speculative.method",
    when="A `speculative` section has settings but no method, or the roles' methods differ.",
    reason="both roles need one and the same method",
    fix="set it once, in the shared section, or remove every speculative section",
)
def _method(spec: Spec) -> str | None:
    prefill, decode = (spec.speculation(role).method for role in ROLES)
    sections = (spec.speculative, spec.prefill.speculative, spec.decode.speculative)
    if not (prefill or decode) and any(section and section.model_fields_set for section in sections):
        return "none is given"
    return difference(prefill, decode)


@RULES.spec_rule(
    "speculative-draft",
    "spec.speculative.draft",
    when="The roles' drafts differ.",
    reason="prefill computes the draft's state for decode, so both need the same draft",
    fix="set it once, in the shared section",
)
def _same_draft(spec: Spec) -> str | None:
    return difference(*(spec.speculation(role).draft for role in ROLES))


@RULES.spec_rule(
    "dspark-draft",
    "spec.speculative.draft",
    when="DSpark has no `draft`, and the family's checkpoints hold none.",
    reason="DSpark needs a draft, and this family's checkpoints hold none",
    fix="give a draft's folder or hub id, make one with `pdserve train-draft`, or use method: ngram",
)
def _draft_given(spec: Spec) -> str | None:
    has_draft = any(spec.speculation(role).draft for role in ROLES)
    if _uses(spec, "dspark") and not has_draft and not traits_of(spec.model.architecture).dspark:
        return f"architecture is {spec.model.architecture}"
    return None


@RULES.spec_rule(
    "standalone-draft",
    "spec.speculative.draft",
    when="The method is `eagle3` or `dflash`, and there is no `draft`.",
    reason="this method needs a draft that was trained for the model",
    fix="give its hub id or folder",
)
def _standalone_given(spec: Spec) -> str | None:
    return None if any(spec.speculation(role).draft for role in ROLES) else _standalone_method(spec)


@RULES.spec_rule(
    "eagle3-backend",
    "spec.speculative.attentionBackend",
    when="`eagle3` comes with an `attentionBackend`.",
    reason="an EAGLE-3 draft uses its model's attention backend",
    fix="remove attentionBackend",
)
def _eagle3_backend(spec: Spec) -> str | None:
    named = {spec.speculation(role).attention_backend for role in ROLES} - {"auto"}
    return ", ".join(sorted(named)) if _uses(spec, "eagle3") else None


@RULES.role_rule(
    "standalone-layout",
    "spec.<role>.parallelism",
    when="The method is `eagle3` or `dflash`, and `pp` or `cp` is above 1. Any `tp`, `ep` and `dp` will do.",
    reason="this draft reads several of the model's layers, for all of a step's tokens",
    fix="set pp and cp to 1",
)
def _standalone_layout(spec: Spec, role: RoleName) -> str | None:
    sizes = spec.workers(role).parallelism
    is_refused = _standalone_method(spec) and sizes.pp * sizes.cp > 1
    return f"pp is {sizes.pp}, and cp is {sizes.cp}" if is_refused else None


def _add_no_draft_rule(method: Method, why: str) -> None:
    @RULES.spec_rule(
        f"{method}-draft",
        "spec.speculative",
        when=f"`{method}` comes with a `draft` or an `attentionBackend`.",
        reason=f"{why}, so a draft's settings would do nothing",
        fix="remove them, or set them to null",
    )
    def _none_given(spec: Spec) -> str | None:
        users = [settings for role in ROLES if (settings := spec.speculation(role)).method == method]
        given = {
            "draft is set": any(settings.draft for settings in users),
            "attentionBackend is set": any(settings.attention_backend != "auto" for settings in users),
        }
        return ", ".join(found for found, is_given in given.items() if is_given)


_add_no_draft_rule("ngram", "ngram runs no draft model")
_add_no_draft_rule("mtp", "MTP runs one more layer of the model itself")


@RULES.spec_rule(
    "mtp-family",
    "spec.speculative.method",
    when="The method is `mtp`, and the family's checkpoints hold no MTP layer.",
    reason=f"MTP is for the families whose checkpoints hold an MTP layer: {families_with('mtp')}",
    fix="use dspark or ngram",
)
def _mtp_family(spec: Spec) -> str | None:
    architecture = spec.model.architecture
    return (
        f"architecture is {architecture}" if _uses(spec, "mtp") and not traits_of(architecture).mtp else None
    )


@RULES.spec_rule(
    "mtp-verify",
    "spec.speculative.verify",
    when="MTP has adaptive verification, and decode's `dp` is above 1.",
    reason="DP groups share the MTP layer's experts, so none of them can choose to skip drafting",
    fix="set verify: static, or decode's dp to 1",
)
def _mtp_verify(spec: Spec) -> str | None:
    settings, groups = spec.speculation("decode"), spec.decode.parallelism.dp
    is_refused = settings.method == "mtp" and settings.verify != "static" and groups > 1
    return f"it is adaptive, and dp is {groups}" if is_refused else None


@RULES.spec_rule(
    "attention-backend",
    "spec.speculative.attentionBackend",
    when="`attentionBackend` is neither `auto` nor a backend's name.",
    reason="there is no such attention backend",
    fix=f"use one of auto, {', '.join(BACKENDS)}",
)
def _known_backend(spec: Spec) -> str | None:
    return ", ".join(
        sorted(
            {spec.speculation(role).attention_backend for role in ROLES} - {"auto", *BACKENDS, *MLA_BACKENDS}
        )
    )


@RULES.spec_rule(
    "dspark-backend",
    "spec.speculative.attentionBackend",
    when="DSpark's or DFlash's `attentionBackend` is an MLA backend.",
    reason="such a draft needs a sliding window or a non-causal block, and an MLA backend has neither",
    fix="use attentionBackend: auto",
)
def _backend_has_masks(spec: Spec) -> str | None:
    named = {spec.speculation(role).attention_backend for role in ROLES}
    lacking = sorted(named.intersection(MLA_BACKENDS))
    return ", ".join(lacking) if _uses(spec, "dspark") or _uses(spec, "dflash") else None


@RULES.spec_rule(
    "verify-batch",
    "spec.decode.maxBatchTokens",
    when="`decode.maxBatchTokens` is below `blockSize` + 1.",
    reason="one step must hold the blockSize + 1 tokens that are verified together",
    fix="raise maxBatchTokens, or lower blockSize",
)
def _block_fits_batch(spec: Spec) -> str | None:
    settings = spec.speculation("decode")
    if (
        settings.method
        and spec.decode.max_batch_tokens
        and spec.decode.max_batch_tokens <= settings.block_size
    ):
        return f"it holds {spec.decode.max_batch_tokens}, and blockSize is {settings.block_size}"
    return None


@RULES.spec_rule(
    "dspark-tp",
    "spec.decode.parallelism.tp",
    when="The method is `dspark`, and the roles' `tp` differ.",
    reason="DSpark needs equal TP on prefill and decode",
    fix="give both roles the same tp",
)
def _dspark_tp(spec: Spec) -> str | None:
    sizes = (spec.workers(role).parallelism.tp for role in ROLES)
    return difference(*sizes) if _uses(spec, "dspark") else None


@RULES.spec_rule(
    "dspark-block-size",
    "spec.decode.speculative.blockSize",
    when="The method is `dspark`, and the roles' block sizes differ.",
    reason="DSpark needs equal block sizes on prefill and decode",
    fix="set blockSize once, in the shared speculative section",
)
def _dspark_block_size(spec: Spec) -> str | None:
    sizes = (spec.speculation(role).block_size for role in ROLES)
    return difference(*sizes) if _uses(spec, "dspark") else None


def _add_dspark_size_rule(axis: str) -> None:
    @RULES.role_rule(
        f"dspark-{axis}",
        f"spec.<role>.parallelism.{axis}",
        when=f"The method is `dspark`, and `{axis}` is above 1 on either role.",
        reason=f"DSpark needs a {axis.upper()} size of 1",
        fix=f"set {axis}: 1, or use another method",
    )
    def _is_one(spec: Spec, role: RoleName) -> str | None:
        size = getattr(spec.workers(role).parallelism, axis)
        return f"it is {size}" if size != 1 and _uses(spec, "dspark") else None


for _axis in ("pp", "dp", "cp"):
    _add_dspark_size_rule(_axis)


@RULES.spec_rule(
    "v41-transfer",
    "spec.transfer.backend",
    when="DSpark runs on `deepseek_v41` without Mooncake.",
    reason="DSpark on deepseek_v41 needs Mooncake",
    fix="set backend: mooncake",
)
def _v41_transfer(spec: Spec) -> str | None:
    applies = spec.model.architecture == "deepseek_v41" and _uses(spec, "dspark")
    return f"it is {spec.transfer.backend}" if applies and spec.transfer.backend != "mooncake" else None


@RULES.spec_rule(
    "v41-verify",
    "spec.speculative.verify",
    when="DSpark runs on `deepseek_v41` with adaptive verification.",
    reason="DSpark on deepseek_v41 needs static verification",
    fix="set verify: static",
)
def _v41_verify(spec: Spec) -> str | None:
    applies = spec.model.architecture == "deepseek_v41" and _uses(spec, "dspark")
    adaptive = [role for role in ROLES if spec.speculation(role).verify != "static"]
    return f"it is adaptive on {' and '.join(adaptive)}" if applies and adaptive else None


@RULES.spec_rule(
    "speculative-pp",
    "spec.prefill.parallelism.pp",
    when="Prefill `pp` is above 1 with speculation, other than a checkpoint's single MTP layer.",
    reason="a pipelined prefill speculates only with a checkpoint's single MTP layer",
    fix="set pp: 1, or turn speculation off",
)
def _pipelined_speculation(spec: Spec) -> str | None:
    method = spec.speculation("prefill").method or spec.speculation("decode").method
    allowed = method is None or (method == "mtp" and traits_of(spec.model.architecture).mtp)
    if spec.prefill.parallelism.pp > 1 and not allowed:
        return f"it is {spec.prefill.parallelism.pp}, with {method} on {spec.model.architecture}"
    return None
