"""Kimi K3's delta rule over whole prompts, with its filters and gates."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from benchmarks.gpu.libraries.problem import OWN, Call, Inputs, Problem, Size, Sized
from pdserve_kernels.interface.recurrent import BLOCK, DeltaRule, DeltaState, record_width

_WIDTH, _TAPS, _LAG, _DECAY_FLOOR = 128, 4, 17, -5.0


@dataclass(frozen=True)
class _DeltaRule:
    heads: int

    def own(self, inputs: Inputs) -> Sized:
        recurrent, rule = inputs.ops().recurrent, self._rule(inputs)

        def sized(size: Size) -> Call:
            qkv, decays, strengths = (each.flatten(0, 1).flatten(1) for each in self._tensors(inputs, size))
            state = DeltaState(
                rule.filters.new_zeros(size.sequences, self.heads, _WIDTH, _WIDTH),
                inputs.numbers(size.sequences * self.heads).zero_().view(-1, self.heads),
                qkv.new_zeros(
                    size.sequences, self.heads, _LAG + BLOCK - 1, record_width(_WIDTH, by_column=True)
                ),
                qkv.new_zeros(size.sequences, self.heads, _LAG + _TAPS - 1, 3 * _WIDTH),
            )
            batch = inputs.batch(size, size.rows)
            return Call(partial(recurrent.delta_attention, qkv, decays, strengths, rule, state, batch))

        return sized

    def fla(self, inputs: Inputs) -> Sized:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.ops.kda import chunk_kda

        rule = self._rule(inputs)
        filters = rule.filters.flatten(2).mT.contiguous()
        options = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        gate = {
            "A_log": rule.decay_rates.log(),
            "dt_bias": rule.decay_bias.flatten(),
            "lower_bound": _DECAY_FLOOR,
        }
        scan = partial(chunk_kda, output_final_state=True, safe_gate=True, **options, **gate)

        def sized(size: Size) -> Call:
            qkv, decays, strengths = self._tensors(inputs, size)
            parts = [part.flatten(2).contiguous() for part in qkv.unbind(2)]

            def run() -> Tensor:
                pairs = zip(parts, filters, strict=True)
                filtered = (causal_conv1d(*pair, activation="silu")[0].view_as(decays) for pair in pairs)
                result: Tensor = scan(*filtered, decays, strengths)[0]
                return result

            return Call(run)

        return sized

    def _rule(self, inputs: Inputs) -> DeltaRule:
        filters = inputs.normal("filters", 3, _TAPS, self.heads, _WIDTH).float() / 2
        bias = inputs.normal("bias", self.heads, _WIDTH).float() - 3
        return DeltaRule(filters, (inputs.normal("rates", self.heads).float() / 4).exp(), bias, _DECAY_FLOOR)

    def _tensors(self, inputs: Inputs, size: Size) -> list[Tensor]:
        """`[sequences, rows, ...]`, with the same first sequence at every size."""
        shapes = {"qkv": (3, self.heads, _WIDTH), "decays": (self.heads, _WIDTH), "strengths": (self.heads,)}
        return [inputs.rows(name, Size(size.sequences), size.rows, *shape) for name, shape in shapes.items()]


def problems(*, tiny: bool) -> dict[str, Problem]:
    rule, rows = (_DeltaRule(2), 64) if tiny else (_DeltaRule(96), 4096)
    return {"delta-rule": Problem((Size(1, rows), Size(2, rows)), {OWN: rule.own, "fla": rule.fla})}
