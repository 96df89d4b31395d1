"""Chromium is stricter about WGSL than wgpu is.

`python tests/web/test_browser_shaders.py` also makes a pipeline of each variant under the default
limits, which takes the software adapter minutes.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from delegate.compiler.variants import every_variant
from delegate.ops.ir.caps import Caps

PROBLEMS = """async ([shaders, makesPipelines]) => {
    const adapter = await navigator.gpu.requestAdapter();
    const device = await adapter.requestDevice();
    const problems = [];
    for (const [name, code] of JSON.parse(shaders)) {
        const module = device.createShaderModule({ code });
        const { messages } = await module.getCompilationInfo();
        problems.push(...messages.map((x) => `${name}, line ${x.lineNum}: ${x.message}`));
        if (!makesPipelines) continue;
        const made = device.createComputePipelineAsync({ layout: "auto", compute: { module } });
        const ended = made.catch((error) => problems.push(`${name}: ${error.message}`));
        // The software adapter can take for ever, and all the memory, over a long run of branches.
        const late = new Promise((resolve) => setTimeout(resolve, 60_000, "late"));
        if ((await Promise.race([ended, late])) === "late") return [...problems, `${name} hangs`];
    }
    return problems;
}"""


@functools.cache
def standard_shaders():
    return [(f"{v.route} for {v.ops[:3]}", v.shader.code) for v in every_variant(Caps())]


def problems(browser, shaders, makes_pipelines=False):
    return browser.page.evaluate(PROBLEMS, [json.dumps(shaders), makes_pipelines])


def test_every_variant_of_the_standard_tier_compiles(browser):
    only_in_wgpu = ("control", "fn f() -> f32 { return bitcast<f32>(0xff800000u); }")
    found = problems(browser, [*standard_shaders(), only_in_wgpu])
    assert found and all(problem.startswith("control") for problem in found), found


def test_the_longest_shaders_make_pipelines(browser):
    assert not problems(browser, sorted(standard_shaders(), key=lambda x: len(x[1]))[-3:], True)


if __name__ == "__main__":
    from chromium import browsing

    shaders = standard_shaders()
    with tempfile.TemporaryDirectory() as root, browsing(root) as browser:
        found = problems(browser, shaders, makes_pipelines=True)
    print(*found, f"{len(shaders)} variants, {len(found)} problems", sep="\n")
    sys.exit(bool(found))
