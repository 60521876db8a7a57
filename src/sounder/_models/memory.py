"""LSTM and GRU layers that restart where episodes do, which PyTorch's own cannot."""

import torch
from torch import Tensor, nn

from sounder._models.architecture import GATES


class Memory(nn.Module):
    """One layer, with the gates in the order of `nn.LSTM` and `nn.GRU`."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.is_lstm = kind == "lstm"
        self.state_size = 2 * size if self.is_lstm else size
        self.input = nn.Linear(inputs, GATES[kind] * size)
        self.recurrent = nn.Linear(size, GATES[kind] * size, bias=not self.is_lstm)

    def forward(self, x: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is `[time × batch, inputs]`, `state` is `[batch, state_size]`, and `starts` is `[time, batch]`."""
        outputs = []
        keeps = (~starts).to(x.dtype).unsqueeze(2)
        for gates, keep in zip(
            self.input(x).unflatten(0, (len(starts), -1)).unbind(), keeps.unbind(), strict=True
        ):
            output, state = (self._lstm if self.is_lstm else self._gru)(gates, state * keep)
            outputs.append(output)
        return torch.cat(outputs), state

    def _lstm(self, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state.chunk(2, dim=1)
        gates = gates + self.recurrent(hidden)
        admit, forget, _, emit = gates.sigmoid().chunk(4, dim=1)
        cell = forget * cell + admit * gates.chunk(4, dim=1)[2].tanh()
        hidden = emit * cell.tanh()
        return hidden, torch.cat([hidden, cell], dim=1)

    def _gru(self, gates: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
            gates.chunk(3, 1),
            self.recurrent(hidden).chunk(3, 1),
        )
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        hidden = torch.lerp(new, hidden, (x_update + h_update).sigmoid())
        return hidden, hidden
