"""Networks with memory, and networks that run a recurrent layer within one observation."""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from torch import nn

from zoo.case import Case, floats, image, integers
from zoo.dense import layer_init


class CleanLSTM(nn.Module):
    """The shape of CleanRL's recurrent agent: `nn.LSTM` on a sequence of one step, with the batch on axis 1."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.network = nn.Sequential(layer_init(nn.Linear(observation_space.shape[0], 32)), nn.ReLU())
        self.lstm = nn.LSTM(32, 16)
        self.actor = layer_init(nn.Linear(16, action_space.n), 0.01)
        self.critic = layer_init(nn.Linear(16, 1), 1.0)

    def initial_state(self, n):
        shape = (self.lstm.num_layers, n, self.lstm.hidden_size)
        return torch.zeros(shape), torch.zeros(shape)

    def forward(self, x, state):
        hidden, state = self.lstm(self.network(x).unsqueeze(0), state)
        hidden = hidden.flatten(0, 1)
        return self.actor(hidden), self.critic(hidden), state


class A3CLSTM(nn.Module):
    """The shape of pytorch-a3c's model: four strided convolutions with ELU, then an LSTM cell."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        inputs = (observation_space.shape[0], 8, 8, 8)
        self.convs = nn.ModuleList(nn.Conv2d(channels, 8, 3, stride=2, padding=1) for channels in inputs)
        self.lstm = nn.LSTMCell(8 * 2 * 2, 32)
        self.actor, self.critic = nn.Linear(32, action_space.n), nn.Linear(32, 1)

    def initial_state(self, n):
        return torch.zeros(n, 32), torch.zeros(n, 32)

    def forward(self, x, state):
        for conv in self.convs:
            x = F.elu(conv(x))
        hx, cx = self.lstm(x.view(-1, 8 * 2 * 2), state)
        return self.actor(hx), self.critic(hx), (hx, cx)


class StackedGRU(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.gru = nn.GRU(observation_space.shape[0], 16, num_layers=2, batch_first=True)
        self.mean, self.value = nn.Linear(16, action_space.shape[0]), nn.Linear(16, 1)
        self.log_std = nn.Parameter(torch.full(action_space.shape, -0.5))

    def initial_state(self, n):
        return torch.zeros(2, n, 16)

    def forward(self, x, state):
        out, state = self.gru(x[:, None], state)
        out = out[:, -1]
        return torch.cat([self.mean(out), self.log_std.repeat(x.shape[0], 1)], 1), self.value(out), state


class HandWrittenCell(nn.Module):
    """A gated cell with a learned first state, beside a window of past inputs, all in a dict."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.size = observation_space.shape[0]
        self.gates, self.norm = nn.Linear(3 * self.size + 16, 32), nn.LayerNorm(32)
        self.first = nn.Parameter(torch.randn(16) / 4)
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def initial_state(self, n):
        return {"hidden": self.first.expand(n, -1), "window": torch.zeros(n, 3, self.size)}

    def forward(self, x, state):
        window = torch.roll(state["window"], -1, dims=1)
        window[:, -1] = x
        gates = self.norm(self.gates(torch.cat([window.flatten(1), state["hidden"]], dim=-1)))
        update, candidate = torch.split(gates, [16, 16], dim=-1)
        hidden = torch.lerp(state["hidden"], candidate.tanh(), update.sigmoid())
        return self.policy(hidden), self.value(hidden), {"hidden": hidden, "window": window}


class BidirectionalLSTM(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.embedding = nn.Embedding(int(observation_space.high.max()) + 1, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 8, num_layers=2, batch_first=True, bidirectional=True)
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, words):
        outputs, (hidden, _) = self.lstm(self.embedding(words.long()))
        return self.policy(torch.cat((hidden[-2], hidden[-1]), dim=1)), self.value(outputs.mean(dim=1))


class SequenceGRU(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.gru = nn.GRU(observation_space.shape[1], 8, num_layers=2, bidirectional=True)

    def forward(self, sequence):
        first = sequence.new_zeros(4, sequence.size(0), 8)
        _, hidden = self.gru(sequence.permute(1, 0, 2), first)
        return hidden.transpose(0, 1).reshape(sequence.size(0), -1)


CASES = {
    "cleanrl_lstm": Case(CleanLSTM, floats(5), Discrete(3)),
    "a3c_lstm": Case(A3CLSTM, image(1, 21, 21), Discrete(6)),
    "stacked_gru": Case(StackedGRU, floats(4), floats(2)),
    "hand_written_cell": Case(HandWrittenCell, floats(3), Discrete(2)),
    "bidirectional_lstm": Case(BidirectionalLSTM, integers(7, 5), Discrete(3)),
    "sequence_gru_encoder": Case(SequenceGRU, floats(4, 3), Discrete(3), "encoder"),
}
