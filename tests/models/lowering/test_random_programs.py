"""Random programs on awkward values: a graph gives what PyTorch gives, or the program is not compiled."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from toy_modules import both_engines, lowered_encoder

AWKWARD = [
    0,
    1,
    -1,
    0.5,
    -0.5,
    2.5,
    0.1,
    0.3,
    0.7,
    3,
    -3,
    6,
    8,
    0.49999997,
    20,
    -20,
    1e-6,
    1000,
    -4099,
    42411,
]
TABLE = torch.arange(7.0) ** 2

# Any two ways of rounding agree on these, so they may come before a step.
EXACT = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / (b.abs() + 0.1),
    "floor division": lambda a, b: a.detach() // 0.1 + torch.div(b, -0.3, rounding_mode="floor"),
    "remainder": lambda a, b: a % 0.1 + b.fmod(-0.7) + a % (b.abs() + 0.3),
    "rounding": lambda a, b: a.round() + b.trunc() - a.ceil(),
    "casts": lambda a, b: a.clamp(-1e6, 1e6).to(torch.int32).type_as(b) * b.bool(),
    "hash": lambda a, b: (a.clamp(-999, 999).long() * 4099 % 64 - b.clamp(-99, 99).long() // -7).float(),
    "large hash": lambda a, b: (a.clamp(-1e5, 1e5).long() * 4099 % 64).float(),
    "bytes": lambda a, b: ((a > 0).byte() - (b > 0).byte()).float(),
    "table": lambda a, b: TABLE[a.clamp(-7, 6).long()],
    "clamp": lambda a, b: a.clamp(b, b.flip(1)),
    "extremes": lambda a, b: torch.maximum(a, b) - torch.minimum(a, b.roll(1, 1)).relu(),
    "choice": lambda a, b: torch.where(a >= b, a, -b),
    "sort": lambda a, b: a.sort(dim=1, stable=True)[0] + b.argmax(1, keepdim=True),
    "gather": lambda a, b: a.gather(1, b.argsort(dim=1, stable=True)),
    "mask": lambda a, b: a.masked_fill(b > 2, -torch.inf).max(1, keepdim=True)[0].clamp(min=-9).expand_as(a),
    "infinite sums": lambda a, b: (a.sign().masked_fill(b > 2, torch.inf).cumsum(1)).clamp(max=9),
    "pool": lambda a, b: F.max_pool1d(a[:, None], 3, 1, 1)[:, 0],
    "powers of two": lambda a, b: (a.abs().round().clamp(1, 64) * 8).log2().floor(),
    "doubles": lambda a, b: ((a.double() + 1e9) - 1e9).float(),
}
SMOOTH = {
    "saturated": lambda a, b: a.tanh() + b.sigmoid() + F.gelu(a, approximate="tanh") + F.mish(b),
    "activations": lambda a, b: F.softplus(a) + F.elu(b) + F.silu(a) + F.hardswish(b) + F.logsigmoid(a),
    "cross entropy": lambda a, b: F.binary_cross_entropy(
        (40 * a.sign() + 0 * a).sigmoid(), (b > 0).float(), reduction="none"
    ),
    "softmax": lambda a, b: a.masked_fill((b > 2) & (b < b.amax(1, True)), -torch.inf).softmax(1),
    "roots": lambda a, b: torch.maximum(a, torch.zeros(())).add(a > 0).sqrt() + a.norm(3, 1, keepdim=True),
    "entropy": lambda a, b: torch.xlogy(a.relu(), b.abs() + 1) + a.asinh() + torch.atan2(a, b),
}


def program(rng):
    steps = [*rng.choice(list(EXACT), 3).tolist(), str(rng.choice(list(SMOOTH)))]
    picks = rng.integers(99, size=len(steps)).tolist()

    def run(x):
        values = [x[:, :4], x[:, 4:]]
        for name, pick in zip(steps, picks, strict=True):
            values.append((EXACT | SMOOTH)[name](values[-1], values[pick % (len(values) - 1)]))
        return torch.cat(values[2:], 1)

    return steps, run


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_is_exact_or_is_not_compiled(seed):
    rng = np.random.default_rng(seed)
    steps, run = program(rng)
    network = lowered_encoder(run, Box(-1e5, 1e5, (8,)))
    assert bool(network.refusal) == bool({"large hash", "bytes", "doubles"} & set(steps)), network.refusal
    if network.refusal:
        return
    for rows in rng.choice(np.float32(AWKWARD), (8, 4, 8)):
        (values, gradient), (wanted, wanted_gradient) = both_engines(network, rows)
        np.testing.assert_allclose(values, wanted, rtol=1e-4, atol=1e-4, err_msg=str(steps))
        finite = np.isfinite(wanted_gradient)
        room = 1e-3 * np.abs(wanted_gradient[finite]).max(initial=1)
        np.testing.assert_allclose(gradient[finite], wanted_gradient[finite], atol=room, err_msg=str(steps))
