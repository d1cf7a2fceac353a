import copy
import pickle

import jax
import numpy as np
import pytest
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy
from support import MESH

import tenzr_mlir as tz


def test_properties():
    assert (MESH.devices, MESH.axis_names, MESH.shape) == (
        list(range(8)),
        ["data", "model"],
        [2, 4],
    )
    assert (MESH.num_devices, MESH.size, MESH.ndim, MESH.empty) == (8, 8, 2, False)
    assert (MESH.axis_size("model"), MESH.axis_index("model"), MESH.axis_index("x")) == (4, 1, -1)
    assert MESH.has_axis("data") and not MESH.has_axis("x")
    assert (MESH.device_coords(6), MESH.device_at([1, 2])) == ([1, 2], 6)
    assert repr(MESH) == "Mesh(shape={'data': 2, 'model': 4}, num_devices=8)"
    assert tz.Mesh() == tz.Mesh([1], ["x"])
    assert tz.Mesh([], []).empty


def test_every_way_to_give_the_devices():
    devices, names = np.array(jax.devices()).reshape(2, 4), ("data", "model")
    same = [
        tz.Mesh(np.arange(8).reshape(2, 4), names),
        tz.Mesh(devices, names),
        tz.Mesh(devices.tolist(), names),
        tz.Mesh((2, 4), names, jax.devices()),
        tz.Mesh([2, 4], names, devices=range(8)),
        tz.Mesh(jax.sharding.Mesh(devices, names)),
        tz.Mesh(jax.sharding.AbstractMesh((2, 4), names)),
        pickle.loads(pickle.dumps(MESH)),
        copy.deepcopy(MESH),
    ]
    assert set(same) == {MESH}
    assert tz.Mesh(jax.devices()[2:4], ["x"]).devices == [2, 3]
    assert tz.Mesh(np.array([2, 4]), ["x"]).devices == [2, 4]


def test_it_is_immutable():
    MESH.shape.append(3)
    MESH.devices.reverse()
    assert tz.Mesh([2, 4], ["data", "model"]) == MESH
    with pytest.raises(AttributeError):
        MESH.shape = [8]


@pytest.mark.parametrize(
    ("devices", "suffix"),
    [
        (None, ""),
        ([4, 5, 6, 7], ""),
        ([3, 2, 1, 0], ", device_ids=[3, 2, 1, 0]"),
        ([7, 4, 6, 5], ", device_ids=[3, 0, 2, 1]"),
    ],
)
def test_declaration_and_devices(devices, suffix):
    mesh = tz.Mesh([2, 2], ["a", "b"], devices)
    assert mesh.to_shardy_mesh_decl("m") == f'sdy.mesh @m = <["a"=2, "b"=2]{suffix}>'
    assert [device.id for device in mesh.to_jax().devices.flat] == mesh.devices
    assert [mesh.device_at(mesh.device_coords(id)) for id in mesh.devices] == mesh.devices


def test_attribute_is_built_in_any_context():
    bare = ir.Context()
    assert MESH.to_attribute(context=bare).context is bare
    with ir.Context() as current:
        assert MESH.to_attribute().context is current
    assert isinstance(MESH.to_attribute(), sdy.MeshAttr)


def test_names_stay_text():
    declaration = tz.Mesh([2], ['a"\\\n']).to_shardy_mesh_decl("my mesh")
    assert declaration == 'sdy.mesh @"my mesh" = <["a\\22\\\\\\0A"=2]>'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 4], ["a", "b"]), 'size of axis "a"'),
        (([-2], ["a"]), 'size of axis "a"'),
        (([2.0], ["a"]), "must be an integer"),
        (([True], ["a"]), "must be an integer"),
        (([2, 4], ["a", "a"]), "twice"),
        (([2, 4], ["a"]), "needs 2 axis names"),
        (([2, 4],), "axis_names must be a list"),
        (([2], [3]), "must be a string"),
        (([2], ["None"]), "cannot name an axis"),
        (([2**40, 2**40], ["a", "b"]), "at most"),
        (([2], ["a"], [0, 0]), "device 0 twice"),
        (([2], ["a"], [0, -1]), "not -1"),
        (([2], ["a"], [0]), "room for 2 devices"),
        ((np.arange(2), ["a"], [0, 1]), "given twice"),
    ],
)
def test_bad_meshes(arguments, message):
    with pytest.raises(tz.TenzrError, match=message):
        tz.Mesh(*arguments)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: MESH.axis_size("modle"), 'Did you mean "model"'),
        (lambda: MESH.device_coords(8), "Device 8"),
        (lambda: MESH.device_at([2, 0]), "outside"),
        (lambda: MESH.device_at([0]), "outside"),
        (lambda: tz.Mesh([16], ["x"]).to_jax(), '"jax_num_cpu_devices", 16'),
    ],
)
def test_bad_questions(ask, message):
    with pytest.raises(tz.TenzrError, match=message):
        ask()
