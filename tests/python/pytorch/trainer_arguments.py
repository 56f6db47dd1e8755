"""Arguments that name the device themselves, as programs for the first release do."""

import torch
from transformers import TrainingArguments


class OnPumice(TrainingArguments):
    @property
    def device(self):
        super().device  # noqa: B018 (this sets accelerate up)
        self.distributed_state.device = torch.device("pumice", 0)
        return self.distributed_state.device
