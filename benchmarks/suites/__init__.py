"""The suites that `python -m benchmarks` runs. Each makes one table of docs/speed.md."""

from benchmarks.suites import memory, sharding, start_up, steps, text

SUITES = {
    "jobs": text.WHOLE_JOBS,
    "text": text.STEADY_STEPS,
    "steps": steps.SUITE,
    "memory": memory.SUITE,
    "sharding": sharding.SUITE,
    "start-up": start_up.SUITE,
}
