"""Runs a folder of .pte files in Chromium, against their stored answers.

    python tests/web/corpus_in_browser.py FOLDER [-k NAME]

docs/executorch.md describes the folder. A file that `delegate web` refuses counts as a failure.
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from run_corpus import case_parser, check_steps, chosen_cases, failure, report
from web.chromium import browsing


def run_case_in(browser, folder, case):
    data = ["--data", folder / case["data_file"]] if case.get("data_file") else []
    site = browser.site(folder / f"{case['name']}.pte", *data)
    with browser.load(site) as program:
        check_steps(folder, case, program.run)
    shutil.rmtree(site)


def main():
    options = case_parser(__doc__).parse_args()
    cases = chosen_cases(options)
    with tempfile.TemporaryDirectory() as root, browsing(root) as browser:
        report(cases, (failure(run_case_in, browser, options.folder, case) for case in cases))


if __name__ == "__main__":
    main()
