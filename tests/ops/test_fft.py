import pytest
import torch
from harness import Dyn, check, rand
from torch import fft


def round_trips(x):
    spectrum = fft.rfft(x, norm="ortho")
    return spectrum, fft.irfft(spectrum, x.shape[-1]), fft.ifft(fft.fft(x))


@pytest.mark.parametrize("length", [1, 400, 1155, 521], ids=["one", "direct", "factored", "prime"])
def test_each_algorithm(length):
    check(round_trips, rand(3, length), unfused=False)


@pytest.mark.parametrize("most", [33, 700])
def test_the_length_varies(most):
    check(
        lambda x: fft.fft(x, norm="ortho"),
        rand(2, Dyn(2, most), dtype=torch.complex64),
        unfused=False,
    )


def test_several_dims():
    def transforms(x, z):
        return (
            fft.rfftn(x),
            fft.rfft2(x, dim=(2, 0), norm="forward"),
            fft.ifftn(z, dim=(0, 2)),
            fft.irfft2(z, s=(4, 7)),
            fft.irfft(z, dim=1),
            torch.view_as_complex(torch.view_as_real(z).flip(-1)),
        )

    check(transforms, rand(Dyn(2, 3), 5, 6), rand(3, 4, 5, dtype=torch.complex64), unfused=False)


def test_stft():
    def spectrogram(x, window):
        return torch.stft(x, 64, 16, window=window, return_complex=True).abs()

    check(spectrogram, rand(2, 300), rand(64))
