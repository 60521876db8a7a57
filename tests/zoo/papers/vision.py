"""Networks on images and boards."""

import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor, nn

from zoo.case import Case, floats, image


class ValueIteration(nn.Module):
    """Tamar et al., "Value Iteration Networks"."""

    def __init__(self, observation_space: Dict, action_space: Discrete, iterations: int = 5) -> None:
        super().__init__()
        self.iterations = iterations
        self.hidden = nn.Conv2d(observation_space["map"].shape[0], 16, 3, padding=1)
        self.reward = nn.Conv2d(16, 1, 1, bias=False)
        self.transition = nn.Conv2d(2, 8, 3, padding=1, bias=False)
        self.policy, self.value = nn.Linear(8, action_space.n, bias=False), nn.Linear(8, 1)

    def forward(self, observation: dict[str, Tensor]):
        reward = self.reward(self.hidden(observation["map"]))
        value = torch.zeros_like(reward)
        for _ in range(self.iterations):
            q = self.transition(torch.cat([reward, value], dim=1))
            value, _ = torch.max(q, dim=1, keepdim=True)
        row, column = observation["row"].argmax(1), observation["column"].argmax(1)
        here = q[torch.arange(q.size(0)), :, row, column]
        return self.policy(here), self.value(here)


class SpatialSoftmax(nn.Module):
    """Levine et al., "End-to-End Training of Deep Visuomotor Policies"."""

    def __init__(self, observation_space: Dict, action_space: Box) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(observation_space["camera"].shape[0], 8, 5, stride=2),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3),
            nn.ReLU(),
        )
        self.temperature = nn.Parameter(torch.ones(1))
        self.motor = nn.Sequential(nn.Linear(16 + observation_space["joints"].shape[0], 32), nn.ReLU())
        self.torques, self.value = nn.Linear(32, action_space.shape[0]), nn.Linear(32, 1)

    def forward(self, observation: dict[str, Tensor]):
        maps = self.convs(observation["camera"])
        batch, channels, height, width = maps.shape
        ys, xs = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
        attention = F.softmax(maps.reshape(batch * channels, height * width) / self.temperature, dim=-1)
        points = torch.stack([(attention * xs.flatten()).sum(1), (attention * ys.flatten()).sum(1)], dim=1)
        x = self.motor(torch.cat([points.view(batch, 2 * channels), observation["joints"]], dim=1))
        return self.torques(x), self.value(x)


class FiLM(nn.Module):
    """Chevalier-Boisvert et al., "BabyAI": an instruction, read by a GRU, scales and shifts the image's channels."""

    def __init__(self, observation_space: Dict, action_space: Discrete) -> None:
        super().__init__()
        self.words = nn.Embedding(int(observation_space["mission"].high.max()) + 1, 8)
        self.reader = nn.GRU(8, 16, batch_first=True)
        self.stem = nn.Sequential(nn.Conv2d(observation_space["image"].shape[0], 8, 2, padding=1), nn.ReLU())
        self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.gamma, self.beta = nn.Linear(16, 8), nn.Linear(16, 8)
        self.actor, self.critic = nn.Linear(8, action_space.n), nn.Linear(8, 1)

    def forward(self, observation: dict[str, Tensor]):
        mission = observation["mission"].long()
        last = ((mission != 0).sum(dim=1) - 1).clamp(min=0)
        instruction = self.reader(self.words(mission))[0][torch.arange(mission.shape[0]), last]
        x = self.stem(observation["image"])
        y = self.conv2(F.relu(self.bn1(self.conv1(x))))
        y = y * self.gamma(instruction)[:, :, None, None] + self.beta(instruction)[:, :, None, None]
        x = x + F.relu(self.bn2(y))
        x = F.max_pool2d(x, kernel_size=x.shape[2:]).flatten(1)
        return self.actor(x), self.critic(x)


class ConvNeXt(nn.Module):
    """Woo et al., "ConvNeXt V2": a patch stem, and a block with global response normalisation."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        self.stem = nn.Conv2d(observation_space.shape[0], 16, 4, stride=4)
        self.depthwise, self.norm = nn.Conv2d(16, 16, 7, padding=3, groups=16), nn.LayerNorm(16, eps=1e-6)
        self.widen, self.narrow = nn.Linear(16, 64), nn.Linear(64, 16)
        self.gamma, self.beta = nn.Parameter(torch.full((64,), 0.1)), nn.Parameter(torch.zeros(64))
        self.final = nn.LayerNorm(16, eps=1e-6)
        self.policy, self.value = nn.Linear(16, action_space.n), nn.Linear(16, 1)

    def forward(self, x: Tensor):
        x = self.stem(x)
        y = F.gelu(self.widen(self.norm(self.depthwise(x).permute(0, 2, 3, 1))))
        response = torch.linalg.vector_norm(y, dim=(1, 2), keepdim=True)
        y = y + self.gamma * y * response / (response.mean(dim=-1, keepdim=True) + 1e-6) + self.beta
        x = self.final((x + self.narrow(y).permute(0, 3, 1, 2)).mean([-2, -1]))
        return self.policy(x), self.value(x)


class SoftExperts(nn.Module):
    """Obando-Ceron et al., "Mixtures of Experts Unlock Parameter Scaling for Deep RL": a soft mixture over pixels."""

    def __init__(self, observation_space: Box, action_space: Discrete) -> None:
        super().__init__()
        channels, height, width = observation_space.shape
        self.conv = nn.Conv2d(channels, 16, 4, stride=2, padding=1)
        self.slots = nn.Parameter(torch.randn(16, 4, 2) / 4)
        self.w1, self.w2 = nn.Parameter(torch.randn(4, 16, 32) / 4), nn.Parameter(torch.randn(4, 32, 16) / 6)
        flat = 16 * (height // 2) * (width // 2)
        self.policy, self.value = nn.Linear(flat, action_space.n), nn.Linear(flat, 1)

    def forward(self, x: Tensor):
        tokens = F.relu(self.conv(x)).flatten(2).transpose(1, 2)
        logits = torch.einsum("btd,des->btes", tokens, self.slots)
        dispatch, combine = logits.softmax(dim=1), logits.flatten(2).softmax(dim=-1).view_as(logits)
        slots = torch.einsum("btd,btes->besd", tokens, dispatch)
        slots = torch.einsum("besh,ehd->besd", torch.einsum("besd,edh->besh", slots, self.w1).relu(), self.w2)
        x = torch.einsum("besd,btes->btd", slots, combine).flatten(1)
        return self.policy(x), self.value(x)


CASES = {
    "value_iteration": Case(
        ValueIteration, Dict(map=floats(2, 6, 6), row=Discrete(6), column=Discrete(6)), Discrete(4)
    ),
    "spatial_softmax": Case(SpatialSoftmax, Dict(camera=image(3, 20, 20), joints=floats(4)), floats(3)),
    "film": Case(FiLM, Dict(image=image(3, 7, 7), mission=Box(0, 11, (5,), int)), Discrete(7)),
    "convnext": Case(ConvNeXt, image(3, 20, 20), Discrete(4)),
    "soft_experts": Case(SoftExperts, image(2, 8, 8), Discrete(4)),
}
