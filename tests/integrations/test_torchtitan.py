import copy
from types import SimpleNamespace

import pytest
import torch

import fp8autocast as fp8
from fp8autocast.integrations.torchtitan_legacy import FP8ModelConverter, register
from tests.support.integrations import assert_same_run, casts, mlp, same_weights, titan_debug_model, titan_train

pytestmark = pytest.mark.filterwarnings("error::fp8autocast.FP8Warning")


@pytest.fixture
def ours():
    pytest.importorskip("torchtitan.components.quantization")  # only 0.3 has both
    pytest.importorskip("torchtitan.components.checkpointer")
    from fp8autocast.integrations import torchtitan

    return torchtitan


def initialised(config):
    with torch.device("meta"):
        model = config.build()
    model.verify_module_protocol()
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    with torch.no_grad():
        model.init_weights()
    return model


def in_fp8(model):
    return [layer.name for layer in fp8.summary(model).layers if layer.fp8]


def test_the_debug_model_trains_and_resumes_through_the_checkpoint_manager(ours, tmp_path):
    def run(manager=ours.FP8CheckpointManager, **options):
        model = initialised(titan_debug_model(ours.FP8Converter.Config()).model)
        return model, titan_train(model, manager.Config(enable=True, interval=2, keep_latest_k=0, **options), tmp_path)

    whole, losses = run()
    assert casts(whole) == 4 and len(in_fp8(whole)) == 10
    plain = titan_train(initialised(titan_debug_model().model))
    assert losses != plain and losses == pytest.approx(plain, rel=0.02) and losses[-1] < losses[0]
    resumed, rest = run(load_only=True)
    assert rest == losses[2:]
    assert_same_run(resumed, whole)
    assert not same_weights(run(load_only=True, exclude_from_loading=["fp8"])[0], whole)


def test_filters_are_substrings_and_may_match_nothing(ours):
    options = ours.FP8Converter.Config(recipe_name="rowwise", filter_fqns=["ers.0", "w2", "absent"])
    model = initialised(titan_debug_model(options).model)
    names = ["attention.qkv_linear.wqkv", "attention.wo", "feed_forward.w1", "feed_forward.w3"]
    assert sorted(in_fp8(model)) == [f"layers.1.{name}" for name in names]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe_name": "fp4"}, "fp4"),
        ({"filter_fqns": "wo"}, "list"),
        ({"filter_fqns": ["layers"]}, "no layer"),
        ({"filter_fqns": ["auto_filter_small_kn"]}, "no layer"),
    ],
)
def test_options_that_cannot_take_effect_are_errors(ours, options, message):
    with pytest.raises(fp8.FP8Error, match=message):
        initialised(titan_debug_model(ours.FP8Converter.Config(**options)).model)


def test_layers_under_torchtitans_lora_are_reported(ours):
    from torchtitan.components.lora import LoRAConverter

    config = titan_debug_model(ours.FP8Converter.Config(), LoRAConverter.Config(target_modules=["wo"])).model
    with pytest.warns(fp8.FP8Warning, match="2 layers stay in high precision"):
        assert len(in_fp8(initialised(config))) == 8


def test_pipeline_stages_load_the_state_of_the_whole_model(ours):
    from torchtitan.distributed.pipeline_parallel import _split_module

    from fp8autocast.integrations.titan_common import scaling_state

    whole = initialised(titan_debug_model(ours.FP8Converter.Config()).model)
    fresh, tokens = copy.deepcopy(whole), torch.randint(2048, (1, 16))
    whole(tokens)
    names = [["tok_embeddings", "layers.0"], ["layers.1"], ["norm", "lm_head"]]
    stages = [_split_module(fresh, part) for part in names]
    scaling_state(stages).load_state_dict(scaling_state(whole).state_dict())
    assert casts(stages[1]) == 1
    assert torch.equal(stages[2](stages[1](stages[0](tokens))), whole(tokens))


def legacy(sharded=True, **options):
    return FP8ModelConverter(
        SimpleNamespace(float8=SimpleNamespace(**options)), SimpleNamespace(dp_shard_enabled=sharded)
    )


def test_legacy_converter_uses_the_named_recipe():
    model, reference, x = mlp(), fp8.convert(mlp(), skip="2"), torch.randn(4, 32)
    converter = legacy(recipe_name="rowwise", filter_fqns=["2"])
    converter.convert(model)
    converter.post_optimizer_hook([model])
    with fp8.fp8_autocast("rowwise"):
        expected = reference(x)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_fsdp_float8_all_gather": True, "recipe_name": "rowwise"}, "one scale per tensor"),
        ({"enable_fsdp_float8_all_gather": True, "sharded": False}, "data_parallel_shard_degree"),
        ({"precompute_float8_dynamic_scale_for_fsdp": True}, "without enable_fsdp_float8_all_gather"),
        ({"force_recompute_fp8_weight_in_bwd": True}, "without enable_fsdp_float8_all_gather"),
    ],
)
def test_legacy_options_that_cannot_take_effect_are_errors(options, message):
    with pytest.raises(fp8.ConversionError, match=message):
        legacy(**options)


def test_registering_with_a_later_release_names_its_converter(ours):
    with pytest.raises(fp8.ConversionError, match=r"integrations\.torchtitan"):
        register()
