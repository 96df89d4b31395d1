"""Files of every released format version must keep loading. Never write these files again."""

from pathlib import Path

import numpy as np
import pytest
from formats.sample_methods import canonical, exotic_method, from_bytes, step_by_hand

import delegate
from delegate.schema.native.record import FORMAT_VERSION

FOLDER = Path(__file__).with_name("versions")
VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_kind_of_value_is_still_read(version):
    methods = from_bytes((FOLDER / f"{version}_exotic.pte").read_bytes(), verify_weights=True)
    assert canonical(methods["exotic"]) == canonical(exotic_method())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_program_with_state_and_a_branch_still_runs(version):
    total = np.array([1, -1], np.float32)
    with delegate.load(FOLDER / f"{version}_step.pte") as program:
        for rows in (4, 1, 8):
            x = np.arange(-5, 3 * rows - 5, dtype=np.float32).reshape(rows, 3)
            total, (chosen, *rest) = step_by_hand(total, x)
            np.testing.assert_equal(program(x, mode="fast"), {"total": chosen, "rest": rest})
        with pytest.raises(delegate.InputError):
            program(np.zeros((7, 3), np.float32), mode="fast")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["fp32", "int8", "int4_fp16", "llama"])
def test_an_exported_model_still_gives_what_its_release_gave(version, name):
    saved = np.load(FOLDER / f"{version}_results.npz")
    inputs = [saved[f"{name}_input{position}"] for position in range(2)]
    (result,) = delegate.run(FOLDER / f"{version}_{name}.pte", inputs)
    allowed = (1e-3 if name in ("fp32", "int8") else 3e-2) * np.abs(saved[name]).max()
    np.testing.assert_allclose(result, saved[name], rtol=0, atol=allowed, strict=True)
