"""Lists every private or undocumented Keras name that this package relies on.

All other modules go through this table, so a Keras release that moves a name is detected in one
place.
"""

from keras_xla_dist.core.private.names import Field, Member, PrivateNames, undocumented

_TRAINER = "keras.src.backend.tensorflow.trainer"
_OPTIMIZER = "keras.src.backend.tensorflow.optimizer:TFOptimizer"
_BASE_OPTIMIZER = "keras.src.optimizers.base_optimizer:BaseOptimizer"
_ADAPTERS = "keras.src.trainers.data_adapters"
_ARRAYS = f"{_ADAPTERS}.array_data_adapter:ArrayDataAdapter"
_PY_DATASETS = f"{_ADAPTERS}.py_dataset_adapter:PyDatasetAdapter"
_EPOCHS = "keras.src.trainers.epoch_iterator:EpochIterator"
_BACKUP = "keras.callbacks:BackupAndRestore"
_SAVING = "keras.src.saving.saving_lib"

keras_private = PrivateNames(
    *undocumented(_TRAINER, "train_function test_function predict_function"),
    *undocumented("keras.layers:Dense", "lora_enabled lora_kernel_a lora_kernel_b"),
    *undocumented("keras.layers:Embedding", "lora_embeddings_a lora_embeddings_b"),
    *undocumented(f"{_SAVING}:H5IOStore", "h5_file make"),
    *undocumented("keras.optimizers:LossScaleOptimizer", "check_finite"),
    *undocumented(_ARRAYS, "batch_size get_tf_dataset has_partial_batch num_batches"),
    *undocumented(_PY_DATASETS, "class_weight enqueuer py_dataset shuffle"),
    *undocumented(f"{_ADAPTERS}.array_slicing:TensorflowSparseSliceable", "sparse"),
    *undocumented(_EPOCHS, "catch_stop_iteration data_adapter reset steps_per_epoch"),
    *undocumented("keras.callbacks:CSVLogger", "csv_file sep"),
    *undocumented("keras.callbacks:EarlyStopping", "best monitor_op stopped_epoch"),
    # Models and layers
    build_before_loop=Member("keras:Model._maybe_symbolic_build"),
    compute_loss=Member("keras:Model._compute_loss"),
    can_use_cudnn=Member("keras.src.backend.tensorflow.rnn:cudnn_ok"),
    compile_config=Field("keras.src.trainers.trainer:_compile_config"),
    flatten_layers=Member("keras.layers:Layer._flatten_layers"),
    initialize=Member("keras:Variable._initialize_with_initializer"),
    initial_epoch=Field("keras.src.trainers.trainer:_initial_epoch"),
    model_strategy=Field(f"{_TRAINER}:_distribute_strategy"),
    model_supports_jit="keras.src.trainers.trainer:model_supports_jit",
    resolve_auto_jit=Member("keras:Model._resolve_auto_jit_compile"),
    seed_generator="keras.src.random.seed_generator",
    seed_generators=Field("keras.layers:Layer._seed_generators"),
    variable_value=Field("keras.src.backend.common.variables:Variable._value"),
    # Losses, metrics and optimizers
    BaseOptimizer=_BASE_OPTIMIZER,
    CompileLoss="keras.src.trainers.compile_utils:CompileLoss",
    CompileMetrics="keras.src.trainers.compile_utils:CompileMetrics",
    clip_gradients=Member(f"{_BASE_OPTIMIZER}._clip_gradients"),
    accumulators=Field(f"{_BASE_OPTIMIZER}._accumulated_gradients"),
    averages=Field(f"{_BASE_OPTIMIZER}._model_variables_moving_average"),
    variable_index=Member(f"{_BASE_OPTIMIZER}._get_variable_index"),
    iterations=Field(f"{_BASE_OPTIMIZER}._iterations"),
    loss_settings=Field("keras.src.losses.losses:LossFunctionWrapper._fn_kwargs"),
    optimized_variables=Field(f"{_BASE_OPTIMIZER}._trainable_variables"),
    optimizer_strategy=Field(f"{_OPTIMIZER}._distribution_strategy"),
    scale_loss=Member("keras.src.losses.loss:scale_loss_for_distribution"),
    sum_gradients=Member(f"{_OPTIMIZER}._all_reduce_sum_gradients"),
    unscale_loss=Member("keras.src.losses.loss:unscale_loss_for_distribution"),
    # Data
    ArrayDataAdapter=_ARRAYS,
    EpochIterator=f"{_TRAINER}:TFEpochIterator",
    array_inputs=Field(f"{_ARRAYS}._inputs"),
    array_rows=Field(f"{_ARRAYS}._num_samples"),
    array_shuffle=Field(f"{_ARRAYS}._shuffle"),
    batch_signature=Field(f"{_PY_DATASETS}._output_signature"),
    class_weigher=f"{_ADAPTERS}.tf_dataset_adapter:make_class_weight_map_fn",
    concatenate=f"{_TRAINER}:potentially_ragged_concat",
    data_adapter=f"{_ADAPTERS}:get_data_adapter",
    epoch_calls=Member(f"{_TRAINER}:TFEpochIterator._enumerate_iterator"),
    epoch_length=Field(f"{_EPOCHS}._num_batches"),
    new_pass=Member(f"{_TRAINER}:TFEpochIterator._get_iterator"),
    sliceable=f"{_ADAPTERS}.array_slicing:convert_to_sliceable",
    standardize_batch=Member(f"{_PY_DATASETS}._standardize_batch"),
    # Files
    ask_to_overwrite="keras.src.utils.io_utils:ask_to_proceed_with_overwrite",
    batches_since_save=Field("keras.callbacks:ModelCheckpoint._batches_seen_since_last_saving"),
    last_batch=Field("keras.callbacks:ModelCheckpoint._last_batch_seen"),
    is_swapped=Field("keras.callbacks:SwapEMAWeights._ema_weights_in_model"),
    file_utils="keras.src.utils.file_utils",
    entry_path=Field(f"{_SAVING}:H5IOStore._h5_entry_path"),
    has_memory_for=Member(f"{_SAVING}:is_memory_sufficient"),
    load_archive=Member(f"{_SAVING}:_load_model_from_fileobj"),
    load_folder=Member(f"{_SAVING}:_load_model_from_dir"),
    save_archive=Member(f"{_SAVING}:_save_model_to_fileobj"),
    save_folder=Member(f"{_SAVING}:_save_model_to_dir"),
    saved_attributes=Member(f"{_SAVING}:_walk_saveable"),
    temporary_files=Member(f"{_SAVING}:tempfile"),
    load_backup=Member(f"{_BACKUP}._load_model"),
    print_message=Member("keras.src.utils.io_utils:print_msg"),
    registered_object=Member("keras.src.saving.object_registration:get_registered_object"),
    save_checkpoint=Member("keras.callbacks:ModelCheckpoint._save_model"),
    save_backup=Member(f"{_BACKUP}._save_model"),
)
