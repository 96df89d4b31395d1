"""Chromium is stricter about WGSL than wgpu is.

`python tests/web/test_browser_shaders.py` also makes a pipeline of each variant under the default
limits, which takes the software adapter minutes.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from delegate.compiler.variants import every_variant
from delegate.ops.core.kernel import Caps

PROBLEMS = """async ([shaders, makesPipelines]) => {
    const adapter = await navigator.gpu.requestAdapter();
    const device = await adapter.requestDevice();
    const problems = [];
    for (const [name, code] of JSON.parse(shaders)) {
        const module = device.createShaderModule({ code });
        const { messages } = await module.getCompilationInfo();
        problems.push(...messages.map((x) => `${name}, line ${x.lineNum}: ${x.message}`));
        if (!makesPipelines) continue;
        await device
            .createComputePipelineAsync({ layout: "auto", compute: { module } })
            .catch((error) => problems.push(`${name}: ${error.message}`));
    }
    return problems;
}"""


def standard_shaders():
    return [(f"{v.route} for {v.ops[:3]}", v.shader.code) for v in every_variant(Caps())]


def problems(browser, shaders, makes_pipelines=False):
    return browser.page.evaluate(PROBLEMS, [json.dumps(shaders), makes_pipelines])


def test_every_variant_of_the_standard_tier_compiles(browser):
    only_in_wgpu = ("control", "fn f() -> f32 { return bitcast<f32>(0xff800000u); }")
    found = problems(browser, [*standard_shaders(), only_in_wgpu])
    assert found and all(problem.startswith("control") for problem in found), found


if __name__ == "__main__":
    from chromium import browsing

    shaders = standard_shaders()
    with tempfile.TemporaryDirectory() as root, browsing(root) as browser:
        found = problems(browser, shaders, makes_pipelines=True)
    print(*found, f"{len(shaders)} variants, {len(found)} problems", sep="\n")
    sys.exit(bool(found))
