"""The player's calls, checks, state and memory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Dyn, assert_matches, draw, exported, rand, reference, to_numpy

import delegate
from delegate.cli.folders import replace_folder
from delegate.export import export
from delegate.loading import read_program
from delegate.ops.ir.caps import Caps
from delegate.web.folder import MANIFEST, site_files

TABLE = torch.arange(30.0).reshape(10, 3)


class Lookup(torch.nn.Module):
    def forward(self, x, ids, start, scale):
        first = start[1].item()
        torch._check(first >= 0)
        torch._check(first <= 7)
        rows = torch.nn.functional.embedding(ids, TABLE)
        return x.reshape(-1, 6)[:, :3] * scale + rows, TABLE.narrow(0, first, 3), x.shape[0] + 1


def lookup_inputs(**changes):
    inputs = {"x": np.ones((4, 3), np.float32), "ids": np.array([9, 0]), "start": np.array([0, 7])}
    return list((inputs | {"scale": 2} | changes).values())


@pytest.fixture(scope="module")
def lookup_file(tmp_path_factory):
    rows, path = torch.export.Dim("rows", min=1, max=8), tmp_path_factory.mktemp("pte") / "a.pte"
    example = (torch.ones(6, 3), torch.ones(3, dtype=torch.long), torch.tensor([0, 2]), 2)
    export(Lookup().eval(), example, dynamic_shapes=({0: 2 * rows}, {0: rows}, None, None)).save(
        path
    )
    return path


@pytest.fixture(scope="module")
def lookup(browser, lookup_file):
    with browser.load(browser.site(lookup_file)) as program:
        yield program


def assert_looks_up(program, inputs):
    tensors = [torch.as_tensor(x) for x in inputs[:3]]
    assert_matches(program.run(inputs), reference(Lookup(), [*tensors, 2]))


def test_sizes_come_from_shapes_and_from_elements(lookup):
    assert_looks_up(lookup, lookup_inputs())
    x = np.arange(30, dtype=np.float32).reshape(10, 3)
    assert_looks_up(lookup, lookup_inputs(x=x, ids=np.arange(5), start=np.array([7, 1])))


@pytest.mark.parametrize(
    "inputs",
    [
        lookup_inputs()[:3],
        lookup_inputs(x=np.ones((5, 3), np.float32)),
        lookup_inputs(x=np.ones((18, 3), np.float32)),
        lookup_inputs(x=np.ones((0, 3), np.float32)),
        lookup_inputs(x=np.ones((4, 2), np.float32)),
        lookup_inputs(x=np.full((4, 3), 1e300)),
        lookup_inputs(ids=np.array([1, 2, 3])),
        lookup_inputs(ids=np.array([[1, 2], [3, 4]])),
        lookup_inputs(ids=np.array([1, 2.5])),
        lookup_inputs(ids=np.array([1, 10])),
        lookup_inputs(ids=np.array([-(2**40), 0])),
        lookup_inputs(start=np.array([0, 8])),
        lookup_inputs(start=np.array([0, 2**32])),
        lookup_inputs(scale=3),
    ],
)
def test_bad_inputs_get_the_runtimes_errors(lookup, lookup_file, inputs):
    with pytest.raises(delegate.InputError) as in_python:
        delegate.run(lookup_file, inputs)
    with pytest.raises(delegate.InputError) as in_browser:
        lookup.run(inputs)
    assert str(in_browser.value) == str(in_python.value).replace("(2, 2)", "[2, 2]")
    assert_looks_up(lookup, lookup_inputs())


@pytest.mark.parametrize(
    "x, message",
    [
        ("new Float32Array(12)", "input 'x' must be { data, shape }"),
        ("null", "input 'x' must be { data, shape }"),
        ("{data: [], shape: [-4, 0]}", "input 'x' must be { data, shape }"),
        (
            "{data: new Float32Array(11), shape: [4, 3]}",
            "has 11 values, but float32[4, 3] takes 12",
        ),
        ("{data: Array(12).fill('1'), shape: [4, 3]}", "holds 1, which is no float32"),
        ("{data: Array(12), shape: [4, 3]}", "holds undefined"),
    ],
)
def test_values_that_only_javascript_has(lookup, x, message):
    pair = "{data: [0, 1], shape: [2]}"
    call = f"p => p.run([{x}, {pair}, {pair}, 2]).catch(error => [error.name, error.message])"
    name, text = lookup.script(call)
    assert name == "InputError" and message in text


def test_calls_take_turns_and_copy_their_inputs_at_once(lookup):
    found = lookup.script("""async (program) => {
        const ids = { data: new BigInt64Array(1), shape: [1] };
        const x = { data: new Float32Array(6), shape: [2, 3] };
        const calls = [3n, 99n, 5n].map((id) => {
            ids.data[0] = id;
            return program.run({ scale: 2, start: { data: [0, 0], shape: [2] }, ids, x });
        });
        const ended = await Promise.allSettled(calls);
        return ended.map(({ value, reason }) => reason?.name ?? [...value[0].data]);
    }""")
    assert found == [TABLE[3].tolist(), "InputError", TABLE[5].tolist()]


def test_a_steady_call_makes_nothing_and_submits_once(lookup):
    lookup.run(lookup_inputs(x=np.ones((2, 3), np.float32), ids=np.array([0])))  # staging grows
    lookup.run(lookup_inputs())
    lookup.script("""() => {
        const watched = [
            [GPUDevice, "createBuffer"], [GPUDevice, "createBindGroup"],
            [GPUDevice, "createShaderModule"], [GPUQueue, "submit"],
        ];
        window.seen = [];
        for (const [{ prototype }, name] of watched) {
            const original = prototype[name];
            prototype[name] = function (...all) {
                seen.push(name);
                return original.apply(this, all);
            };
        }
    }""")
    lookup.run(lookup_inputs(start=np.array([0, 1])))
    assert lookup.script("() => seen") == ["submit"]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(1.0, 302.0))
        self.register_buffer("calls", torch.zeros(3, dtype=torch.int8))

    def forward(self, x):
        return self.total.add_(x) * 1, self.calls.add_(1) * 1


def test_state_reset_and_close(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("delegate.web.weights.CHUNK_BYTES", 500)  # the state spans chunks
    x = torch.randn(301)
    export(Counter().eval(), (x,)).save(tmp_path / "counter.pte")
    with browser.load(browser.site(tmp_path / "counter.pte")) as program:
        assert program.script("p => p.methods") == ["forward"]
        for model in (Counter(), Counter()):
            for _ in range(2):
                assert_matches(program.run([x]), model(x))
            program.reset()
        with pytest.raises(delegate.InputError, match="no method 'other'; there are forward"):
            program.run([x], "other")
    with pytest.raises(delegate.DelegateError, match="closed"):
        program.run([x])


def test_every_dtype_goes_in_and_out(browser):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    length = Dyn(0, 7)
    specs = [rand(length, dtype=getattr(torch, name)) for name in names.split()]

    def function(*tensors):
        return [x.flip(0) for x in tensors], tensors[5] * 2**40, tensors[6] * tensors[6].shape[0]

    with browser.load(browser.site(exported(function, *specs))) as program:
        for step in range(3):
            inputs = draw(specs, step)
            assert_matches(program.run([*map(to_numpy, inputs)]), reference(function, inputs))


def test_numbers_go_in_and_out_and_the_seed_varies(browser, tmp_path):
    class Numbers(torch.nn.Module):
        def forward(self, x, n):
            return x * n + n / 4, n // -3, n / 8, n > 0, None, torch.rand(9)

    x, path = torch.ones(3), tmp_path / "numbers.pte"
    export(Numbers().eval(), (x, 5), dynamic_shapes=(None, torch.export.Dim.DYNAMIC)).save(path)
    with browser.load(browser.site(path)) as program:
        first, second = program.run([x, 7]), program.run([x, 2**31 - 1])
    assert_matches(first[:-1], Numbers()(x, 7)[:-1])
    assert_matches(second[:-1], Numbers()(x, 2**31 - 1)[:-1])
    assert first[3] is True and not np.array_equal(first[-1], second[-1])


def test_a_grid_of_more_than_65535_workgroups(browser):
    length = 8200  # a workgroup compares 1024 pairs
    content = exported(lambda x: (x[:, None] >= x).flatten(), rand(length))
    with browser.load(browser.site(content)) as program:
        script = """async (program, length) => {
            const data = Float32Array.from({ length }, (_, at) => at);
            const [{ data: below }] = await program.run([{ data, shape: [length] }]);
            let count = 0;
            for (let at = 0; at < below.length; at++) count += below[at];
            return count;
        }"""
        assert program.script(script, length) == length * (length + 1) // 2


def test_tensors_that_outgrow_a_binding(browser, monkeypatch):
    monkeypatch.setattr("delegate.web.weights.CHUNK_BYTES", 3000)
    layer = torch.nn.Linear(32, 64).requires_grad_(False)
    folder, program = browser.new_folder(), read_program(exported(layer, rand(Dyn(1, 999), 32)))
    replace_folder(folder, site_files(program._traces, {}, Caps(binding_bytes=4096)))
    with browser.load(folder) as p:
        for rows in (3, 40, 16, 17):  # the result takes 1, 3, 1 and 2 buffers
            x = torch.randn(rows, 32)
            assert_matches(p.run([x]), [layer(x)])
        with pytest.raises(delegate.UnsupportedError, match=r"linear.*do not fit in a browser's 8"):
            p.run([torch.randn(200, 32)])
        assert_matches(p.run([x]), [layer(x)])


def test_the_richest_tier_that_the_browser_has_is_taken(browser, lookup_file):
    folder = browser.site(lookup_file)
    manifest = json.loads((folder / MANIFEST).read_text())
    standard = manifest["tiers"][-1]
    needs = [["subgroups", "no-such-feature"], ["subgroups"], []]
    manifest["tiers"] = [standard | {"features": features} for features in needs]
    (folder / MANIFEST).write_text(json.dumps(manifest))
    for options, features in [({}, ["subgroups"]), ({"portable": True}, [])]:
        with browser.load(folder, **options) as program:
            assert program.script("p => p.features") == features


@pytest.mark.parametrize(
    "pattern, change, message",
    [
        ("weights-*", lambda content: content[:-4], "checksum"),
        ("weights-*", lambda content: content + b"0", "too long"),
        ("weights-*", None, "answered 404"),
        ("plan-*", lambda content: content.replace(b"0", b"1"), "checksum"),
        (MANIFEST, lambda content: content.replace(b'"version":2', b'"version":3'), "version 3"),
        (MANIFEST, lambda content: b"<!doctype html>", "JSON"),
        (MANIFEST, lambda content: b"{}", "did not write it"),
    ],
)
def test_a_damaged_folder_is_refused(browser, lookup_file, pattern, change, message):
    folder = browser.site(lookup_file)
    for path in folder.glob(pattern):
        path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(delegate.FormatError, match=f"could not load .*{pattern[:-1]}.*{message}"):
        browser.load(folder)


def test_today_s_player_runs_a_folder_of_version_1(browser, lookup_file):
    folder = browser.site(lookup_file)
    shutil.copytree(Path(__file__).with_name("version_1"), folder, dirs_exist_ok=True)
    x = torch.randn(3, 3)
    with browser.load(folder) as program:
        assert_matches(program.run([x]), [x * torch.arange(3) + 1])


def test_a_lost_device_is_an_error(browser, lookup_file):
    browser.page.evaluate("""() => {
        const { requestDevice } = GPUAdapter.prototype;
        GPUAdapter.prototype.requestDevice = async function (...all) {
            return (window.lastDevice = await requestDevice.apply(this, all));
        };
    }""")
    with browser.load(browser.site(lookup_file)) as program:
        program.run(lookup_inputs())
        program.script("() => lastDevice.destroy()")
        with pytest.raises(delegate.DeviceError):
            program.run(lookup_inputs())


def test_float16_overflow_is_avoided_by_export_or_reported(browser, tmp_path):
    layers = (torch.nn.Linear(16, 16, bias=False) for _ in range(2))
    model, x, path = torch.nn.Sequential(*layers).eval(), torch.randn(4, 16), tmp_path / "a.pte"
    large = x * 1e6
    export(model, (x,), precision="fp16").save(path)
    with browser.load(browser.site(path)) as program:
        with pytest.raises(delegate.InputError, match="too large for float16; export with"):
            program.run([large.numpy()])
        assert_matches(program.run([x.numpy()]), reference(model, [x]), 3e-3)
    export(model, (large,), precision="fp16").save(path)
    with browser.load(browser.site(path)) as program:
        assert_matches([program.run([large.numpy()])[0] / 1e6], reference(model, [x]), 3e-3)
