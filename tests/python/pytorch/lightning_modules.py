"""A small module for Lightning, which notes where and in which type it runs."""

import lightning
import torch
from torch import nn


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.seen = set()

    def training_step(self, batch, _):
        prediction = self.layers(batch[0])
        self.seen.add((prediction.device.type, prediction.dtype))
        loss = nn.functional.mse_loss(prediction.float(), batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def batches():
    x = torch.linspace(0, 200, 32 * 4).sin().reshape(32, 4)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True) / 4), batch_size=8)
