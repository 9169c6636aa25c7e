"""Trains one well-known architecture on made-up data, for `numerics.py`: zoo.py NAME

A name with a slash is downloaded from the Hugging Face hub, with its trained weights. The others
are small and fresh.
"""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

ROWS, CLASSES, WORDS = 512, 10, 1000
SMALL = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
#: For each: its class in transformers, the sizes of its config, and what it is given.
TRANSFORMERS = {
    "vit": ("ViTForImageClassification", SMALL | {"image_size": 32, "patch_size": 8}, "images"),
    "swin": (
        "SwinForImageClassification",
        {
            "image_size": 32,
            "embed_dim": 24,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
        "images",
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 2, 1]},
        "images",
    ),
    "bert": ("BertForSequenceClassification", SMALL | {"num_hidden_layers": 12}, "sentences"),
    "gpt2": ("GPT2LMHeadModel", SMALL, "text"),
    "llama": ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 2}, "text"),
    "t5": (
        "T5ForConditionalGeneration",
        SMALL | {"d_ff": 128, "decoder_start_token_id": 0},
        "text",
    ),
}
PRETRAINED = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "text"),
    "distilbert/distilbert-base-uncased": ("AutoModelForSequenceClassification", "sentences"),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "text"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", "text"),
    "timm/resnet18.a1_in1k": ("AutoModelForImageClassification", "images"),
    "facebook/dinov2-small": ("AutoModelForImageClassification", "images"),
}
FRESH = ["resnet18", "mobilenet_v3_small", *TRANSFORMERS, "unet", "lstm", "gan"]


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.downs = nn.ModuleList([block(3, 8), block(8, 16, 2), block(16, 32, 2)])
        self.ups = nn.ModuleList([block(48, 16), block(24, 8)])
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        skips = [images := down(images) for down in self.downs]
        for up, skip in zip(self.ups, skips[-2::-1], strict=True):
            images = up(torch.cat([functional.interpolate(images, scale_factor=2.0), skip], 1))
        return self.head(images)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.body = nn.Embedding(WORDS, 64), nn.LSTM(64, 64, 2, batch_first=True)
        self.head = nn.Linear(64, WORDS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(self.words(tokens))[0])


def data(kind: str, batch: int, side: int = 32, classes: int = 2) -> DataLoader:
    if kind == "images":  # smooth, as photographs are
        inputs = functional.interpolate(torch.randn(ROWS, 3, 8, 8), side, mode="bilinear")
    else:
        inputs = torch.randint(5, WORDS, (ROWS, 32 if batch > 2 else 16))
    labels = inputs if kind == "text" else torch.randint(classes, (ROWS,))
    return DataLoader(TensorDataset(inputs, labels), batch, shuffle=True)


def build(name: str) -> tuple:
    """The model, its loader, and its loss for a batch."""
    if name == "unet":
        return UNet(), data("images", 8), lambda m, x, _: functional.mse_loss(m(x), x.flip(1))
    if name == "lstm":
        torch.backends.mkldnn.enabled = False  # whose LSTM has no 16 bits on many CPUs
        loss = lambda m, x, y: functional.cross_entropy(m(x[:, :-1]).mT, y[:, 1:])  # noqa: E731
        return Lstm(), data("text", 8), loss
    if name not in TRANSFORMERS | PRETRAINED:
        import torchvision

        model = torchvision.models.get_model(name, num_classes=CLASSES)
        loader = data("images", 8, classes=CLASSES)
        return model, loader, lambda m, x, y: functional.cross_entropy(m(x), y)
    import transformers

    if name in PRETRAINED:
        loading, kind = PRETRAINED[name]
        model = getattr(transformers, loading).from_pretrained(name, dtype=torch.float32)
        loader = data(kind, 4 if kind == "images" else 2, side=56)
    else:
        title, sizes, kind = TRANSFORMERS[name]
        made = getattr(transformers, title)
        model = made(made.config_class(**sizes, vocab_size=WORDS, intermediate_size=128))
        loader = data(kind, 8)
    return model, loader, lambda m, x, y: m(x, labels=y).loss


def train(name: str) -> None:
    model, loader, loss_of = build(name)
    optimizer: torch.optim.Optimizer
    if "net" in name.lower():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if name in PRETRAINED else 1e-3)
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, inputs, labels).backward()
        optimizer.step()


def train_gan() -> None:
    grow = [
        layer for width in (32, 16) for layer in (nn.Upsample(None, 2), block(width, width // 2))
    ]
    maker = nn.Sequential(nn.ConvTranspose2d(16, 32, 8), nn.ReLU(), *grow, nn.Conv2d(8, 3, 1))
    judge = nn.Sequential(block(3, 16, 2), block(16, 32, 2), nn.Conv2d(32, 1, 8))
    steps = [torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999)) for each in (judge, maker)]
    for images, _ in data("images", 8):
        made = maker(torch.randn(len(images), 16, 1, 1))
        steps[0].zero_grad(set_to_none=False)
        scores = torch.cat([-judge(images), judge(made.detach())])
        functional.softplus(scores).mean().backward()
        steps[0].step()
        steps[1].zero_grad(set_to_none=False)
        functional.softplus(-judge(made)).mean().backward()
        steps[1].step()


if __name__ == "__main__":
    torch.manual_seed(0)
    train_gan() if sys.argv[1] == "gan" else train(sys.argv[1])
