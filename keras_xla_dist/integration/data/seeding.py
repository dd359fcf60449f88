"""Copies a `tf.data.Dataset` with seeds where it has none, so that any process can repeat it.

The dataset is serialised to a graph, in which unseeded shuffles and random operations get seeds,
and parallel stages are made deterministic. The copy is built from that graph.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from keras_xla_dist.core.private.tf_private import tf_private

Node: TypeAlias = tf.compat.v1.NodeDef
Graph: TypeAlias = tf.compat.v1.GraphDef

# With these, a dataset can be one part of a split by position.
_SELECTING = ("TakeDataset", "SkipDataset", "TakeWhileDataset", "ZipDataset", "WindowDataset")
_FRESH_STATE = {"seed_generator": "DummySeedGenerator", "cache": "DummyMemoryCache"}


class Seeded:
    """Makes a dataset for each pass, whose order follows from the seed and the earlier passes.

    Args:
        functions: The dataset's functions, by name. The copy shares their variables and tables.
        worker: The worker's index, if it has data of its own. Only the stages before a `shard` then
            get the same seeds on all workers.
        keeps_fixed_orders: Whether to leave alone an order that is the same in every pass, since
            the user's program may rely on it.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        functions: Mapping[str, Any],
        seed: int,
        worker: int,
        keeps_fixed_orders: bool,
    ) -> None:
        self._original = dataset  # It owns the functions and the state that the copy refers to.
        self._functions = functions
        self._seed = seed
        self._passes = itertools.count(1)
        self._workers: dict[str, int] = {}  # For each function that needs seeds.
        graph = self._graph_of(dataset)
        self._seed_stages(graph, worker, keeps_fixed_orders)
        for function in graph.library.function:
            for node in filter(is_parallel_loop, function.node_def):
                node.attr["parallel_iterations"].i = 1
        self._dataset = self._dataset_of(graph)

    def next_pass(self) -> tf.data.Dataset:
        if not self._workers:
            return self._dataset
        # A function's seeded draws start again with each pass, so each pass needs its own seeds.
        graph, number = self._graph_of(self._dataset), next(self._passes)
        functions = {function.signature.name: function for function in graph.library.function}
        for index, (name, worker) in enumerate(self._workers.items()):
            _seed_function(functions[name].node_def, self._seeds(worker, number, index))
        return self._dataset_of(graph)

    def _seed_stages(self, graph: Graph, worker: int, keeps_fixed_orders: bool) -> None:
        stages, nodes = list(graph.node), {node.name: node for node in graph.node}
        bodies = {f.signature.name: f.node_def for f in graph.library.function}
        later = _later_operations(stages)
        changed: set[str] = set()
        from_python: set[str] = set()
        left: set[str] = set()
        for node in stages:
            called = _called([node], bodies)
            if any(n.op == "GeneratorDataset" for name in called for n in bodies[name]) or any(
                name in from_python for name in _sources(node)
            ):
                from_python.add(node.name)
            # Another order would move rows between the parts of a split, such as into the
            # validation data. And a generator may have no rows left to fill a new cache.
            is_split = any(op.startswith(_SELECTING) for op in later[node.name])
            if _has_fixed_order(node) and (is_split or keeps_fixed_orders):
                left.add(node.name)
            if _is_cache(node) and node.name in from_python:
                left.add(node.name)
        behind_cache = _earlier(stages, {name for name in left if _is_cache(nodes[name])})
        identities: dict[bytes, int] = {}
        for node in stages:
            _keep_order(node)
            if node.name in left or node.name in behind_cache:
                continue
            own = 0 if "ShardDataset" in later[node.name] else worker
            loose = [name for name in _called([node], bodies) if is_loose(bodies[name])]
            self._workers.update(dict.fromkeys(loose, own))
            places, is_unseeded = _input_places(node), _lacks_seed_inputs(node, nodes)
            if loose or is_unseeded or any(name in changed for name in _sources(node)):
                changed.add(node.name)
            if is_unseeded:
                # A stage that is used twice is written twice, and a fixed order must stay one.
                is_fixed = _has_fixed_order(node) or "CacheDatasetV2" in later[node.name]
                identity = node.name.encode()
                if is_fixed and "seed_generator" in places:
                    generator = nodes[node.input[places["seed_generator"][0]]]
                    identity = generator.attr["value"].SerializeToString()
                seed = next(self._seeds(own, 0, identities.setdefault(identity, len(identities))))
                node.input[places["seed"][0]] = _add_constant(graph.node, _integer(seed))
            for state in _FRESH_STATE.keys() & places.keys():
                if is_unseeded or (state == "cache" and node.name in changed):
                    node.input[places[state][0]] = _add(graph.node, _FRESH_STATE[state]).name

    def _seeds(self, worker: int, number: int, index: int) -> Iterator[int]:
        generator = np.random.default_rng([self._seed % 2**64, worker, number, index])
        while True:
            yield int(generator.integers(1, 2**31))

    def _graph_of(self, dataset: tf.data.Dataset) -> Graph:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        with tf.device("CPU:0"):
            serialized = tf.raw_ops.DatasetToGraphV2(
                input_dataset=tf.data.experimental.to_variant(dataset),
                external_state_policy=policy.value,
            )
        graph = Graph.FromString(serialized.numpy())
        for node in list(graph.node):
            self._share_resources(graph, node)
        return graph

    def _share_resources(self, graph: Graph, node: Node) -> None:
        """Points `node` at the original variables and tables, since copies would miss changes."""
        for argument, places in _input_places(node).items():
            if not argument.endswith("other_arguments") or not places:
                continue
            attribute = argument.removesuffix("other_arguments").rstrip("_")
            name = node.attr[attribute].func.name if attribute else next(_named(node))
            captures = self._functions[name].captured_inputs if name in self._functions else ()
            for place, captured in zip(places, captures, strict=False):
                if captured.dtype == tf.resource:
                    handle = Node().attr["value"].tensor
                    handle.ParseFromString(tf.io.serialize_tensor(captured).numpy())
                    node.input[place] = _add_constant(graph.node, handle)

    def _dataset_of(self, graph: Graph) -> tf.data.Dataset:
        options = tf.data.Options()
        options.deterministic = True
        with tf.device("CPU:0"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
            dataset = tf.data.experimental.from_variant(variant, self._original.element_spec)
            return dataset.with_options(self._original.options().merge(options))


def is_random(node: Node) -> bool:
    definition = tf_private.op_def(node.op)
    fields = (*definition.attr, *definition.input_arg) if definition else ()
    return any(field.name == "seed" for field in fields)


def is_parallel_loop(node: Node) -> bool:
    """Returns whether a node is a loop whose iterations would race for random numbers."""
    return node.op == "While" and node.attr["parallel_iterations"].i != 1


def is_loose(body: Sequence[Node]) -> bool:
    """Returns whether a function draws without a seed, or lets its threads choose an order."""
    nodes = {node.name: node for node in body}
    return any(
        _lacks_seed_attributes(node) or _lacks_seed_inputs(node, nodes) or _is_sloppy(node)
        for node in body
    )


def _seed_function(body: Any, seeds: Iterator[int]) -> None:
    nodes = {node.name: node for node in body}
    for node in nodes.values():
        _keep_order(node)
        if _lacks_seed_attributes(node):
            node.attr["seed"].i = next(seeds)
        elif _lacks_seed_inputs(node, nodes):
            # Draw the seed in each call, or all calls would shuffle their datasets alike.
            values = tf.make_tensor_proto([], tf.int64), _integer(1), _integer(2**31)
            draw = _add(body, "RandomUniformInt")
            draw.input.extend(f"{_add_constant(body, value)}:output:0" for value in values)
            draw.attr["T"].type = draw.attr["Tout"].type = tf.int64.as_datatype_enum
            draw.attr["seed"].i, draw.attr["seed2"].i = next(seeds), 0
            node.input[_input_places(node)["seed"][0]] = f"{draw.name}:output:0"


def _lacks_seed_attributes(node: Node) -> bool:
    definition = tf_private.op_def(node.op)
    if not definition or not any(attribute.name == "seed2" for attribute in definition.attr):
        return False
    return not any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr)


def _lacks_seed_inputs(node: Node, nodes: Mapping[str, Node]) -> bool:
    places = _input_places(node) if "Dataset" in node.op else {}
    if "seed2" not in places:
        return False
    sources = _sources(node)
    seeds = (nodes.get(sources[places[name][0]]) for name in ("seed", "seed2"))
    return all(s and s.op == "Const" and not tf.make_ndarray(s.attr["value"].tensor) for s in seeds)


def _is_sloppy(node: Node) -> bool:
    return "deterministic" in node.attr and node.attr["deterministic"].s == b"false"


def _keep_order(node: Node) -> None:
    if _is_sloppy(node):
        node.attr["deterministic"].s = b"true"


def _is_cache(node: Node) -> bool:
    return node.op.startswith("CacheDataset")


def _has_fixed_order(node: Node) -> bool:
    name = "reshuffle_each_iteration"
    return _is_cache(node) or (name in node.attr and not node.attr[name].b)


def _sources(node: Node) -> list[str]:
    return [name.lstrip("^").partition(":")[0] for name in node.input]


def _earlier(stages: Sequence[Node], names: set[str]) -> set[str]:
    """Returns the named nodes and all that lead to them. A graph lists inputs first."""
    found = set(names)
    for node in reversed(stages):
        if node.name in found:
            found.update(_sources(node))
    return found


def _later_operations(stages: Sequence[Node]) -> dict[str, set[str]]:
    later: dict[str, set[str]] = {node.name: set() for node in stages}
    for node in reversed(stages):
        for name in _sources(node):
            later[name] |= {node.op, *later[node.name]}
    return later


def _named(node: Node) -> Iterator[str]:
    for _, attribute in sorted(node.attr.items()):
        yield from (f.name for f in (attribute.func, *attribute.list.func) if f.name)


def _called(nodes: Sequence[Node], bodies: Mapping[str, Sequence[Node]]) -> list[str]:
    """Returns the functions that the nodes reach, in an order that does not follow their names."""
    names = [name for node in nodes for name in (node.op, *_named(node)) if name in bodies]
    return [*names, *(inner for name in names for inner in _called(bodies[name], bodies))]


def _input_places(node: Node) -> dict[str, range]:
    places, start, definition = {}, 0, tf_private.op_def(node.op)
    for argument in definition.input_arg if definition else ():
        count = 1
        if argument.number_attr:
            count = node.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        places[argument.name], start = range(start, start + count), start + count
    return places


def _integer(value: int) -> Any:
    return tf.make_tensor_proto(value, tf.int64)


def _add(nodes: Any, operation: str) -> Node:
    return nodes.add(name=f"seeding_{len(nodes)}", op=operation)


def _add_constant(nodes: Any, value: Any) -> str:
    node = _add(nodes, "Const")
    node.attr["dtype"].type = value.dtype
    node.attr["value"].tensor.CopyFrom(value)
    return node.name
