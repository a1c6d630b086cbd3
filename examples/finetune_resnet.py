"""Bring a pretrained ResNet-18 in from PyTorch, fine-tune it on a folder of images across locales, and take it back.

The folder has a subfolder for each class. `timm.create_model("resnet18.a1_in1k", pretrained=True)` gives the same
network; it is spelled out here so that PyTorch alone is needed.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import locograd as lg

WEIGHTS = "timm/resnet18.a1_in1k"
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # of ImageNet


class Block(nn.Module):
    def __init__(self, inward: int, outward: int) -> None:
        super().__init__()
        stride = outward // inward
        self.conv1, self.bn1 = nn.Conv2d(inward, outward, 3, stride, 1, bias=False), nn.BatchNorm2d(outward)
        self.conv2, self.bn2 = nn.Conv2d(outward, outward, 3, 1, 1, bias=False), nn.BatchNorm2d(outward)
        shortcut = [nn.Conv2d(inward, outward, 1, stride, bias=False), nn.BatchNorm2d(outward)]
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, width in enumerate([64, 128, 256, 512], 1):
            self.add_module(f"layer{number}", nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained(classes: int) -> nn.Module:
    """With a new last layer. Layers are replaced in PyTorch, before the import."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    model.fc = nn.Linear(512, classes)
    return model


def normalised(images: Any) -> Any:
    return (images.astype("float32") / 255 - MEAN) / STD


def fine_tune(original: nn.Module, images: lg.Tensor, labels: lg.Tensor, *, epochs: int, batch_size: int) -> Any:
    """Trains a copy on the locales, and loads its weights into `original`. Returns the copy."""
    model = lg.from_torch(original, torch.zeros(2, *images.shape[1:]))
    optimizer = lg.optim.AdamW(model.parameters(), lr=3e-4)
    loader = lg.DataLoader(normalised(images), labels, batch_size=batch_size, shuffle=True, seed=0)
    lg.Trainer(model, optimizer, lg.nn.functional.cross_entropy, jit=True).fit(loader, epochs=epochs)
    original.load_state_dict({name: torch.from_dlpack(value) for name, value in model.state_dict().items()})
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=224, help="the images' height and width")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--locales", type=int, default=2)
    parser.add_argument("--save", type=Path, help="where torch.save writes the tuned weights")
    options = parser.parse_args(arguments)

    with lg.local_cluster(options.locales):
        images, labels, names = lg.from_images(options.folder, (options.size, options.size))
        original = pretrained(len(names))
        model = fine_tune(original, images, labels, epochs=options.epochs, batch_size=options.batch_size)
        sample = normalised(images[:: -(-len(images) // 16)]).compute()
        ours = model.eval()(sample).compute()
    theirs = original.eval()(torch.from_numpy(sample)).detach().numpy()
    print("predicted:", ", ".join(names[label] for label in theirs.argmax(1)))
    print(f"PyTorch's logits differ from locograd's by {abs(ours - theirs).max():.1e}")
    if options.save:
        torch.save(original.state_dict(), options.save)


if __name__ == "__main__":
    main()
