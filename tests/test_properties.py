"""What must hold for any input. The readers' and packing's properties stand with their other tests."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.torch import load_file, save_file

import qresearch as qr
from qresearch.config.parameters import PARAMETERS, parse_value
from qresearch.config.settings import spelled
from qresearch.models.compact import compact_folder, expand_folder
from qresearch.sparsity.masks import keep_in_rows, keep_overall
from qresearch.studies.settings import values_of

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(0, 64),
    st.floats(),
    st.floats(0, 1),
    st.text("a1.,=[] -e", max_size=6),
    st.sampled_from(["lora", "cpu", "none", "int8", "heads", "a=2", "nan", "1e400", b"1"]),
)


@given(st.one_of(SCALARS, st.lists(SCALARS, max_size=3), st.dictionaries(st.text("ab", max_size=2), SCALARS)))
def test_any_value_of_any_parameter_is_refused_by_name_or_survives_json(value):
    for name in PARAMETERS:
        try:
            parsed = parse_value(name, value)
        except qr.InputError as error:
            assert str(error).startswith(f"{name} must be")
        else:
            assert parse_value(name, json.loads(json.dumps(parsed, allow_nan=False))) == parsed


SHARES = st.floats(0, 1, exclude_max=True)


@given(st.lists(st.one_of(SHARES, st.lists(SHARES, min_size=2, max_size=3)), min_size=2, max_size=4))
def test_an_axis_means_the_same_as_a_list_and_as_text(values):
    text = ",".join(f"[{spelled(value)}]" if isinstance(value, list) else spelled(value) for value in values)
    expected = list(dict.fromkeys(tuple(value) if isinstance(value, list) else value for value in values))
    assert values_of("sparsity", values) == values_of("sparsity", text) == expected


def scores(shape):
    """With many ties, and -1 for weights that are pruned already."""
    return arrays(np.float32, shape, elements=st.sampled_from([-1, 0, 0.5, 1, 2, 3])).map(torch.from_numpy)


@given(st.lists(scores(array_shapes(min_dims=2, max_dims=2, max_side=6)), min_size=1, max_size=3), SHARES)
def test_global_masks_drop_exactly_the_lowest_and_never_revive_a_weight(layers, sparsity):
    masks = keep_overall(dict(enumerate(layers)), sparsity)
    kept, values = (torch.cat([part.flatten() for part in parts]) for parts in (masks.values(), layers))
    assert (~kept).sum() == max(round(sparsity * len(values)), (values < 0).sum())
    assert not kept[values < 0].any() and (kept.all() or not kept.any() or values[kept].min() >= values[~kept].max())


@given(scores((3, 24)), st.sampled_from([(1, 2), (2, 4), (3, 8)]))
def test_n_of_m_masks_keep_the_best_n_of_each_group(values, nm):
    kept, groups = keep_in_rows(values, 0, nm).view(-1, nm[1]), values.view(-1, nm[1])
    assert torch.equal(kept.sum(1), (groups >= 0).sum(1).clamp(max=nm[0]))
    assert torch.equal((groups * kept).sum(1), groups.clamp(min=0).topk(nm[0]).values.sum(1))


@given(
    arrays(np.float32, array_shapes(max_dims=3, max_side=33), fill=st.sampled_from([0.0, 1.0])),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
@example(np.eye(31, dtype=np.float32), torch.float32)
def test_compact_storage_gives_any_tensor_back_and_is_never_much_larger(values, dtype):
    tensor = torch.from_numpy(values).to(dtype)
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as out:
        save_file({"weight": tensor}, stock := Path(name, "model.safetensors"))
        size = stock.stat().st_size
        compact_folder(Path(name))
        expand_folder(Path(name), Path(out))
        assert Path(name, "compact-model.safetensors").stat().st_size <= size + 64
        torch.testing.assert_close(load_file(Path(out, stock.name))["weight"], tensor, rtol=0, atol=0, equal_nan=True)
