import torch
from families import tiny

from delegate.export.llm.calibration import column_importance
from delegate.export.quantization.rounding import quantize


def test_columns_with_large_inputs_are_rounded_more_finely():
    model = tiny("llama", num_hidden_layers=1)
    model.model.norm.weight.data[[3, 40]] = 30
    weight = model.lm_head.weight.detach()
    errors = []
    for importance in (None, column_importance(model)[weight.data_ptr()]):
        levels, scales = quantize(weight, 4, importance)
        rounded = levels * scales.repeat_interleave(32, 1)
        errors.append(torch.norm((rounded - weight)[:, [3, 40]]))
    assert errors[1] < errors[0] / 2
