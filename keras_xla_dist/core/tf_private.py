"""Every private TensorFlow name that this package relies on."""

from keras_xla_dist.core.private_names import PrivateNames

_ROOT = "tensorflow.python"
_OPS = f"{_ROOT}.framework.ops"
_DISTRIBUTE = f"{_ROOT}.distribute"
_FUNCTIONS = f"{_ROOT}.eager.polymorphic_function"
_WORKERS = f"{_DISTRIBUTE}.collective_all_reduce_strategy:CollectiveAllReduceExtended"

tf_private = PrivateNames(
    members=[
        f"{_DISTRIBUTE}.distribute_lib:ReplicaContextBase._merge_call",
        f"{_DISTRIBUTE}.distribute_lib:StrategyExtendedV2._gather_to",
        f"{_DISTRIBUTE}.distribute_lib:StrategyExtendedV1._use_merge_call",
        f"{_DISTRIBUTE}.ps_values:AggregatingVariable._assign_func",
        f"{_DISTRIBUTE}.values:DistributedVariable._update",
        f"{_DISTRIBUTE}.values:SyncOnReadVariable._get_cross_replica",
        f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat",
        f"{_OPS}:Graph._add_function_recursive",
        f"{_OPS}:Graph._create_op_internal",
        f"{_OPS}:Graph._get_function",
        f"{_OPS}:Operation._add_control_input",
        f"{_OPS}:Operation._set_attr",
        f"{_OPS}:Operation._set_device",
        f"{_OPS}:Operation._update_input",
        f"{_ROOT}.ops.cond_v2:_create_fakeparams",
        f"{_ROOT}.ops.gradients_util:_GradientsHelper",
        f"{_ROOT}.ops.script_ops:_internal_py_func",
        f"{_DISTRIBUTE}.values:DistributedVariable._get_replica",
        f"{_WORKERS}._get_replica_id_in_sync_group",
    ],
    AggregatingVariable=f"{_DISTRIBUTE}.ps_values:AggregatingVariable",
    AtomicFunction=f"{_FUNCTIONS}.atomic_function:AtomicFunction",
    CollectiveAllReduce=f"{_DISTRIBUTE}.cross_device_ops:CollectiveAllReduce",
    DistributedVariable=f"{_DISTRIBUTE}.values:DistributedVariable",
    Function=f"{_FUNCTIONS}.polymorphic_function:Function",
    FunctionDef="tensorflow.core.framework.function_pb2:FunctionDef",
    FunctionType="tensorflow.core.function.polymorphism.function_type:FunctionType",
    PerReplica=f"{_DISTRIBUTE}.values:PerReplica",
    StrategyBase=f"{_DISTRIBUTE}.distribute_lib:StrategyBase",
    SyncOnReadVariable=f"{_DISTRIBUTE}.values:SyncOnReadVariable",
    XLAControlFlowContext=f"{_ROOT}.ops.control_flow_ops:XLAControlFlowContext",
    anonymous_name=f"{_ROOT}.eager.context:anonymous_name",
    autograph=f"{_ROOT}.autograph.impl.api",
    body_graph=f"{_ROOT}.ops.control_flow_util_v2:get_func_graph",
    cond_v2=f"{_ROOT}.ops.cond_v2",
    context=f"{_ROOT}.eager.context:context",
    default_strategy=f"{_DISTRIBUTE}.distribute_lib:_get_default_strategy",
    evaluate_constant=f"{_ROOT}.framework.tensor_util:try_evaluate_constant",
    global_seed=f"{_ROOT}.eager.context:global_seed",
    gradients_util=f"{_ROOT}.ops.gradients_util",
    graph_from_function=f"{_ROOT}.framework.func_graph:func_graph_from_py_func",
    is_op_determinism_enabled=f"{_ROOT}.framework.config:is_op_determinism_enabled",
    kernels_for=f"{_ROOT}.framework.kernels:get_registered_kernels_for_op",
    lift_to_graph=f"{_ROOT}.eager.lift_to_graph:lift_to_graph",
    list_local_devices=f"{_ROOT}.client.device_lib:list_local_devices",
    op_def=f"{_ROOT}.framework.op_def_registry:get",
    partitioned_call=f"{_FUNCTIONS}.atomic_function:partitioned_call_op",
    regroup=f"{_DISTRIBUTE}.distribute_utils:regroup",
    resource_accesses=f"{_ROOT}.framework.auto_control_deps_utils:get_read_write_resource_inputs",
    script_ops=f"{_ROOT}.ops.script_ops",
    select_replica=f"{_DISTRIBUTE}.distribute_utils:select_replica",
    tape_is_recording=f"{_ROOT}.eager.record:could_possibly_record",
    value_as_shape=f"{_ROOT}.framework.tensor_util:constant_value_as_shape",
)
