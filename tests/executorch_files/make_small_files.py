"""Makes the small files in files/ with ExecuTorch's exporter."""

from pathlib import Path

import torch
import torch.nn.functional as F
from executorch.backends.vulkan import custom_ops_lib  # noqa: F401 (registers torch.ops.et_vk)
from executorch.exir.passes import MemoryPlanningPass
from exporting import Case, Model, main
from layers import ROWS, convolution_layers, mlp, random_rows
from torch import nn, randint, randn
from torch.export import Dim

# The container


def delegates_around_kernels() -> Case:
    return Case(lambda x: (x.relu().erf() + x).cumsum(1).tanh(), random_rows(4, 9, 1), ({0: ROWS},))


def kernels_with_irregular_names() -> Case:
    def model(x):
        reduced = x.sum(), x.mean(1), x.prod(0), x.var(1), x.max(), (x > 0).any(1), x.cumsum(0)
        return *reduced, *x.min(1), *x.topk(2), torch.div(x, 0.3, rounding_mode="floor")

    return Case(model, random_rows(4), options=None)


def kernels_that_make_tensors() -> Case:
    def model(x):
        made = torch.arange(1, 13, 2), torch.full((2, 3), 7), torch.full_like(x, 2.5)
        return *made, x.to(torch.int32), (x > 0).sum(1, dtype=torch.float32), x.clone() * 2

    return Case(model, random_rows(4), options=None)


def kernels_with_lists() -> Case:
    def model(x, index):
        return *x.split([1, 5], 1), torch.cat([x, x.exp()]), x[:, index], *x.split([4], 0)

    return Case(model, [(randn(4, 6), torch.tensor([5, 0, -1]))], options=None)


def views_by_address() -> Case:
    def model(x):
        y = x.view(6, 4).erf()
        return y.view(2, 12).cumsum(1), y.view(24).atan().view(3, 8), y

    return Case(model, random_rows(4), options=None)


def views_of_varying_size() -> Case:
    def model(x):
        return x.view(x.shape[0] * 2, 3).erf().view(-1)[: x.shape[0] + 1], x.shape[0] * 3

    return Case(model, random_rows(4, 9, 2), ({0: Dim("rows", min=2, max=9)},), options=None)


def unplanned_inputs_and_outputs() -> Case:
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    return Case(
        lambda x: x.view(24).erf().view(3, 8).sigmoid(),
        random_rows(4),
        config={"memory_planning_pass": planning},
    )


def branches() -> Case:
    def model(self, x):
        def inner(y):
            return torch.cond(y.mean() > 1, lambda z: z.erf(), lambda z: z * 3, (y,))

        return torch.cond(x.sum() > 0, inner, lambda y: self.linear(y).relu(), (x.tanh() * 2,)) + 1

    steps = [(randn(4, 6) + shift,) for shift in (3, -3, 0.4)]
    return Case(Model(model, linear=nn.Linear(6, 6)), steps)


def map_loop() -> Case:
    from torch._higher_order_ops.map import map as map_rows

    return Case(lambda x: map_rows(lambda row: row.sin().cumsum(0), x) * 2, random_rows(3, 3))


def nested_loops_of_varying_length() -> Case:
    from torch._higher_order_ops.map import map as map_rows

    def model(x):
        return map_rows(lambda block: map_rows(lambda row: row.cumsum(0), block.erf()), x)

    steps = [(randn(rows, 3, width),) for rows, width in ((9, 5), (4, 2), (2, 6))]
    sizes = {0: Dim("rows", min=2, max=9), 2: Dim("width", min=2, max=6)}
    return Case(model, steps, (sizes,), options=None)


def scan_loop() -> Case:
    from torch._higher_order_ops.scan import scan

    def step(total, row):
        return total * 0.5 + row, (total - row).tanh()

    return Case(lambda x: scan(step, torch.ones(6), x), random_rows(3, 3), options=None)


def item_as_size() -> Case:
    def model(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 4)
        return x[:n].erf()

    return Case(model, [(randn(4, 6), torch.tensor([n])) for n in (2, 4, 1)], options=None)


def channels_last() -> Case:
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = randn(2, 3, 5, 6).to(memory_format=torch.channels_last)
    return Case(model, [(x,)], options=None)


def _accumulator(initial):
    return Model(lambda self, x: self.total.add_(x) * 2, total=initial)


def buffer_outside_delegates() -> Case:
    return Case(_accumulator(torch.zeros(4, 6)), random_rows(4, 4, 4), options=None)


def buffer_with_initial_value() -> Case:
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    config = {"passes": [InitializedMutableBufferPass(["total"])]}
    return Case(_accumulator(randn(4, 6)), random_rows(4, 4, 4), options=None, config=config)


def buffer_read_through_a_view() -> Case:
    def model(self, x):
        before = self.total.view(24).erf()
        self.total.add_(x)
        return before, self.total.view(2, 12).atan()

    return Case(Model(model, total=torch.zeros(4, 6)), random_rows(4, 4, 4), options=None)


def buffer_updated_in_place() -> Case:
    def model(self, x, position):
        self.cache[position] = x
        return self.cache.sum(0)

    steps = [(randn(1, 6), torch.tensor([position])) for position in (0, 3, 0)]
    model = Model(model, cache=torch.zeros(4, 6))
    return Case(model, steps, options=None, config={"run_reinplace_pass": True})


def buffer_shared_by_methods() -> Case:
    def put(self, x):
        self.total.copy_(x.erf())
        return -x

    total = torch.zeros(4, 6)
    models = {"put": Model(put, total=total), "add": _accumulator(total)}
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    config = {"memory_planning_pass": planning, "emit_mutable_buffer_names": True}
    methods = ["add", "put", "add", "add"]
    return Case(models, random_rows(4, 4, 4, 4), options=None, config=config, methods=methods)


def buffer_aliased_in_delegate() -> Case:
    return Case(
        _accumulator(randn(4, 6)), random_rows(4, 4, 4), options={"alias_buffer_mutations": True}
    )


def buffer_update_lost() -> Case:
    return Case(_accumulator(randn(4, 6)), random_rows(4))


def mutated_input() -> Case:
    return Case(lambda x: x.mul_(2).relu(), random_rows(4), mutated=(0,))


def nested_values_and_getters() -> Case:
    def model(pair, scale):
        return {"sum": pair[0] + pair[1], "rest": [pair[0] * scale, 7]}

    getters = {"get_size": 12, "get_ids": [1, 2], "get_table": torch.arange(3.0), "is_on": True}
    return Case(model, [([randn(2, 3), randn(2, 3)], 2.5)], getters=getters)


def integer_input() -> Case:
    return Case(lambda x, n: -x[:n], [(randn(9, 2), n) for n in (5, 9, 2)], (None, Dim.DYNAMIC))


def merged_outputs() -> Case:
    def model(x):
        y = x.relu()
        return y, y.clone(), x.sum(1)

    return Case(model, random_rows(4))


def unused_input_of_a_delegate() -> Case:
    return Case(lambda x, y: torch.ones_like(x).sum(1) + y, [(randn(4, 6), randn(4))])


def weights_in_a_data_file() -> Case:
    return Case(mlp(6), random_rows(4), options=None, config={"external_constants": True})


def int64_past_32_bits() -> Case:
    x = torch.tensor([2**40 + 1, -(2**35), 70_000])
    return Case(lambda x, y: x + y * y, [(x, torch.tensor([3, 100_000, 70_000]))])


def float64_boundary() -> Case:
    return Case(lambda x: x.float().tanh().double(), [(randn(4, 6).double(),)])


def forced_fp16() -> Case:
    return Case(mlp(6), random_rows(4), options={"force_fp16": True}, atol=1e-2)


def doubles_as_integers() -> Case:
    return Case(lambda x: x.clamp(-2.0, 1.0).select(1, 1)[1:], [(randn(4, 6, 2),)])


def clamps_around_arithmetic() -> Case:
    return Case(lambda x, y: ((x + y).relu() * y).clamp(-1, 2) - x, [(randn(4, 6), randn(4, 6))])


def convolutions() -> Case:
    return Case(convolution_layers(), [(randn(1, 4, 7, 6),)])


def embedding_and_norm() -> Case:
    model = nn.Sequential(nn.Embedding(11, 8), nn.LayerNorm(8), mlp(), nn.Softmax(-1))
    return Case(model, [(randint(11, (1, n)),) for n in (4, 9, 1)], ({1: ROWS},))


# Complex tensors, which only kernel calls take


def spectrum_between_delegates() -> Case:
    def model(self, x):
        return self.bands(torch.fft.rfft(x.tanh()).abs().log1p())

    return Case(Model(model, bands=nn.Linear(4, 5)), random_rows(4, 9, 1), ({0: ROWS},))


def short_time_spectrum() -> Case:
    def model(self, x):
        spectrum = torch.stft(x, 8, 4, window=self.window, return_complex=True)
        return spectrum.abs().pow(2), spectrum.real + spectrum.imag, spectrum.angle().cos()

    return Case(Model(model, window=torch.hann_window(8)), random_rows(2, width=20))


def complex_constant() -> Case:
    def model(self, x):
        pairs = torch.view_as_complex(x.relu().view(4, 3, 2))
        filtered = torch.fft.irfft(torch.fft.rfft(x, dim=0) * self.response, dim=0)
        return torch.view_as_real(pairs * self.turns).flatten(1) + x, filtered

    tables = {"turns": randn(4, 3) * 1j + 1, "response": randn(3, 6, dtype=torch.complex64)}
    return Case(Model(model, **tables), random_rows(4))


def complex_inputs_and_outputs() -> Case:
    def model(z, x):
        made = torch.complex(x, x.exp()) + torch.polar(x.abs(), x)
        return torch.fft.ifft(z.conj() * made), (z / made).sum(1), z.to(torch.complex128)

    return Case(model, [(randn(4, 6, dtype=torch.complex64), randn(4, 6))])


# Language models


def _load_llama_ops():
    """An older wheel's compiled ops do not load beside a newer torch, so those get Python ones."""
    try:
        import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    except (ImportError, OSError):
        import llama_ops  # noqa: F401


def _attention(mask=None, causal=True):
    _load_llama_ops()

    def model(self, q, k, v, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start <= 12)
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        rows = None if mask is None else self.mask.narrow(0, start, q.shape[1])
        return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, rows, 0.0, causal)

    caches = {name: torch.zeros(1, 16, 2, 8) for name in ("keys", "values")}
    steps = [
        (randn(1, n, 4, 8), randn(1, n, 2, 8), randn(1, n, 2, 8), torch.tensor([start]))
        for start, n in ((0, 3), (3, 1), (4, 4), (2, 2))
    ]
    length = {1: Dim("length", min=1, max=4)}
    return Model(model, mask=mask, **caches), steps, (length, length, length, None)


def cached_attention() -> Case:
    return Case(*_attention())


def cached_attention_as_kernels() -> Case:
    return Case(*_attention(), options=None)


def cached_attention_with_mask() -> Case:
    mask = randn(16, 16) + torch.full((16, 16), -torch.inf).triu(2)
    return Case(*_attention(mask, causal=False), options=None)


def cached_attention_not_causal() -> Case:
    return Case(*_attention(causal=False), options=None)


def language_model() -> Case:
    """From tokens and a start position to the last token's logits, as ExecuTorch's Llama."""
    attention, steps, (length, *_) = _attention()

    def model(self, tokens, position):
        q, k, v = self.embedding(tokens).unflatten(2, (8, 8)).split([4, 2, 2], 2)
        mixed = self.attention(*(x.contiguous() for x in (q, k, v)), position)
        return self.head(mixed.flatten(2)[:, -1])

    parts = {"embedding": nn.Embedding(16, 64), "head": nn.Linear(32, 16, bias=False)}
    steps = [(randint(16, q.shape[:2]), position) for q, _, _, position in steps]
    return Case(Model(model, attention=attention, **parts), steps, (length, None))


def rotary_forms() -> Case:
    def model(q, k, cos, sin, table):
        vk = torch.ops.et_vk
        return (
            *vk.apply_rotary_emb(q, k, cos[:, :4] * 1, sin[:, :4] * 1),
            *vk.apply_rotary_emb_hf(q, k, cos, sin, 0),
            vk.apply_rotary_emb_interleaved(q[0].transpose(0, 1) * 1, table),
        )

    return Case(model, [(randn(1, 3, 4, 8), randn(1, 3, 2, 8), *randn(3, 3, 8).clone().unbind())])


def rms_norm() -> Case:
    def model(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight

    return Case(Model(model, weight=randn(6)), random_rows(4, 9, 1), ({0: ROWS},))


# Training


def loss_and_weight_gradient() -> Case:
    def model(x, weight, labels):
        loss, gradient = torch.ops.et_vk.fused_ce(F.linear(x, weight), labels, 3.0)
        return loss, torch.ops.et_vk.linear_dW(gradient, x)

    return Case(model, [(randn(4, 6), randn(5, 6), torch.tensor([1, -100, 4, 0]))])


if __name__ == "__main__":
    main(globals(), Path(__file__).with_name("files"))
