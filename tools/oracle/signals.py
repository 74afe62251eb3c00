"""Complex numbers, Fourier transforms and audio. Complex tensors are stored as pairs of parts."""

from collections.abc import Callable
from functools import partial

import torch
from cases import FIXTURES, any_, case, positive, tied
from torch import Tensor, fft
from torch.nn import functional as f
from torchaudio import functional as audio


def pairs(y: Tensor) -> Tensor:
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y


def complex_case(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Each input of floats is the parts of complex numbers."""

    def on_parts(*parts: Tensor) -> Tensor:
        given = (torch.view_as_complex(x) if x.is_floating_point() else x for x in parts)
        return pairs(function(*given))

    case(name, on_parts, *inputs)


def numbers() -> None:
    case("complex", lambda a, b: pairs(torch.complex(a, b)), any_(2, 1), any_(3))
    case("polar", lambda r, angle: pairs(torch.polar(r, angle)), positive(2, 3), any_(3))
    case("cast_to_complex", lambda x: pairs(x.to(torch.complex128) * 1j), any_(3))
    functions = "exp log expm1 log1p sqrt sin cos tanh atan abs angle sgn conj real imag neg"
    for name in [*functions.split(), "tan", "sinh", "cosh", "asin", "acos", "asinh", "acosh"]:
        complex_case(f"complex_{name}", getattr(torch, name), any_(6, 2) / 2)
    complex_case("complex_atanh", torch.atanh, any_(6, 2) / 2)
    on_axes = [[0.0, 2.0], [0.0, -2.0], [2.0, 0.0], [-2.0, 0.0]]
    for name in ["sqrt", "log", "abs", "angle"]:
        complex_case(f"complex_{name}@axes", getattr(torch, name), torch.tensor(on_axes).double())
    for name in ["add", "sub", "mul", "div"]:
        complex_case(f"complex_{name}", getattr(torch, name), any_(2, 1, 2), positive(3, 2))
    complex_case("complex_pow", torch.pow, any_(2, 2, 2), any_(2, 2) / 2)
    complex_case("complex_pow_2", lambda z: z**2, torch.tensor([[0, 0], [1, -2]]).double())
    complex_case("complex_scalars", lambda z: (2 - z) * (0.5 + 2j) + 1.5 / z, positive(3, 2))
    for name in ["eq", "ne"]:
        complex_case(f"complex_{name}", getattr(torch, name), tied(9, 2).abs(), tied(9, 2).abs())
    complex_case("complex_matmul", torch.matmul, any_(2, 2, 3, 2), any_(1, 3, 2, 2))
    complex_case("complex_matmul@vector", torch.matmul, any_(2, 3, 2), any_(3, 2))
    complex_case("complex_linear", f.linear, any_(2, 3, 2), any_(2, 3, 2), any_(2, 2))
    complex_case(
        "complex_einsum", partial(torch.einsum, "bix,iox->box"), any_(1, 2, 2, 2), any_(2, 2, 2, 2)
    )
    for name in ["sum", "mean", "prod", "cumsum", "var", "std"]:
        complex_case(f"complex_{name}", partial(getattr(torch, name), dim=1), any_(2, 3, 2))
    complex_case("complex_norm", lambda z: torch.linalg.vector_norm(z, dim=1), any_(2, 3, 2))
    complex_case("complex_select", torch.where, tied(2, 1) > 0, any_(2, 3, 2), any_(3, 2))
    complex_case(
        "complex_views", lambda z: z.T.reshape(2, 3)[:, ::2].expand(2, 2, 2), any_(2, 3, 2)
    )
    complex_case("complex_index", lambda z, i: z[:, i], any_(2, 3, 2), torch.tensor([2, 0, 2]))
    complex_case(
        "complex_join", lambda z, w: f.pad(torch.cat([z, w]), (1, 2)), any_(1, 2, 2), any_(2, 2, 2)
    )


def transforms() -> None:
    # Each size of butterfly, and a prime that has none.
    for length in [1, 6, 11, 35]:
        complex_case(f"fft@{length}", fft.fft, any_(length, 2) / 4)
    complex_case("ifft", lambda z: fft.ifft(z, dim=0), any_(8, 2, 2))
    case("fft_of_reals", lambda x: pairs(fft.fftn(x)), any_(3, 4) / 2)
    for length in [1, 2, 9, 12, 22]:
        case(f"rfft@{length}", lambda x: pairs(fft.rfft(x)), any_(2, length) / 4)
    complex_case("irfft", fft.irfft, any_(2, 5, 2))
    complex_case("irfft_odd", lambda z: fft.irfft(z, 7, norm="forward"), any_(2, 3, 2) / 2)
    case("rfftn", lambda x: pairs(fft.rfftn(x, (3, 5), (2, 0), "ortho")), any_(3, 2, 4))
    complex_case("irfftn", lambda z: fft.irfftn(z, (3, 4), (0, 1), "ortho"), any_(4, 4, 2))
    case("fftshift", fft.fftshift, any_(3, 4))
    case("ifftshift", lambda x: fft.ifftshift(x, 0), any_(3, 4))
    case("fftfreq", lambda x: x * fft.fftfreq(len(x), 0.25).double(), any_(8))
    case("fftfreq@odd", lambda x: x * fft.fftfreq(len(x), 0.25, dtype=x.dtype), any_(5))
    case("rfftfreq", lambda x: x * fft.rfftfreq(5, 0.25, dtype=x.dtype), any_(3))


def windowed(x: Tensor) -> Tensor:
    makers = [torch.hann_window, torch.hamming_window, torch.blackman_window]
    forms = [make(len(x), periodic, dtype=x.dtype) for make in makers for periodic in [True, False]]
    return torch.stack(forms) * x


def mel_spectrogram(x: Tensor, window: Tensor) -> Tensor:
    power = audio.spectrogram(x, 0, window, 16, 5, 16, 2.0, False)
    return audio.melscale_fbanks(9, 0, 4000, 3, 8000).T @ power


def sound() -> None:
    case("windows_of_audio", windowed, any_(6))
    case("windows_of_audio@1", windowed, any_(1))
    stft = partial(torch.stft, return_complex=True)
    case("stft", lambda x, w: pairs(stft(x, 8, window=w)), any_(2, 11) / 4, positive(8))
    case(
        "stft_options",
        lambda x, w: pairs(stft(x, 7, 3, 4, w, center=False, normalized=True)),
        any_(15),
        positive(4),
    )
    case(
        "stft_two_sided",
        lambda x, w: pairs(stft(torch.view_as_complex(x), 4, 5, 4, w, pad_mode="constant")),
        any_(11, 2) / 2,
        positive(4),
    )

    def istft(z: Tensor, w: Tensor, **options: int) -> Tensor:
        return pairs(torch.istft(torch.view_as_complex(z), window=w, **options))

    case("istft", partial(istft, n_fft=8, hop_length=3), any_(2, 5, 3, 2), positive(8))
    options = {"n_fft": 5, "hop_length": 2, "win_length": 4, "normalized": True, "length": 4}
    case("istft_options", partial(istft, **options), any_(3, 3, 2), positive(4))
    options = {"n_fft": 4, "hop_length": 2, "center": False, "return_complex": True, "length": 9}
    case("istft_two_sided", partial(istft, **options), any_(4, 3, 2), positive(4) + 1)
    case(
        "spectrogram",
        lambda x, w: audio.spectrogram(x, 0, w, 6, 4, 6, 1.0, False),
        any_(2, 1, 9) / 2,
        positive(6),
    )
    # torchaudio computes its filters in the default type.
    torch.set_default_dtype(torch.float64)
    case("mel_spectrogram", mel_spectrogram, any_(2, 20) / 16, positive(16))
    slaney = audio.melscale_fbanks(12, 200, 7000, 4, 16000, "slaney", "slaney")
    case("mel_filters", lambda x: slaney * 1000 * x, any_(4))
    torch.set_default_dtype(torch.float32)
    powers = positive(2, 2, 2, 3).square().float().double()
    case("power_to_db", lambda x: audio.amplitude_to_DB(x, 10, 1e-10, 0, 12) / 10, powers)
    case("db_to_power", lambda x: audio.DB_to_amplitude(x, 1, 1), any_(4))


def record() -> None:
    z = torch.tensor([[1 - 2j, 3], [0.5 + 0.25j, 4]])
    torch.save({"z": z[:, 0].conj()}, FIXTURES / "conjugate.pt")
    numbers()
    transforms()
    sound()
