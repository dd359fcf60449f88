"""Lists every private TensorFlow name that this package relies on.

Other modules reach these names through `tf_private`, so a name that moves is changed only here.
"""

from keras_xla_dist.core.private.names import Field, Member, PrivateNames, undocumented

_ROOT = "tensorflow.python"
_OPS = f"{_ROOT}.framework.ops"
_DISTRIBUTE = f"{_ROOT}.distribute"
_FUNCTIONS = f"{_ROOT}.eager.polymorphic_function"
_WORKERS = f"{_DISTRIBUTE}.collective_all_reduce_strategy:CollectiveAllReduceExtended"
_VARIABLES = f"{_ROOT}.ops.resource_variable_ops"
_VALUES = f"{_DISTRIBUTE}.values"

# Attributes of nodes and functions.
COLOCATION, MUST_COMPILE, NO_INLINE = "_class", "_XlaMustCompile", "_noinline"
READ_ONLY = "_read_only_resource_inputs"
# Where a loop's `tf.Operation` caches its bodies.
BODY_CACHES = {"cond": "_cond_graph", "body": "_body_graph"}
ABOUT_THE_GRAPH = frozenset({COLOCATION, "_output_shapes", "_gradient_op_type", "_XlaScope"})

tf_private = PrivateNames(
    *undocumented(f"{_ROOT}.autograph.impl.api:convert", "autograph_info__"),
    *undocumented(
        f"{_ROOT}.eager.context:Context",
        "abort_collective_ops add_function_def call_function configure_collective_ops "
        "configure_coordination_service enable_collective_ops function_call_options "
        "report_error_to_cluster wait_at_barrier",
    ),
    *undocumented(
        f"{_ROOT}.framework.func_graph:FuncGraph",
        "capture capture_call_time_value captures deferred_external_captures "
        "deferred_internal_captures external_captures is_control_flow_graph outer_graph",
    ),
    *undocumented(f"{_FUNCTIONS}.concrete_function:ConcreteFunction", "captured_inputs"),
    *undocumented(f"{_ROOT}.ops.control_flow_ops:ControlFlowContext", "Enter Exit"),
    # Graphs and functions
    add_function=Member(f"{_OPS}:Graph._add_function_recursive"),
    call_flat=Member(f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat"),
    create_op=Member(f"{_OPS}:Graph._create_op_internal"),
    get_function=Member(f"{_OPS}:Graph._get_function"),
    handle_data=Field(f"{_ROOT}.ops.handle_data_util:_handle_data"),
    mark_as_return=Member(
        f"{_ROOT}.framework.auto_control_deps:AutomaticControlDependencies.mark_as_return"
    ),
    set_attr=Member(f"{_OPS}:Operation._set_attr"),
    set_device=Member(f"{_OPS}:Operation._set_device"),
    uses_autograph=Field(f"{_FUNCTIONS}.polymorphic_function:Function._autograph"),
    # What a recording hooks
    apply_op=Member(f"{_ROOT}.framework.op_def_library:_apply_op_helper"),
    graph_constant=Member(f"{_OPS}:_create_graph_constant"),
    batch_indices=Member(f"{_ROOT}.ops.array_grad:_GetBatchIndices"),
    branch_stand_ins=Member(f"{_ROOT}.ops.cond_v2:_create_fakeparams"),
    batch_gather_gradient=Member(f"{_ROOT}.ops.array_grad:_BatchGatherGrad"),
    custom_gradient=Member(f"{_ROOT}.ops.custom_gradient:_graph_mode_decorator"),
    stacked_product=Member(f"{_ROOT}.ops.gen_math_ops:batch_mat_mul_v2"),
    call_python=Member(f"{_ROOT}.ops.script_ops:_internal_py_func"),
    generators_replica=Member(f"{_ROOT}.ops.stateful_random_ops:get_replica_id"),
    graph_gradients=Member(f"{_ROOT}.ops.gradients_util:_GradientsHelper"),
    loss_helpers_library=Member(f"{_ROOT}.ops.nn_impl_distribute:distribute_lib"),
    # The stages of a dataset
    DatasetFunction=f"{_ROOT}.data.ops.structured_function:StructuredFunctionWrapper",
    keeps_order=Field(f"{_ROOT}.data.ops.map_op:_deterministic"),
    shard_index=Field(f"{_ROOT}.data.ops.shard_op:_index"),
    stage_second_seed=Field(f"{_ROOT}.data.ops.shuffle_op:_seed2"),
    stage_seed=Field(f"{_ROOT}.data.ops.shuffle_op:_seed"),
    stage_tensors=Field(f"{_ROOT}.data.ops.from_tensor_slices_op:_tensors"),
    # Strategies and their variables
    acts_as_variable=Field(f"{_VARIABLES}:_should_act_as_resource_variable"),
    assign_to_slice=Member(f"{_VARIABLES}:BaseResourceVariable._strided_slice_assign"),
    communication_options=Field(f"{_WORKERS}._communication_options"),
    container=Field(f"{_VALUES}:_distributed_container"),
    cross_device_ops=Field(f"{_WORKERS}._cross_device_ops"),
    input_options=Field(f"{_DISTRIBUTE}.input_lib:DistributedDataset._options"),
    original_dataset=Field(f"{_DISTRIBUTE}.input_lib:DistributedDataset._original_dataset"),
    own_datasets=Field(f"{_DISTRIBUTE}.input_lib:DistributedDatasetsFromFunction._datasets"),
    first_value=Member(f"{_WORKERS}._get_variable_creator_initial_value"),
    global_replica_id=Member(f"{_WORKERS}._get_replica_id_in_sync_group"),
    merge_call=Member(f"{_DISTRIBUTE}.distribute_lib:ReplicaContextBase._merge_call"),
    read_across_replicas=Member(f"{_VALUES}:SyncOnReadVariable._get_cross_replica"),
    replica_specs=Field(f"{_VALUES}:PerReplicaSpec._value_specs"),
    replicas_copy=Member(f"{_VALUES}:DistributedVariable._get_replica"),
    uses_merge_call=Member(f"{_DISTRIBUTE}.distribute_lib:StrategyExtendedV1._use_merge_call"),
    variable_id=Field(f"{_VARIABLES}:_unique_id"),
    variable_strategy=Field(f"{_VALUES}:DistributedVariable._distribute_strategy"),
    write_central=Member(f"{_DISTRIBUTE}.ps_values:AggregatingVariable._assign_func"),
    write_copies=Member(f"{_VALUES}:DistributedVariable._update"),
    # Classes and functions
    AtomicFunction=f"{_FUNCTIONS}.atomic_function:AtomicFunction",
    CollectiveAllReduce=f"{_DISTRIBUTE}.cross_device_ops:CollectiveAllReduce",
    DistributedVariable=f"{_DISTRIBUTE}.values:DistributedVariable",
    Function=f"{_FUNCTIONS}.polymorphic_function:Function",
    FunctionDef="tensorflow.core.framework.function_pb2:FunctionDef",
    FunctionType="tensorflow.core.function.polymorphism.function_type:FunctionType",
    HloProto="tensorflow.compiler.xla.service.hlo_pb2:HloProto",
    PerReplica=f"{_DISTRIBUTE}.values:PerReplica",
    StrategyBase=f"{_DISTRIBUTE}.distribute_lib:StrategyBase",
    SyncOnReadVariable=f"{_DISTRIBUTE}.values:SyncOnReadVariable",
    XLAControlFlowContext=f"{_ROOT}.ops.control_flow_ops:XLAControlFlowContext",
    anonymous_name=f"{_ROOT}.eager.context:anonymous_name",
    autograph=f"{_ROOT}.autograph.impl.api",
    body_graph=f"{_ROOT}.ops.control_flow_util_v2:get_func_graph",
    branch_graphs=f"{_ROOT}.ops.cond_v2:get_func_graphs",
    context=f"{_ROOT}.eager.context:context",
    default_strategy=f"{_DISTRIBUTE}.distribute_lib:_get_default_strategy",
    evaluate_constant=f"{_ROOT}.framework.tensor_util:try_evaluate_constant",
    global_seed=f"{_ROOT}.eager.context:global_seed",
    graph_from_function=f"{_ROOT}.framework.func_graph:func_graph_from_py_func",
    is_op_determinism_enabled=f"{_ROOT}.framework.config:is_op_determinism_enabled",
    kernels_for=f"{_ROOT}.framework.kernels:get_registered_kernels_for_op",
    lift_to_graph=f"{_ROOT}.eager.lift_to_graph:lift_to_graph",
    list_local_devices=f"{_ROOT}.client.device_lib:list_local_devices",
    loop_graph=f"{_ROOT}.ops.while_v2:_get_graph",
    op_def=f"{_ROOT}.framework.op_def_registry:get",
    partitioned_call=f"{_FUNCTIONS}.atomic_function:partitioned_call_op",
    record_operation=f"{_ROOT}.eager.record:record_operation",
    regroup=f"{_DISTRIBUTE}.distribute_utils:regroup",
    resource_accesses=f"{_ROOT}.framework.auto_control_deps_utils:get_read_write_resource_inputs",
    select_replica=f"{_DISTRIBUTE}.distribute_utils:select_replica",
    stop_recording=f"{_ROOT}.eager.record:stop_recording",
    tape_is_recording=f"{_ROOT}.eager.record:could_possibly_record",
    updated_replica=f"{_DISTRIBUTE}.distribute_lib:get_update_replica_id",
    value_as_shape=f"{_ROOT}.framework.tensor_util:constant_value_as_shape",
    variable_accessed=f"{_VARIABLES}:variable_accessed",
    xla="tensorflow.compiler.tf2xla.python.xla",
)
