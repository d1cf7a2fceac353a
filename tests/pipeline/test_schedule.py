"""The schedule as plain data: order, the ring of residuals, and the bubble."""

from itertools import product

import pytest

from tenzr_mlir.passes.pipeline.schedule import Schedule


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_each_chunk_runs_after_its_input_and_finds_its_own_residuals(stages):
    for count, interleave in product((2, 3, 4, 9, 16), (1, 2, 3)):
        schedule = Schedule(stages, count, interleave, 12)
        chunks, done, saved = stages * interleave, [], {}
        for kind, units in schedule.timeline(trains=True):
            before = set(done)
            for stage, (microbatch, own_chunk, slot, is_busy) in enumerate(units):
                chunk = own_chunk * stages + stage
                if kind == "forward":
                    assert slot < schedule.live_chunks
                    saved[stage, slot] = is_busy and (microbatch, chunk)
                    needed = ("forward", microbatch, chunk - 1) if chunk else None
                elif kind == "head":
                    chunk, needed = None, ("forward", microbatch, chunks - 1)
                else:
                    assert not is_busy or saved[stage, slot] == (microbatch, chunk)
                    is_last = chunk == chunks - 1
                    needed = (
                        ("head", microbatch, None) if is_last else (kind, microbatch, chunk + 1)
                    )
                if is_busy:
                    assert needed is None or needed in before
                    done.append((kind, microbatch, chunk))
        assert len(done) == len(set(done)) == count * (2 * chunks + 1)


def test_the_bubble_counts_idle_ticks_and_empty_places():
    assert Schedule(4, 8, 1, 8).bubble == pytest.approx(3 / 11)
    assert Schedule(4, 8, 2, 8).bubble == pytest.approx(3 / 19)
    assert Schedule(4, 8, 2, 7).bubble == pytest.approx(1 - 7 / 8 * 16 / 19)
    assert Schedule(2, 2, 2, 6).layers_in_order() == [0, 1, 2, None, 3, 4, 5, None]
