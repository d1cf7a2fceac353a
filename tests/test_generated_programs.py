import pytest
from generated import generate
from generated.compare import difference, unsharded_result
from generated.coverage import reached
from generated.steps import OPS
from support import ROOT, python

import tenzr_mlir as tz


def numbers(*arguments):
    benchmarks = ROOT / "benchmarks"
    return python("-m", "generated", "numbers", *arguments, cwd=benchmarks)


@pytest.mark.slow
def test_programs_give_the_unsharded_numbers_under_every_kind_of_plan():
    finished = numbers("--seeds", "0..15")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "16 programs, 48 runs" in finished.stdout


@pytest.mark.slow
def test_windows_give_the_unsharded_numbers():
    ops = ("pad", "sum_pool", "convolution", "dynamic_update_slice", "fft")
    finished = numbers("--seeds", "0..29", "--plans", "random", "--ops", *ops)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "30 programs, 30 runs" in finished.stdout


def test_a_seed_gives_one_case_and_sharding_it_twice_changes_nothing():
    for seed in range(8):
        case, again = generate(seed), generate(seed)
        assert (case.description, case.plan) == (again.description, again.plan)
        assert [x.tobytes() for x in case.inputs] == [x.tobytes() for x in again.inputs]
        sharded = tz.shard(case.exported, case.plan)
        assert tz.shard(sharded, case.plan).to_bytes() == sharded.to_bytes()


def test_a_wrong_number_is_noticed():
    case = generate(0, ["arithmetic"])
    expected = unsharded_result(case).copy()
    assert difference(case, "random", expected) is None
    expected.flat[-1] += 1
    assert "1 of" in difference(case, "random", expected)


def test_the_ops_with_odd_attributes_are_reached():
    kinds = set(reached(generate(0, [name]) for name in OPS))
    wanted = (
        "pad slice dynamic_slice dynamic_update_slice gather scatter convolution reduce_window "
        "select_and_scatter sort fft cholesky triangular_solve reverse concatenate reshape "
        "bitcast_convert iota dot_general if map"
    )
    assert {f"stablehlo.{name}" for name in wanted.split()} <= kinds
