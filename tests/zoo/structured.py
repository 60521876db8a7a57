"""Networks on dicts, tuples and categories."""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Dict, Discrete, Tuple, flatdim
from torch import nn

from zoo.case import Case, floats, image, integers
from zoo.convolutions import NatureCNN


class CombinedExtractor(nn.Module):
    """The shape of Stable-Baselines3's extractor for dicts: convolutions on images, and the rest flattened."""

    def __init__(self, observation_space):
        super().__init__()
        self.extractors = nn.ModuleDict(
            {
                key: NatureCNN(space, 16) if len(space.shape) == 3 else nn.Flatten()
                for key, space in observation_space.items()
            }
        )

    def forward(self, observations):
        return torch.cat([extract(observations[key]) for key, extract in self.extractors.items()], dim=1)


class TupleInAndOut(nn.Module):
    """The action is a choice and two amounts."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        vector, kind, flag = observation_space
        self.embedding = nn.Embedding(kind.n, 4)
        self.body = nn.Sequential(nn.Linear(flatdim(vector) + 4 + flatdim(flag), 16), nn.Tanh())
        self.choice, self.amounts = nn.Linear(16, action_space[0].n), nn.Linear(16, action_space[1].shape[0])
        self.value = nn.Linear(16, 1)

    def forward(self, observation):
        vector, kind, flag = observation
        x = self.body(torch.cat([vector, self.embedding(kind.argmax(-1)), flag], dim=-1))
        return torch.cat([self.choice(x), self.amounts(x)], dim=-1), self.value(x)


class Table(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits = nn.Parameter(torch.randn(observation_space.n, action_space.n) / 10)
        self.q = nn.Parameter(torch.randn(observation_space.n, action_space.n))

    def forward(self, one_hot):
        state = torch.argmax(one_hot, dim=1)
        logits = self.logits[state]
        return logits, (logits.softmax(1).detach() * self.q.index_select(0, state)).sum(1)


class SymbolicGrid(nn.Module):
    """Each cell is an object and a colour: one is embedded, and the other made one-hot."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.objects = nn.Embedding(6, 4)
        self.conv = nn.Sequential(nn.Conv2d(10, 8, (2, 2)), nn.ReLU(), nn.MaxPool2d((2, 2)))
        self.fc = nn.Linear(8 * 2 * 2 + observation_space["direction"].n, 16)
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, obs):
        grid = obs["grid"].long()
        cells = torch.cat([self.objects(grid[:, 0]), F.one_hot(grid[:, 1], num_classes=6).float()], dim=-1)
        x = self.conv(cells.permute(0, 3, 1, 2))
        x = torch.tanh(self.fc(torch.cat([x.reshape(x.shape[0], -1), obs["direction"]], dim=1)))
        return self.policy(x), self.value(x).squeeze(1)


class HeadForEachTask(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        tasks, robot = observation_space["task"].n, observation_space["robot"]
        self.body = nn.Sequential(nn.Linear(flatdim(robot) + 3, 16), nn.ReLU())
        self.policies = nn.ModuleList(nn.Linear(16, action_space.shape[0]) for _ in range(tasks))
        self.values = nn.Linear(16, tasks)

    def forward(self, obs):
        robot, task = obs["robot"], obs["task"].argmax(dim=1, keepdim=True)
        x = self.body(torch.cat([robot["position"], robot["velocity"], obs["goal"] - robot["position"]], 1))
        means = torch.stack([policy(x) for policy in self.policies], dim=1)
        return (means * obs["task"][..., None]).sum(1), torch.gather(self.values(x), 1, task)


CASES = {
    "sb3_combined_extractor": Case(
        CombinedExtractor,
        Dict(camera=image(1, 36, 36), joints=floats(2, 3), gear=Discrete(3)),
        floats(2),
        "encoder",
    ),
    "tuple_in_and_out": Case(
        TupleInAndOut, Tuple([floats(3), Discrete(7), Discrete(2)]), Tuple([Discrete(3), floats(2)])
    ),
    "table": Case(Table, Discrete(12), Discrete(4)),
    "symbolic_grid": Case(SymbolicGrid, Dict(grid=integers(6, 5, 5, 2), direction=Discrete(4)), Discrete(7)),
    "head_for_each_task": Case(
        HeadForEachTask,
        Dict(robot=Dict(position=floats(3), velocity=floats(3)), goal=floats(3), task=Discrete(3)),
        floats(2),
    ),
}
