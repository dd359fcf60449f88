"""Every private Keras name that this package relies on."""

from keras_xla_dist.core.private_names import PrivateNames

_TRAINER = "keras.src.backend.tensorflow.trainer"
_OPTIMIZER = "keras.src.backend.tensorflow.optimizer:TFOptimizer"

keras_private = PrivateNames(
    members=[
        "keras.callbacks:BackupAndRestore._load_model",
        "keras.callbacks:BackupAndRestore._save_model",
        "keras.layers:Layer._flatten_layers",
        "keras:Model._resolve_auto_jit_compile",
        f"{_OPTIMIZER}._all_reduce_sum_gradients",
        f"{_OPTIMIZER}._clip_gradients",
        "keras:Model._maybe_symbolic_build",
        f"{_TRAINER}:TFEpochIterator._enumerate_iterator",
        f"{_TRAINER}:TFEpochIterator._get_iterator",
    ],
    ArrayDataAdapter="keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter",
    BaseOptimizer="keras.src.optimizers.base_optimizer:BaseOptimizer",
    CompileLoss="keras.src.trainers.compile_utils:CompileLoss",
    CompileMetrics="keras.src.trainers.compile_utils:CompileMetrics",
    EpochIterator=f"{_TRAINER}:TFEpochIterator",
    TFOptimizer=_OPTIMIZER,
    ask_to_overwrite="keras.src.utils.io_utils:ask_to_proceed_with_overwrite",
    class_weigher="keras.src.trainers.data_adapters.tf_dataset_adapter:make_class_weight_map_fn",
    concatenate=f"{_TRAINER}:potentially_ragged_concat",
    data_adapter="keras.src.trainers.data_adapters:get_data_adapter",
    file_utils="keras.src.utils.file_utils",
    model_supports_jit="keras.src.trainers.trainer:model_supports_jit",
    rnn="keras.src.backend.tensorflow.rnn",
    seed_generator="keras.src.random.seed_generator",
    sliceable="keras.src.trainers.data_adapters.array_slicing:convert_to_sliceable",
)
