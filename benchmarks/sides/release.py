"""seqloom's side of a job as the last release has it, with that release's own programs.

Its text is run in the release's `benchmarks` folder, so the imports below are the release's.
"""

import runpy

import jobs

from sides import brief

if __name__ == "__main__":
    told = brief()
    if told.training:  # the release may not know the job
        jobs.JOBS[told.job] = jobs.Training(*told.training, told.updates, {})
    runpy.run_module("sides.training" if told.training else "sides.decoding", run_name="__main__")
