"""ONNX files of the kinds that people have: speech, detection, an optimised encoder and a decoder.

Each is a file and the inputs that it is timed on.
"""

from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from huggingface_hub import hf_hub_download
from models import kept
from runtimes import onnx_runtime
from workloads import SMOL

Inputs = dict[str, torch.Tensor]
SMOL_LAYERS = 30
CACHE_NAMES = [f"{layer}.{part}" for layer in range(SMOL_LAYERS) for part in ("key", "value")]


def piper() -> tuple[Path, Inputs]:
    """The first and the last scale are those of its two kinds of noise."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = Path(hf_hub_download("rhasspy/piper-voices", name))
    phonemes = torch.randint(14, 60, (1, 64))
    scales = torch.tensor([0.0, 1.0, 0.0])
    return path, {"input": phonemes, "input_lengths": torch.tensor([64]), "scales": scales}


def kokoro() -> tuple[Path, Inputs]:
    """Kokoro takes the phase of each bin of a spectrum, of which many hold only rounding error.

    Those phases are as good as random: with them, ONNX Runtime's own levels of optimisation differ
    by 0.3. So they are made an input. The file has no other random node.
    """
    source = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    tokens = torch.nn.functional.pad(torch.randint(43, 69, (1, 30)), (1, 1))
    inputs = {"input_ids": tokens, "style": 0.1 * torch.randn(1, 256), "speed": torch.ones(1)}

    def write(path: Path) -> None:
        model = onnx.load(source)
        [join] = [node for node in model.graph.node if node.name.endswith("generator/Concat_3")]
        join.input[1] = "phases"
        port = onnx.helper.make_tensor_value_info("phases", onnx.TensorProto.FLOAT, [1, 11, None])
        model.graph.input.append(port)
        onnx.save(model, path)

    arrays = {name: x.numpy() for name, x in inputs.items()}
    samples = onnx_runtime({"file": source}, arrays, 1)()["waveform"].shape[1]
    phases = torch.pi * (2 * torch.rand(1, 11, samples // 5 + 1) - 1)
    return kept("kokoro-with-phases", write), inputs | {"phases": phases}


def detector(name: str, side: int, outputs: list[str], **options: int) -> tuple[Path, Inputs]:
    def write(path: Path) -> None:
        from torchvision.models import get_model

        network = get_model(name, weights=None, weights_backbone=None, **options)
        # The weights are random, so the statistics must be their own for values to stay ordinary.
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = None
        # As in a trained ResNet, each block adds little to its shortcut, so rounding doesn't grow.
        for part, weight in network.named_parameters():
            if part.endswith("bn3.weight"):
                torch.nn.init.constant_(weight, 0.2)
        network.backbone(network.transform.normalize(torch.rand(3, side, side)).repeat(2, 1, 1, 1))
        names = {"input_names": ["x"], "output_names": outputs}
        image = torch.rand(1, 3, side, side)
        if hasattr(network, "roi_heads"):
            spread_scores(network.eval(), image)
        torch.onnx.export(network.eval(), (image,), path, opset_version=17, dynamo=False, **names)

    return kept(name, write), {"x": torch.rand(1, 3, side, side)}


def spread_scores(network: torch.nn.Module, image: torch.Tensor) -> None:
    """Random weights give all classes about one score, and then no box passes the threshold."""
    layer, logits = network.roi_heads.box_predictor.cls_score, list[torch.Tensor]()
    with torch.no_grad(), layer.register_forward_hook(lambda _, __, y: logits.append(y)):
        network(image)
        layer.weight *= 1.5 / logits[0].std()


def optimised_minilm() -> tuple[Path, Inputs]:
    def write(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        optimize_model(source, "bert", 12, 384, opt_level=0).save_model_to_file(str(path))

    ones = torch.ones(1, 128, dtype=torch.int64)
    tokens = torch.randint(30_000, (1, 128))
    inputs = {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}
    return kept("minilm-optimised", write), inputs


class WithCache(torch.nn.Module):
    """A language model whose cache goes in and out as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        from transformers import DynamicCache

        tokens, mask, positions, *past = inputs
        cache = DynamicCache()
        for layer in range(SMOL_LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(tokens, mask, positions, past_key_values=cache, use_cache=True)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def smol_inputs(batch: int, new: int, past: int) -> Inputs:
    inputs = {
        "input_ids": torch.randint(49_152, (batch, new)),
        "attention_mask": torch.ones(batch, past + new, dtype=torch.int64),
        "position_ids": torch.arange(past, past + new).repeat(batch, 1),
    }
    return inputs | {f"past_key_values.{x}": torch.randn(batch, 3, past, 64) for x in CACHE_NAMES}


def smol(new: int, past: int) -> tuple[Path, Inputs]:
    def write(path: Path) -> None:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        example, free = smol_inputs(2, 3, 5), torch.export.Dim.DYNAMIC
        axes = [{0: free, 1 if x.ndim == 2 else 2: free} for x in example.values()]
        torch.onnx.export(
            WithCache(model).eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=["logits", *(f"present.{x}" for x in CACHE_NAMES)],
            dynamic_shapes=(tuple(axes),),
        )
        onnx.checker.check_model(path)

    return kept("smollm2", write), smol_inputs(1, new, past)


MODELS: dict[str, Callable[[], tuple[Path, Inputs]]] = {
    "Piper, 64 phonemes": piper,
    "Kokoro, 32 tokens": kokoro,
    "SSDlite, 320×320": lambda: detector(
        "ssdlite320_mobilenet_v3_large", 320, ["boxes", "scores", "labels"]
    ),
    "Faster R-CNN ResNet-50, 480×480": lambda: detector(
        "fasterrcnn_resnet50_fpn", 480, ["boxes", "labels", "scores"], min_size=480
    ),
    "MiniLM optimised, 128 tokens": optimised_minilm,
    "SmolLM2-135M, a prompt of 32": lambda: smol(32, 0),
    "SmolLM2-135M, one token after 128": lambda: smol(1, 128),
}
