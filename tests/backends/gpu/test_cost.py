from benchmarks.gpu_cost_model import compare


def test_default_schedules_are_near_the_best_that_was_timed(shared_data):
    ratios = {shape: time / best for shape, _, time, best in compare(shared_data / "h100" / "gemm_sweep.csv")}
    assert len(ratios) > 10 and max(ratios.values()) <= 1.25, ratios
