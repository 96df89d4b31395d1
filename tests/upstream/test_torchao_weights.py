"""Models that torchao has quantized keep their weights, and get the kernels for quantized ones."""

import pytest
import torch
from harness import dispatches, load
from torch import nn
from torchao import quantization as ao

from delegate.export import export

FOUR_BITS = {"weight_dtype": torch.int4, "granularity": ao.PerGroup(32)}
CONFIGS = {
    "int4": (ao.IntxWeightOnlyConfig(**FOUR_BITS), 0.3),
    "int8": (ao.Int8WeightOnlyConfig(), 0.4),
    "int8 by rows": (ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), 0.4),
    "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(64)), 0.3),
    "asymmetric": (
        ao.IntxWeightOnlyConfig(**FOUR_BITS, mapping_type=ao.MappingType.ASYMMETRIC),
        None,
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_weights_are_kept(name, tmp_path):
    torch.manual_seed(0)
    (config, share), x = CONFIGS[name], torch.randn(2, 128)
    model = nn.Sequential(nn.Linear(128, 200)).eval()
    ao.quantize_(model, config)
    export(model, x, weights="int4", fallback=False).save(tmp_path / "model.pte")
    with load(tmp_path / "model.pte") as program, torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(program(x)), model(x), atol=1e-4, rtol=1e-4)
        routes = {dispatch.launch.route for dispatch in dispatches(program, [x])}
    if share is not None:
        assert "quantized/vector" in routes
        assert (tmp_path / "model.pte").stat().st_size < share * 4 * 128 * 200
