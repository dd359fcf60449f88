"""Every private name that saving and loading keras-hub's models relies on.

keras-hub is optional, so these are looked up only for a model of its own.
"""

from keras_xla_dist.core.private.names import Member, PrivateNames

_PRESETS = "keras_hub.src.utils.preset_utils"

hub_private = PrivateNames(
    Backbone="keras_hub.models:Backbone",
    find_task=Member("keras_hub.src.models.task:find_subclass"),
    preset_loader=f"{_PRESETS}:get_preset_loader",
    read_config=Member(f"{_PRESETS}:load_json"),
)
