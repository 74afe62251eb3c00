"""The rows of the table `research`, and PyTorch's side of each. Ours is in `src/research.rs`.

A row is a function here and one of the same name there. Here it draws its inputs, which both sides
then get, and returns them with the work to time.
"""

from collections.abc import Callable

import torch
from networks import NETWORKS
from torch import Tensor
from torch.nn import functional
from workloads import LAYOUTS, PLAIN, Row, Variants, Work

Tensors = dict[str, Tensor]
Job = tuple[Tensors, Callable[[Tensors], Tensors]]

ROWS: list[Row] = []
JOBS: dict[str, Callable[[], Job]] = {}


def row(
    name: str, theirs: Variants = PLAIN, tolerance: float = 1e-4
) -> Callable[[Callable[[], Job]], None]:
    def add(job: Callable[[], Job]) -> None:
        JOBS[job.__name__] = job
        work = {"kind": "research", "job": job.__name__}
        ROWS.append(Row(name, work, theirs=theirs, tolerance=tolerance))

    return add


def make_inputs(work: Work) -> Tensors:
    return JOBS[work["job"]]()[0]


def research(work: Work, inputs: Tensors) -> Callable[[], Tensors]:
    _, run = JOBS[work["job"]]()
    return lambda: run(inputs)


@row("Mel spectrogram of ten minutes at 16 kHz, with Whisper's settings")
def mel_spectrogram() -> Job:
    from transformers.audio_utils import mel_filter_bank

    bank = mel_filter_bank(201, 80, 0, 8000, 16_000, norm="slaney", mel_scale="slaney")
    filters, window = torch.from_numpy(bank).float(), torch.hann_window(400)

    def run(inputs: Tensors) -> Tensors:
        spectra = torch.stft(inputs["sound"], 400, 160, window=window, return_complex=True).T
        # This is several times faster than the `abs() ** 2` of torchaudio and Whisper.
        return {"power": ((spectra.real.square() + spectra.imag.square()) @ filters).T}

    return {"sound": torch.randn(600 * 16_000)}, run


# A value that rounds to the other side of a kink moves a whole term of its sample's gradient.
@row("Per-sample gradients of the small CNN, batch 128", LAYOUTS, tolerance=5e-3)
def per_sample_gradients() -> Job:
    # Batch norm uses its running statistics, since those of a batch would tie its samples together.
    network = NETWORKS["small_cnn"](10).eval()

    def loss(parameters: Tensors, x: Tensor, label: Tensor) -> Tensor:
        logits = torch.func.functional_call(network, parameters, x[None])
        return functional.cross_entropy(logits, label[None])

    def run(inputs: Tensors) -> Tensors:
        parameters = {name: inputs[name] for name, _ in network.named_parameters()}
        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
        with torch.no_grad():
            gradients: Tensors = each(parameters, inputs["x"], inputs["labels"])
        return gradients

    batch = {"x": torch.rand(128, 1, 28, 28), "labels": torch.randint(10, [128])}
    return batch | network.state_dict(), run


def top_k(rows: int) -> Job:
    # Only the values are compared, since PyTorch may give equal ones in any order.
    logits = {"logits": torch.randn(rows, 50_257)}
    return logits, lambda inputs: {"values": inputs["logits"].topk(50).values}


@row("`top_k`, 50 of 50,257")
def top_k_of_one_row() -> Job:
    return top_k(1)


@row("`top_k`, 50 of 50,257, batch 64")
def top_k_of_a_batch() -> Job:
    return top_k(64)


@row("A Gaussian process's loss and gradient, 2,000 points, f64", tolerance=1e-9)
def gaussian_process() -> Job:
    def run(inputs: Tensors) -> Tensors:
        logarithms = inputs["logarithms"].detach().requires_grad_()
        settings = logarithms.exp()
        lengths, variance, noise = settings[:-2], settings[-2], settings[-1]
        x = inputs["x"] / lengths
        halves = x.square().sum(1) * -0.5
        kernel = (x @ x.T + halves + halves[:, None]).exp() * variance
        factor = torch.linalg.cholesky(kernel + torch.diag_embed(noise.expand(len(x))))
        whitened = torch.linalg.solve_triangular(factor, inputs["y"], upper=False)
        loss = whitened.square().sum() * 0.5 + factor.diagonal().log().sum()
        return {"loss": loss, "gradient": torch.autograd.grad(loss, logarithms)[0]}

    # Those of a length for each of the four features, then of the variance and the noise.
    logarithms = torch.tensor([1.0, 1.5, 2.0, 2.5, 1.0, 0.1]).log()
    inputs = {"x": torch.randn(2000, 4), "y": torch.randn(2000, 1), "logarithms": logarithms}
    return {name: x.double() for name, x in inputs.items()}, run
