"""The list of rows, with the most telling first, since a run may not have time for them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from . import checks, races, training
from .results import Result
from .sides import Sides
from .work import Work

# The targets: our speed in bf16 training over that of eager and compiled PyTorch, where anything
# within 5% is a tie, and an element-wise op's share of the copy bandwidth.
OVER_EAGER, OVER_COMPILED, SHARE_OF_COPY = 1.2, 0.95, 0.85
# The most seconds for one process of a single op, of a network, and of one that mostly compiles.
OP_LIMIT, NETWORK_LIMIT, COMPILING_LIMIT = 30, 90, 180
CPU_THREADS = (2, 8, 16)


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Sides], Result]
    limit: float
    # Rows that aren't timed run side by side.
    is_timed: bool = True
    # Slow work that `measure` would otherwise do, and that may run beside the untimed rows.
    prepare: Callable[[Sides], object] | None = None
    # None is the device that the script was given.
    device: str | None = None
    threads: int | None = None


@dataclass(frozen=True)
class Scale:
    """The rows' sizes. A single op's tensors are several times as large as a GPU's L2 cache."""

    batch: int = 128
    cpu_batch: int = 16
    gpt2: dict[str, int] = field(
        default_factory=lambda: {"batch": 16, "tokens": 1024, "layers": 12, "vocabulary": 50304}
    )
    rows: int = 131072
    matmul_side: int = 8192
    photos: int = 4096
    resolution: int = 224


TINY = Scale(
    batch=2,
    cpu_batch=2,
    gpt2={"batch": 2, "tokens": 16, "layers": 1, "vocabulary": 128},
    rows=256,
    matmul_side=128,
    photos=16,
    resolution=32,
)


def check_rows() -> Iterator[Row]:
    for check in (checks.conformance, checks.demo, checks.detector):
        yield Row(f"check/{check.__name__}", check, COMPILING_LIMIT, is_timed=False)


def network_name(work: Work) -> str:
    return f"{'step' if work.trains else 'inference'}/{work.name}-{work.precision}"


def network_row(work: Work, over_eager: float | None = None) -> Row:
    measure = partial(races.network, work, over_eager=over_eager)
    return Row(network_name(work), measure, NETWORK_LIMIT)


def headline_rows(scale: Scale) -> Iterator[Row]:
    for name, sizes in [("resnet50", {"batch": scale.batch}), ("gpt2", scale.gpt2)]:
        work = Work(name, sizes, "bf16", trains=True)
        measure = partial(races.network, work, over_eager=OVER_EAGER, over_compiled=OVER_COMPILED)
        prepare = partial(Sides.fill_compile_cache, work=work)
        yield Row(network_name(work), measure, COMPILING_LIMIT, prepare=prepare)


def resnet_rows(scale: Scale) -> Iterator[Row]:
    sizes = {"batch": scale.batch}
    for precision in ("tf32", "f32"):
        yield network_row(Work("resnet50", sizes, precision, trains=True), over_eager=1)
    for precision in ("bf16", "f32"):
        yield network_row(Work("resnet18", sizes, precision, trains=True))
        yield from (network_row(Work(name, sizes, precision)) for name in ("resnet50", "resnet18"))


def op_name(work: Work) -> str:
    return f"op/{work.name}{'-grad' if work.trains else ''}-{work.precision}"


def copy_work(scale: Scale) -> Work:
    return Work("copy", {"rows": 2 * scale.rows, "columns": 1024})


def memory_bound_rows(scale: Scale, precision: str, min_share: float | None) -> Iterator[Row]:
    """Each op counts one pass for each large tensor that it must read or write."""
    matrix = {"rows": scale.rows, "columns": 1024}
    logits = {"rows": scale.rows // 32, "columns": scale.gpt2["vocabulary"]}
    images = {"batch": scale.batch, "channels": 256, "side": 56}

    def row(work: Work, passes: int, min_share: float | None = None) -> Row:
        measure = partial(races.memory_bound, work, passes, copy_work(scale), min_share=min_share)
        return Row(op_name(work), measure, OP_LIMIT)

    yield row(Work("add", matrix, precision), 3, min_share)
    if precision != "f32":
        yield row(Work("add", matrix), 3, min_share)
    # A backward pass reads the input or the output, reads one gradient, and writes another.
    for name, sizes, forward, backward in [
        ("gelu", matrix, 2, 3),
        ("layer-norm", matrix, 2, 3),
        ("rms-norm", matrix, 2, 3),
        ("batch-norm", images, 2, 3),
        ("softmax", matrix, 2, 3),
        ("cross-entropy", logits, 1, 2),
    ]:
        target = min_share if name == "gelu" else None
        yield row(Work(name, sizes, precision), forward, target)
        yield row(Work(name, sizes, precision, trains=True), forward + backward, target)
    # It reads the gradients, and reads and writes the weights and both moments.
    yield row(Work("adamw", {"tensors": 128, "elements": 8 * scale.rows}), 7)


def compute_bound_rows(scale: Scale, precision: str) -> Iterator[Row]:
    matmul = Work("matmul", {"side": scale.matmul_side}, precision)
    batch, tokens = scale.gpt2["batch"], scale.gpt2["tokens"]
    heads = {"batch": batch, "heads": 12, "tokens": tokens, "features": 64}
    # Attention is two products, half of which the causal mask leaves out. As in FlashAttention's
    # papers, its backward pass counts 2.5 times as much.
    attention_flops = 2 * batch * heads["heads"] * tokens**2 * heads["features"]
    for work, flops in [
        (matmul, 2 * scale.matmul_side**3),
        (Work("attention", heads, precision), attention_flops),
        (Work("attention", heads, precision, trains=True), 3.5 * attention_flops),
    ]:
        yield Row(op_name(work), partial(races.compute_bound, work, flops), OP_LIMIT)


def launch_rows() -> Iterator[Row]:
    for kind, name in [("eager", "launch"), ("compiled", "compiled-launch")]:
        yield Row(f"launch/{kind}", partial(races.op, Work(name, {"elements": 4})), OP_LIMIT)


def train_rows(scale: Scale) -> Iterator[Row]:
    classifier = [f"--resolution={scale.resolution}", f"--batch={max(scale.batch, 3)}"]
    detector = [f"--resolution={scale.resolution * 10 // 7}", f"--batch={max(scale.batch // 4, 3)}"]
    for name, count, has_boxes, options in [
        ("classifier", scale.photos, False, [*classifier, "--backbone=resnet50"]),
        ("detector", scale.photos // 2, True, detector),
    ]:
        measure = partial(training.photos_per_second, count, has_boxes, options)
        prepare = partial(training.photos, count, has_boxes)
        yield Row(f"train/{name}", measure, NETWORK_LIMIT, prepare=prepare)


def onnx_row(name: str, **sizes: int) -> Row:
    work = Work(name, sizes)
    measure, prepare = partial(races.onnx, work), partial(races.onnx_file, work)
    return Row(f"onnx/{name}-batch{sizes['batch']}", measure, NETWORK_LIMIT, prepare=prepare)


def onnx_rows(scale: Scale) -> Iterator[Row]:
    yield onnx_row("resnet50", batch=1)
    yield onnx_row("resnet50", batch=max(scale.batch // 4, 2))
    yield onnx_row("transformer", batch=8, tokens=128)


def wgpu_rows(scale: Scale) -> Iterator[Row]:
    """The same rows in f32, and smaller, since wgpu uses no tensor cores. They have no targets."""
    gpt2 = scale.gpt2 | {"batch": max(scale.gpt2["batch"] // 4, 1)}
    batch, side = max(scale.batch // 4, 2), scale.matmul_side // 2
    smaller = replace(scale, batch=batch, gpt2=gpt2, matmul_side=side)
    yield from check_rows()
    yield network_row(Work("resnet50", {"batch": batch}, trains=True))
    yield network_row(Work("gpt2", gpt2, trains=True))
    yield network_row(Work("resnet50", {"batch": batch}))
    yield from launch_rows()
    yield from compute_bound_rows(smaller, "f32")
    yield from memory_bound_rows(scale, "f32", None)
    yield from onnx_rows(scale)
    yield from train_rows(replace(smaller, photos=max(scale.photos // 8, 16)))


def cpu_rows(scale: Scale) -> Iterator[Row]:
    gpt2 = scale.gpt2 | {"batch": 1, "tokens": scale.gpt2["tokens"] // 4}
    yield network_row(Work("resnet18", {"batch": scale.cpu_batch}, trains=True))
    yield network_row(Work("gpt2", gpt2, trains=True))
    yield onnx_row("resnet50", batch=1)


def all_rows(scale: Scale, wgpu_device: str) -> Iterator[Row]:
    yield from check_rows()
    yield from headline_rows(scale)
    yield from launch_rows()
    yield Row("op/copy", partial(races.bandwidth, copy_work(scale)), OP_LIMIT)
    yield from compute_bound_rows(scale, "bf16")
    yield from memory_bound_rows(scale, "bf16", SHARE_OF_COPY)
    yield from train_rows(scale)
    yield from onnx_rows(scale)
    yield from resnet_rows(scale)
    for row in wgpu_rows(scale):
        yield replace(row, name=f"wgpu/{row.name}", device=wgpu_device)
    for threads in CPU_THREADS:
        for row in cpu_rows(scale):
            yield replace(row, name=f"cpu/{threads}/{row.name}", device="cpu", threads=threads)
