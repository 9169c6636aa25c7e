"""Lightning, where forward and backward run inside `optimizer.step`. Needs `lightning`."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 4)
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        self.log("valid_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


if __name__ == "__main__":
    data = TensorDataset(torch.randn(2048, 3, 16, 16), torch.arange(2048) % 4)
    train_loader = DataLoader(data, batch_size=32, shuffle=True)
    valid_loader = DataLoader(TensorDataset(*data[:64]), batch_size=64)
    trainer = lightning.Trainer(max_epochs=1000, devices=1, detect_anomaly=True, logger=False)
    trainer.fit(Classifier(), train_loader, valid_loader)
