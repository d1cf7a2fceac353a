import jax
import pytest
from jaxlib.mlir.dialects import sdy
from support import MESH

import tenzr_mlir as tz

DATA = tz.NamedSharding(MESH, tz.P("data"))


def test_attribute_and_text():
    assert isinstance(DATA.to_attribute(), sdy.TensorShardingAttr)
    assert DATA.to_shardy_string() == '#sdy.sharding<@mesh, [{"data"}]>'
    assert DATA.to_shardy_string("m", rank=3) == '#sdy.sharding<@m, [{"data"}, {}, {}]>'
    assert DATA.to_shardy_constraint("%b", "%a", "tensor<8x?xbf16>", "m") == (
        '%b = sdy.sharding_constraint %a <@m, [{"data"}, {}]> : tensor<8x?xbf16>'
    )
    assert repr(DATA) == f"NamedSharding(mesh={MESH!r}, spec=PartitionSpec('data'))"


def test_shard_shape_rounds_up():
    assert tz.NamedSharding(MESH, tz.P(("data", "model"), "?")).shard_shape([20, 5, 3]) == [3, 5, 3]


def test_jax_objects_are_accepted():
    theirs = jax.sharding.NamedSharding(MESH.to_jax(), jax.P("data"))
    assert {tz.NamedSharding(theirs.mesh, theirs.spec)} == {DATA}
    assert tz.analyze_sharding(theirs, [8]) == tz.analyze_sharding(DATA, [8])


def test_report():
    assert tz.analyze_sharding(DATA, [8, 16]).format_report() == (
        "=== Sharding Analysis (Shardy vs GSPMD) ===\n"
        'Mesh Declaration:   sdy.mesh @mesh = <["data"=2, "model"=4]>\n'
        'Shardy Dialect:     #sdy.sharding<@mesh, [{"data"}, {}]>\n'
        "GSPMD Attribute:    {devices=[2,1,4]<=[8] last_tile_dim_replicate}\n"
        'Constraint Op:      %res = sdy.sharding_constraint %arg0 <@mesh, [{"data"}, {}]>'
        " : tensor<8x16xf32>\n"
        "Replicated:         no\n"
        "Unconstrained:      no\n"
    )


def test_analysis_of_scalars_and_open_dimensions():
    scalar = tz.analyze_sharding(tz.NamedSharding(MESH, tz.P()), [])
    assert scalar.shardy_constraint_op.endswith("<@mesh, []> : tensor<f32>")
    assert (scalar.is_replicated, scalar.gspmd_attr) == (True, "{replicated}")
    opened = tz.analyze_sharding(tz.NamedSharding(MESH, tz.P("?")), [4], "%x", "tensor<4xi8>")
    assert (opened.is_replicated, opened.is_unconstrained) == (False, True)
    assert opened.shardy_constraint_op.endswith("%x <@mesh, [{?}]> : tensor<4xi8>")


def test_module_header():
    sharding = tz.NamedSharding(MESH, tz.P(None, "model"))
    assert tz.format_shardy_module_header(MESH, "f", [sharding], [[8, 16], []]) == (
        "module @f attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {\n"
        '  sdy.mesh @mesh = <["data"=2, "model"=4]>\n'
        "  func.func public @main(%arg0: tensor<8x16xf32> {sdy.sharding = "
        '#sdy.sharding<@mesh, [{}, {"model"}]>}, %arg1: tensor<f32>) {\n'
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tz.NamedSharding(MESH, tz.P("dta")), 'Did you mean "data"'),
        (lambda: tz.NamedSharding("mesh", tz.P()), "Expected a Mesh"),
        (lambda: DATA.to_attribute(rank=0), "has 1 dimension"),
        (lambda: DATA.to_gspmd_string([]), "has 1 dimension"),
        (lambda: DATA.shard_shape([-1]), "0 or more"),
        (lambda: DATA.to_shardy_constraint("%b", "%a", "tensor<xf32>"), "not a type"),
        (lambda: DATA.to_shardy_constraint("%b", "%a", "f32"), "ranked tensor"),
        (lambda: tz.format_shardy_module_header(MESH, arg_shardings=[DATA]), "for 0 shapes"),
        (lambda: tz.format_shardy_module_header(tz.Mesh(), "f", [DATA], [[2]]), "module's mesh"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(tz.TenzrError, match=message):
        make()
