"""The rounds of benchmarks/inference.py, with stand-ins for the compiled models."""

import inference
from harness import Worker


class Steady:
    def __init__(self, ms):
        self.ms = ms

    def time(self, count):
        if self.ms is None:
            raise RuntimeError("no memory")
        return {"ms": self.ms}


def test_a_failing_contender_is_stopped_and_the_others_are_timed():
    with Worker(Steady, 2.0) as bf16, Worker(Steady, None) as failing:
        rows = {"bf16": {}, "ours_static": {}}
        inference.measure({"bf16": bf16, "ours_static": failing}, rows)
        assert not failing.process.is_alive()
    assert rows["bf16"] == {"rounds_ms": [2.0] * inference.ROUNDS, "ms": 2.0, "speedup": 1.0}
    assert rows["ours_static"] == {"failed": "RuntimeError: no memory"}
