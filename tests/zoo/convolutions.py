"""Networks on images and signals."""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from torch import nn

from zoo.case import Case, floats, image
from zoo.dense import layer_init
from zoo.weights import used


class NatureCNN(nn.Module):
    """The shape of Stable-Baselines3's extractor, which finds its width by a trial call."""

    def __init__(self, observation_space, features=32):
        super().__init__()
        layers, channels = [], observation_space.shape[0]
        for width, kernel, stride in ((8, 8, 4), (16, 4, 2), (16, 3, 1)):
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels = width
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        with torch.no_grad():
            flat = self.cnn(torch.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(flat, features), nn.ReLU())

    def forward(self, observations):
        return self.linear(self.cnn(observations))


class CleanAtari(nn.Module):
    """The shape of CleanRL's Atari agent, on frames of 44 × 44."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.network = nn.Sequential(
            layer_init(nn.Conv2d(observation_space.shape[0], 8, 8, stride=4)),
            nn.ReLU(),
            layer_init(nn.Conv2d(8, 16, 4, stride=2)),
            nn.ReLU(),
            layer_init(nn.Conv2d(16, 16, 3, stride=1)),
            nn.ReLU(),
            nn.Flatten(),
            layer_init(nn.Linear(16 * 2 * 2, 64)),
            nn.ReLU(),
        )
        self.actor = layer_init(nn.Linear(64, action_space.n), 0.01)
        self.critic = layer_init(nn.Linear(64, 1), 1.0)

    def forward(self, x):
        hidden = self.network(x)
        return self.actor(hidden), self.critic(hidden)


class ImpalaBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.second(F.relu(self.first(F.relu(x))))


class ImpalaResNet(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        channels, height, width = observation_space.shape
        stages = []
        for depth in (8, 16):
            stages += [nn.Conv2d(channels, depth, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
            stages += [ImpalaBlock(depth), ImpalaBlock(depth)]
            channels, height, width = depth, (height + 1) // 2, (width + 1) // 2
        self.stages, self.fc = nn.Sequential(*stages), nn.Linear(channels * height * width, 32)
        self.policy, self.baseline = nn.Linear(32, action_space.n), nn.Linear(32, 1)

    def forward(self, x):
        x = torch.flatten(self.stages(x), start_dim=1)
        x = F.relu(self.fc(F.relu(x)))
        return self.policy(x), self.baseline(x)


class BoardResNet(nn.Module):
    """Planes in, and a logit for each square out."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.stem = nn.Conv2d(observation_space.shape[0], 8, 3, padding="same", bias=False)
        self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, 1, 1, bias=False) for _ in range(2))
        self.bn0, self.bn1, self.bn2 = (used(nn.BatchNorm2d(8)) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)
        self.policy = nn.Conv2d(8, 1, 1)
        self.value = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1), nn.Tanh())

    def forward(self, planes):
        identity = self.relu(self.bn0(self.stem(planes)))
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(identity)))))
        out += identity
        out = self.relu(out)
        return self.policy(out).view(out.size(0), -1), self.value(out)


class Pooling(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.conv1 = nn.Conv2d(observation_space.shape[0], 8, (3, 5))
        self.norm = nn.GroupNorm(2, 8)
        self.conv2 = nn.Conv2d(8, 8, 2)
        self.policy, self.value = nn.Linear(8 * 9, action_space.n), nn.Linear(8 * 9, 1)

    def forward(self, x):
        x = F.silu(self.norm(self.conv1(x - 0.5)))
        x = F.leaky_relu(self.conv2(F.pad(F.avg_pool2d(x, 2), (0, 1, 0, 1))))
        pooled = (F.adaptive_avg_pool2d(x, (2, 2)), F.max_pool2d(x, 2), F.adaptive_max_pool2d(x, 1))
        x = torch.cat([part.flatten(1) for part in pooled], dim=1)
        return self.policy(x), self.value(x)


def separable_encoder(observation_space):
    return nn.Sequential(
        nn.Conv2d(observation_space.shape[0], 8, 3, stride=2, padding=1, padding_mode="replicate"),
        nn.InstanceNorm2d(8, affine=True),
        nn.Hardswish(),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
        nn.Conv2d(8, 16, 1),
        nn.ReLU6(),
        nn.AvgPool2d(3, stride=2, padding=1),
        nn.Flatten(),
    )


class PriceHistory(nn.Module):
    """Convolves a window of [time, features] along time."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv1d(observation_space.shape[1], 8, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Conv1d(8, 16, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
        )
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, window):
        window = (window - window.mean(1, keepdim=True)) / (window.std(1, keepdim=True) + 1e-3)
        x = self.convs(window.transpose(1, 2)).squeeze(-1)
        return self.policy(x), self.value(x)


CASES = {
    "sb3_nature_cnn": Case(NatureCNN, image(36, 36, 3), Discrete(4), "encoder"),
    "cleanrl_atari": Case(CleanAtari, image(4, 44, 44), Discrete(6)),
    "impala_resnet": Case(ImpalaResNet, image(12, 12, 3), Discrete(5)),
    "board_resnet": Case(BoardResNet, floats(2, 5, 5), Discrete(25)),
    "pooling": Case(Pooling, image(3, 12, 14), Discrete(3)),
    "separable_encoder": Case(separable_encoder, image(3, 10, 10), Discrete(3), "encoder"),
    "conv1d": Case(PriceHistory, floats(16, 3), Discrete(3)),
}
