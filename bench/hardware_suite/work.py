"""What a timed row asks of both sides."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Work:
    """A workload of `overdub bench`, or a network of `networks.py` that is run through ONNX."""

    name: str
    sizes: dict[str, int] = field(default_factory=dict)
    # One of f32, tf32 and bf16.
    precision: str = "f32"
    # Whether a network takes a training step, and whether an op computes its gradient too.
    trains: bool = False

    def options(self) -> list[str]:
        """The options that `overdub bench` and `overdub tune` take for it."""
        options = ["--tf32"] if self.precision == "tf32" else ["--dtype", self.precision]
        options += [f"--size={name}={size}" for name, size in self.sizes.items()]
        return [*options, "--train"] if self.trains else options

    def element_bytes(self) -> int:
        return 2 if self.precision == "bf16" else 4


@dataclass(frozen=True)
class Setup:
    """How PyTorch runs a piece of work."""

    device: str
    # How long to time it for, after warming up.
    seconds: float
    # None leaves the number to PyTorch.
    threads: int | None = None
    channels_last: bool = False
    cudnn_attention: bool = False
    # A mode of `torch.compile`, or None to run eagerly.
    compile_mode: str | None = None
