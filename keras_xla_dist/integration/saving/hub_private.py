"""Lists every private keras-hub name that this package needs to feed, save and load its models.

keras-hub is optional, so the names are looked up only for a keras-hub model.
"""

from keras_xla_dist.core.private.names import Field, Member, PrivateNames, undocumented

_PRESETS = "keras_hub.src.utils.preset_utils"
_PIPELINE = "keras_hub.src.utils.pipeline_model"

hub_private = PrivateNames(
    *undocumented(f"{_PRESETS}:PresetLoader", "check_backbone_class"),
    *undocumented("keras_hub.models:CausalLM", "generate_function make_generate_function"),
    *undocumented("keras_hub.models:Task", "backbone_cls preprocess_samples"),
    Backbone="keras_hub.models:Backbone",
    as_numpy=f"{_PIPELINE}:_convert_to_numpy",
    build_dataset=Member(f"{_PIPELINE}:_build_dataset"),
    is_grain_dataset=f"{_PIPELINE}:_is_grain_dataset",
    preprocess_in_python=f"{_PIPELINE}:_grain_preprocess",
    find_task=Member("keras_hub.src.models.task:find_subclass"),
    lora_layers=Field("keras_hub.models:Backbone._lora_enabled_layers"),
    lora_rank=Field("keras_hub.models:Backbone._lora_rank"),
    preset_loader=f"{_PRESETS}:get_preset_loader",
    read_config=Member(f"{_PRESETS}:load_json"),
)
