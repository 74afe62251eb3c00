"""The rules that a Core ML file must keep, for the model types and layers that Overdub writes.

    tools/coreml_rules.py FILE...

coremltools only parses a file on Linux. These are the checks of the validator in its C++ source,
under mlmodel/src/Validation, and the shapes that NeuralNetwork.proto allows each layer, which that
validator leaves to the device. A layer or a model type with no rule here is a fault.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import coremltools

# A message of the format. coremltools has no type stubs.
Message: TypeAlias = Any
# A blob's channels, height and width.
Shape: TypeAlias = tuple[int, ...]

# The first version with suppression and with ranges of shapes. Later ones need a newer system.
VERSION = 3


class RuleError(Exception):
    """A rule that the file breaks."""


def require(is_kept: object, rule: str) -> None:
    if not is_kept:
        raise RuleError(rule)


@contextmanager
def inside(part: str) -> Iterator[None]:
    """Names the part of the file in any error."""
    try:
        yield
    except RuleError as error:
        raise RuleError(f"{part}: {error}") from None


def check_weights(weights: Message, count: int) -> None:
    found = len(weights.floatValue)
    require(found == count > 0, f"it has {found} weights, where {count} are needed")
    require(not weights.float16Value and not weights.rawValue, "weights have only one precision")


def slide(params: Message, shape: Shape, dilation: Sequence[int]) -> Shape:
    """The height and the width that a convolution or a pooling gives."""
    borders = params.valid.paddingAmounts.borderAmounts
    for values in [params.kernelSize, params.stride, dilation]:
        require(len(values) == 2 and min(values) > 0, "a window has two positive sizes and steps")
    require(len(borders) == 2, "padding is given for the height and the width")
    sides = []
    for axis, border in enumerate(borders):
        padded = border.startEdgeSize + shape[1 + axis] + border.endEdgeSize
        reach = (params.kernelSize[axis] - 1) * dilation[axis] + 1
        require(reach <= padded, "the window is larger than the padded input")
        sides.append((padded - reach) // params.stride[axis] + 1)
    return tuple(sides)


def convolution(params: Message, shape: Shape) -> Shape:
    groups, outputs = params.nGroups or 1, params.outputChannels
    require(params.HasField("valid") and not params.isDeconvolution, "its padding must be set")
    require(params.kernelChannels * groups == shape[0], "its groups don't cover the channels")
    require(outputs % groups == 0, "its groups don't divide its outputs")
    check_weights(params.weights, outputs * params.kernelChannels * math.prod(params.kernelSize))
    if params.hasBias:
        check_weights(params.bias, outputs)
    return (outputs, *slide(params, shape, params.dilationFactor))


def pooling(params: Message, shape: Shape) -> Shape:
    require(params.HasField("valid"), "its padding must be set, even if it is global")
    if params.globalPooling:
        return (shape[0], 1, 1)
    return (shape[0], *slide(params, shape, [1, 1]))


def inner_product(params: Message, shape: Shape) -> Shape:
    require(shape == (params.inputChannels, 1, 1), f"it takes a vector of channels, not {shape}")
    check_weights(params.weights, params.inputChannels * params.outputChannels)
    if params.hasBias:
        check_weights(params.bias, params.outputChannels)
    return (params.outputChannels, 1, 1)


def activation(params: Message, shape: Shape) -> Shape:
    require(params.WhichOneof("NonlinearityType"), "its function must be set")
    return shape


def unchanged(_params: Message, shape: Shape) -> Shape:
    return shape


def upsample(params: Message, shape: Shape) -> Shape:
    factors = params.scalingFactor
    require(len(factors) == 2 and min(factors) > 0, "it has two positive factors")
    return (shape[0], shape[1] * factors[0], shape[2] * factors[1])


def broadcast(_params: Message, first: Shape, *others: Shape) -> Shape:
    channels, height, width = first
    allowed = [(1, 1, 1), (channels, 1, 1), (1, height, width), first]
    for other in others:
        require(other in allowed, f"{other} doesn't broadcast to the first input's {first}")
    return first


def with_constant(shape: Shape, stored_shape: Sequence[int], weights: Message) -> Shape:
    channels, height, width = shape
    allowed = [(1,), (channels,), (1, height, width), shape]
    require(tuple(stored_shape) in allowed, f"a constant of {stored_shape} doesn't fit {shape}")
    check_weights(weights, math.prod(stored_shape))
    return shape


def scale(params: Message, shape: Shape) -> Shape:
    if params.hasBias:
        with_constant(shape, params.shapeBias, params.bias)
    return with_constant(shape, params.shapeScale, params.scale)


def bias(params: Message, shape: Shape) -> Shape:
    return with_constant(shape, params.shape, params.bias)


def reduce(params: Message, shape: Shape) -> Shape:
    axes = params.ReduceAxis.Name(params.axis)
    return tuple(1 if axis in axes else size for axis, size in zip("CHW", shape, strict=True))


def reshape(params: Message, shape: Shape) -> Shape:
    target = tuple(params.targetShape)
    require(len(target) >= 3 and target[:-3] in [(), (1,)], f"{target} isn't one blob's shape")
    require(math.prod(target) == math.prod(shape), f"{shape} can't become {target}")
    return target[-3:]


def permute(params: Message, shape: Shape) -> Shape:
    require(sorted(params.axis) == [0, 1, 2, 3], "it orders four axes")
    require(params.axis[0] == 0, "the sequence axis stays first")
    return tuple(shape[axis - 1] for axis in params.axis[1:])


def concat(params: Message, first: Shape, *others: Shape) -> Shape:
    require(others and not params.sequenceConcat, "it joins the channels of two or more blobs")
    require(all(other[1:] == first[1:] for other in others), "its inputs' sides differ")
    return (sum(shape[0] for shape in [first, *others]), *first[1:])


# Each takes a layer's parameters and its inputs' shapes, and gives its output's shape.
LAYERS: dict[str, Callable[..., Shape]] = {
    "activation": activation,
    "add": broadcast,
    "bias": bias,
    "concat": concat,
    "convolution": convolution,
    "innerProduct": inner_product,
    "multiply": broadcast,
    "permute": permute,
    "pooling": pooling,
    "reduce": reduce,
    "reshape": reshape,
    "scale": scale,
    "softmax": unchanged,
    "unary": unchanged,
    "upsample": upsample,
}
LAYERS_OF_MANY_INPUTS = {"add", "concat", "multiply"}


def blob_shapes(network: Message, inputs: Sequence[Message]) -> dict[str, Shape]:
    """Checks a network's layers, and gives the shape of each blob that they write."""
    require(len(inputs) == 1 and inputs[0].type.HasField("imageType"), "it takes one image")
    name, image = inputs[0].name, inputs[0].type.imageType
    require(all(step.featureName == name for step in network.preprocessing), "it scales its image")
    require(network.layers, "a network has at least one layer")
    require(is_distinct([layer.name for layer in network.layers]), "layers have distinct names")
    shapes: dict[str, Shape] = {
        name: (1 if image.colorSpace == image.GRAYSCALE else 3, image.height, image.width)
    }
    for layer in network.layers:
        kind = layer.WhichOneof("layer")
        with inside(f"{layer.name} ({kind})"):
            require(kind in LAYERS, "there is no rule for this layer")
            takes_many = kind in LAYERS_OF_MANY_INPUTS and len(layer.input) > 1
            require(takes_many or len(layer.input) == 1, "it has the wrong number of inputs")
            require(set(layer.input) <= shapes.keys(), "no earlier layer writes its input")
            require(len(layer.output) == 1, "it has one output")
            require(layer.output[0] not in shapes, "its output is written twice")
            operands = [shapes[blob] for blob in layer.input]
            shapes[layer.output[0]] = LAYERS[kind](getattr(layer, kind), *operands)
    del shapes[name]
    return shapes


def is_distinct(names: Sequence[str]) -> bool:
    return all(names) and len(set(names)) == len(names)


def types_of(features: Sequence[Message]) -> dict[str, Message]:
    return {feature.name: feature.type for feature in features}


def check_type(feature: Message) -> None:
    kind = feature.WhichOneof("Type")
    require(kind, "its type must be set")
    if kind == "imageType":
        image = feature.imageType
        require(image.width > 0 and image.height > 0, "an image has pixels")
        require(image.colorSpace in [image.GRAYSCALE, image.RGB], "an image is grey or RGB")
    elif kind == "multiArrayType":
        array = feature.multiArrayType
        require(array.dataType == array.DOUBLE, "suppression takes only arrays of doubles")
        require(bool(array.shape) != array.HasField("shapeRange"), "it has a shape or ranges")
    elif kind == "dictionaryType":
        require(feature.dictionaryType.HasField("stringKeyType"), "its keys are strings")


def check_labels(model: Message) -> int:
    """Gives the number of classes."""
    labels = model.stringClassLabels.vector
    require(labels and is_distinct(labels), "there are classes, each with a name of its own")
    return len(labels)


def check_network(spec: Message) -> None:
    shapes = blob_shapes(spec.neuralNetwork, spec.description.input)
    for name, output in types_of(spec.description.output).items():
        declared = (*output.multiArrayType.shape, 1, 1)[:3]
        require(shapes.get(name) == declared, f"no layer writes {name} as {declared}")


def check_classifier(spec: Message) -> None:
    network, description = spec.neuralNetworkClassifier, spec.description
    kinds = {name: kind.WhichOneof("Type") for name, kind in types_of(description.output).items()}
    label, scores = description.predictedFeatureName, description.predictedProbabilitiesName
    require(
        kinds == {label: "stringType", scores: "dictionaryType"},
        "its outputs are the predicted label and the probabilities",
    )
    shapes, blob = blob_shapes(network, description.input), network.labelProbabilityLayerName
    require(shapes.get(blob) == (check_labels(network), 1, 1), "each class has one probability")
    last = network.layers[-1]
    require(last.HasField("softmax") and last.output[0] == blob, "it ends in its softmax")


def check_suppression(spec: Message) -> None:
    stage = spec.nonMaximumSuppression
    inputs, outputs = types_of(spec.description.input), types_of(spec.description.output)
    tables = [stage.confidenceInputFeatureName, stage.coordinatesInputFeatureName]
    kept = [stage.confidenceOutputFeatureName, stage.coordinatesOutputFeatureName]
    thresholds = [stage.iouThresholdInputFeatureName, stage.confidenceThresholdInputFeatureName]
    require(inputs.keys() == {*tables, *thresholds}, "its inputs are those that it names")
    require(outputs.keys() == set(kept), "its outputs are those that it names")
    require(
        all(inputs[name].HasField("doubleType") for name in thresholds), "thresholds are doubles"
    )
    require(0 <= stage.iouThreshold <= 1, "the overlap's threshold is from 0 to 1")
    require(stage.confidenceThreshold >= 0, "the confidence's threshold isn't negative")
    require(stage.HasField("pickTop"), "its method must be set")
    rows = inputs[tables[0]].multiArrayType.shape[:1]
    for table, output, columns in zip(tables, kept, [check_labels(stage), 4], strict=True):
        require(inputs[table].multiArrayType.shape[:] == [*rows, columns], f"{table} is misshapen")
        ranges = outputs[output].multiArrayType.shapeRange.sizeRanges
        bounds = [(axis.lowerBound, axis.upperBound) for axis in ranges]
        require(bounds == [(0, -1), (columns, columns)], f"{output} has any number of whole rows")


def is_same_type(a: Message, b: Message) -> bool:
    """Whether a feature is optional is no part of its type."""
    kind = a.WhichOneof("Type")
    return kind == b.WhichOneof("Type") and getattr(a, kind) == getattr(b, kind)


def check_pipeline(spec: Message) -> None:
    require(spec.pipeline.models, "a pipeline has at least one stage")
    known = types_of(spec.description.input)

    def check_known(features: Sequence[Message]) -> None:
        for name, kind in types_of(features).items():
            require(name in known and is_same_type(kind, known[name]), f"nothing gives {name}")

    for number, stage in enumerate(spec.pipeline.models):
        with inside(f"stage {number}"):
            check(stage)
            check_known(stage.description.input)
        known |= types_of(stage.description.output)
    check_known(spec.description.output)


MODELS = {
    "neuralNetwork": check_network,
    "neuralNetworkClassifier": check_classifier,
    "nonMaximumSuppression": check_suppression,
    "pipeline": check_pipeline,
}


def check(spec: Message) -> None:
    """Raises RuleError for the first rule that a model breaks."""
    kind, inputs, outputs = spec.WhichOneof("Type"), spec.description.input, spec.description.output
    require(spec.specificationVersion == VERSION, f"its version must be {VERSION}")
    require(kind in MODELS, f"there is no rule for a model of type {kind}")
    for features in [inputs, outputs]:
        names = [feature.name for feature in features]
        require(names and is_distinct(names), "it has inputs and outputs, with distinct names")
        for feature in features:
            with inside(feature.name):
                check_type(feature.type)
    for feature in [*outputs, *([] if kind == "pipeline" else inputs)]:
        require(not feature.type.isOptional, f"{feature.name} can't be optional here")
    MODELS[kind](spec)


def main() -> None:
    try:
        for file in sys.argv[1:]:
            with inside(file):
                check(coremltools.utils.load_spec(file))
    except RuleError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
