import torch
from harness import Dyn, check, rand


def test_bilinear():
    rows = Dyn(1, 5)
    check(torch.nn.Bilinear(5, 7, 3), rand(2, rows, 5), rand(2, rows, 7), unfused=False)


def test_addbmm():
    def products(bias, a, b):
        return bias.addbmm(a, b, beta=0.5, alpha=2), bias.addbmm(a[:0], b[:0])

    check(products, rand(6), rand(3, 4, 5), rand(3, 5, 6), unfused=False)
