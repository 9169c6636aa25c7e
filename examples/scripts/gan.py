"""Two models, two optimizers and three backward passes in a step."""

import torch
from torch import nn

generator = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())
critic_optimizer = torch.optim.Adam(critic.parameters())
generator_optimizer = torch.optim.Adam(generator.parameters())
judge, real, fake = nn.BCELoss(), torch.ones(32, 1), torch.zeros(32, 1)

for _ in range(100_000):
    critic.zero_grad()
    judge(critic(torch.randn(32, 2) + 3), real).backward()
    made = generator(torch.randn(32, 8))
    judge(critic(made.detach()), fake).backward()
    critic_optimizer.step()

    generator.zero_grad()
    judge(critic(made), real).backward()
    generator_optimizer.step()
