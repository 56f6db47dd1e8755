"""Networks from torchvision and transformers, small and with weights that all count."""

import torch
from torch import nn

import pumice


def randomised(network):
    from bench.networks import _randomise

    with torch.no_grad():
        _randomise(network)
    return network.eval()


def vision(name, **options):
    import torchvision

    return randomised(torchvision.models.get_model(name, num_classes=10, **options)), {"x": torch.randn(2, 3, 32, 32)}


def bert_config():
    from transformers import BertConfig

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    return BertConfig(vocab_size=100, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)


def sentences(length, count=4):
    lengths = torch.randint(2, length, (count, 1))
    return {
        "input_ids": torch.randint(1, 100, (count, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def bert():
    from transformers import BertModel

    return randomised(BertModel(bert_config())), sentences(12)


def vit():
    from torchvision.models import VisionTransformer

    return randomised(VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=10)), {"x": torch.randn(2, 3, 32, 32)}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=100, n_positions=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None
    )
    network = GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return network


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 16, 3, stride=2, groups=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 5),
    )


def moved(values, device):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), values)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_tensors(results):
    return torch.utils._pytree.tree_map_only(pumice.Array, lambda array: torch.from_numpy(array.numpy()), results)


def assert_matches(results, expected, tolerance=1e-4):
    torch.testing.assert_close(
        moved(results, "cpu"), moved(expected, "cpu"), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape) * (1 - 0.5j if result.is_complex() else 1)
    return result, torch.autograd.grad(result, inputs, weights.to(result.device))


@torch.library.custom_op("tests::unlowered", mutates_args=())
def unlowered(x: torch.Tensor) -> torch.Tensor:
    """An operator that will never have a lowering."""
    return x.sin()


unlowered.register_fake(torch.empty_like)
unlowered.register_autograd(
    lambda context, gradient: gradient * context.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
