"""Every private name that saving and loading keras-hub's models relies on.

keras-hub is optional, so these are looked up only for a model of its own.
"""

from keras_xla_dist.core.private.names import Field, Member, PrivateNames, undocumented

_PRESETS = "keras_hub.src.utils.preset_utils"

hub_private = PrivateNames(
    *undocumented(f"{_PRESETS}:PresetLoader", "check_backbone_class"),
    *undocumented("keras_hub.models:CausalLM", "generate_function make_generate_function"),
    *undocumented("keras_hub.models:Task", "backbone_cls preprocess_samples"),
    Backbone="keras_hub.models:Backbone",
    find_task=Member("keras_hub.src.models.task:find_subclass"),
    lora_layers=Field("keras_hub.models:Backbone._lora_enabled_layers"),
    lora_rank=Field("keras_hub.models:Backbone._lora_rank"),
    preset_loader=f"{_PRESETS}:get_preset_loader",
    read_config=Member(f"{_PRESETS}:load_json"),
)
