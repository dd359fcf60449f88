"""Builds the report that `explain` returns, and shows it as text, as HTML or as a dict."""

import collections
import dataclasses
import html
import itertools
import textwrap
from typing import Any

from keras_xla_dist.core.config import NormChoice, Route
from keras_xla_dist.core.diagnostics import findings
from keras_xla_dist.core.diagnostics.findings import Finding
from keras_xla_dist.core.graph import marks, runs
from keras_xla_dist.core.graph.flow import Node
from keras_xla_dist.core.passes.packing import bytes_sent
from keras_xla_dist.core.plan.placement import Lane
from keras_xla_dist.core.plan.plan import Control, Region, Round, Step
from keras_xla_dist.core.run import gathers
from keras_xla_dist.core.run.gathers import Gather
from keras_xla_dist.core.run.program import Program
from keras_xla_dist.integration.state.memory import Memory
from keras_xla_dist.integration.steps.padding import Padding
from keras_xla_dist.words import counted
from keras_xla_dist.words import size_in_words as _size

_WIDTH = 100
_OF_UPDATES = {marks.ACCUMULATED, marks.UPDATES}
_OF_SHARDING = marks.UPDATES, marks.WEIGHTS, marks.BLOCK_SUMS, marks.IDS, marks.TABLE_ROWS
_MOST_NAMES, _MOST_LAYERS, _MOST_PARTS = 6, 3, 10
_OVERLAPPED = ", while the backward pass goes on"
_COLOURS = {"xla": "#d7f0d9", "host": "#fde8c8", "exchange": "#d9e6fb", "control": "#ececec"}
_TITLES = {"xla": "XLA", "host": "host", "exchange": "exchange", "control": "control flow"}
_ADVICE = {
    "it calls Python": "Write the `py_function` with `keras.ops`, or move it into the dataset.",
    "its size depends on the data": "Pad ragged values, and mask values instead of selecting them.",
    "it uses a variable on another": "Make the variable inside `strategy.scope()`.",
    "XLA compiles for each": "Pad the data to one length. Masked padding is skipped.",
    "XLA failed to compile": "Avoid shapes that depend on the values of tensors.",
}


@dataclasses.dataclass(frozen=True)
class Part:
    """A region, an exchange, or control flow whose bodies follow it."""

    kind: str  # "xla", "host", "exchange" or "control"
    depth: int  # How many control-flow parts it lies in.
    summary: str
    operations: dict[str, int]
    layers: tuple[str, ...] = ()
    cuts: tuple[Finding, ...] = ()
    bytes: int = 0  # Of the tensors of known size that a replica contributes.
    gathers: tuple[Gather, ...] = ()  # Those that keep the step the same as on one device.
    count: int = 1  # How often it runs in a step, each time for other layers, with the same code.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """How a step runs. Print it, show it in a notebook, or read `to_dict()`."""

    name: str
    strategy: str
    replicas: int
    device_type: str
    jit_compile: bool | str
    parts: tuple[Part, ...]
    gradients: tuple[Route, ...]
    fallbacks: tuple[Finding, ...]
    bytes_per_step: int  # That one replica receives. Slices are estimated from the batch.
    rewrites: tuple[str, ...]  # What is computed in another way, because XLA runs that faster.
    advice: tuple[str, ...]
    memory: Memory | None = None  # Of a model's step.
    # The part of `bytes_per_step` that is of fixed size, by what travels. Has no sparse gradients.
    traffic: dict[str, int] = dataclasses.field(default_factory=dict)
    batch_norm: NormChoice | None = None  # If the step trains a layer that is not `synchronized`.
    padding: Padding | None = None  # Of a model's step.

    @property
    def headline(self) -> str:
        def count(kind: str, noun: str) -> str:
            return counted(sum(part.count for part in self.parts if part.kind == kind), noun)

        return (
            f"{self.name} on {counted(self.replicas, f'{self.device_type} replica')} "
            f"({self.strategy}): {count('xla', 'XLA region')}, {count('exchange', 'exchange')}, "
            f"{counted(len(self.fallbacks), 'fallback')}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as values that `json` can write."""
        fields = dataclasses.asdict(self)
        parts = fields["parts"]
        return {
            **fields,
            "regions": [part for part in parts if part["kind"] == "xla"],
            "exchanges": [part for part in parts if part["kind"] == "exchange"],
            "cuts": [cut for part in parts for cut in part["cuts"]],
            "gathers": [gather for part in parts for gather in part["gathers"]],
        }

    def __repr__(self) -> str:
        lines = [line for text in self._verdict() for line in _wrapped("", text)]
        lines += [line for text in self.advice for line in _wrapped("  - ", text)]
        lines += ["", *_wrapped("", self.headline)]
        for number, part in enumerate(_on_one_screen(self.parts), start=1):
            margin = "  " * part.depth
            lines += _wrapped(f"{margin}{number:>2}. {_TITLES[part.kind]:<9} ", part.summary)
            for detail in _details(part):
                lines += _wrapped(margin + " " * 14, detail)
        if self.replicas > 1 and (self.gradients or marks.WEIGHTS in self.traffic):
            title = "Traffic" if marks.WEIGHTS in self.traffic else "Gradients"
            lines += ["", f"{title} ({_size(self.bytes_per_step)} per replica and step)"]
            lines += [line for text in self._routes() for line in _wrapped("  ", text)]
        if self.memory:
            lines += ["", "Memory on each device"]
            lines += [line for text in self.memory.lines() for line in _wrapped("  ", text)]
        lines += [line for text in self._remarks() for line in ("", *_wrapped("", text))]
        return "\n".join(lines)

    def _verdict(self) -> list[str]:
        """Says what is compiled, whether the step fits, and whether anything should change."""
        if self.fallbacks:
            count = counted(len(self.fallbacks), "place")
            lines = [f"Some arithmetic runs outside XLA, in {count} marked FALLBACK below."]
        else:
            lines = ["All arithmetic is compiled." if self.jit_compile else "XLA is off."]
        if (memory := self.memory) and memory.total is not None:
            # A later batch may have no padding, so memory is planned for the full length.
            is_skipped = self.padding and self.padding.is_skipped
            step = "With rows of full length, the step" if is_skipped else "The step"
            lines[0] += f" {step} needs {_size(memory.total)} on each device"
            if memory.limit is not None:
                lines[0] += (
                    f", and {'fits' if memory.fits else 'does NOT fit'} {_size(memory.limit)}"
                )
            lines[0] += "."
        lines += self._fallbacks_of_no_part()
        lines += [str(self.padding)] if self.padding and self.padding.is_worth_saying else []
        return [*lines, *(["What you could change:"] if self.advice else [])]

    def _repr_html_(self) -> str:
        def items(texts: Any) -> str:
            return "".join(f"<li>{html.escape(text)}</li>" for text in texts)

        boxes = [
            f'<div style="background:{_COLOURS[part.kind]};color:#111;border-radius:6px;'
            f'padding:8px 12px;max-width:22em;margin-top:{part.depth}em">'
            f"<b>{_TITLES[part.kind]}</b><br>{html.escape(part.summary)}"
            f'<ul style="font-size:85%;padding-left:1.2em;margin:0">'
            f"{items(_details(part))}</ul></div>"
            for part in _on_one_screen(self.parts)
        ]
        notes = [*self._routes(), *self._remarks(), *(self.memory.lines() if self.memory else ())]
        return (
            f"<p><b>{'<br>'.join(map(html.escape, self._verdict()))}</b></p>"
            f"<ul>{items(self.advice)}</ul><p>{html.escape(self.headline)}</p>"
            '<div style="display:flex;flex-wrap:wrap;gap:6px;align-items:center">'
            f"{'<span>&rarr;</span>'.join(boxes)}</div>"
            f"<ul>{items(notes)}</ul>"
        )

    def _fallbacks_of_no_part(self) -> list[str]:
        shown = {str(cut) for part in self.parts for cut in part.cuts}
        return [f"FALLBACK {found}" for found in self.fallbacks if str(found) not in shown]

    def _remarks(self) -> list[str]:
        rewrites = [f"With the same results up to rounding, {'; '.join(self.rewrites)}."]
        rewrites = rewrites if self.rewrites else []
        return [str(self.batch_norm), *rewrites] if self.batch_norm else rewrites

    def _routes(self) -> list[str]:
        dense = [route for route in self.gradients if not route.sparse]
        total = _size(sum(route.dense_bytes for route in dense))
        summary = [f"{counted(len(dense), 'dense gradient')}: all-reduce, {total}"] if dense else []
        if marks.WEIGHTS in self.traffic:
            summary = [f"{label}: {_size(size)}" for label, size in self.traffic.items()]
        return [
            *summary,
            *(
                f"{route.variable}: sparse, route {route.route!r} (gather "
                f"{_size(route.gather_bytes or 0)}, dense {_size(route.dense_bytes)})"
                for route in self.gradients
                if route.sparse
            ),
        ]


def report_on(
    program: Program, name: str, memory: Memory | None = None, padding: Padding | None = None
) -> Report:
    replicas = program.replicas
    parts = tuple(_parts(program, program.plan.steps, 0))
    regions = (step for step in program.steps() if isinstance(step, Region))
    nodes = (inner for region in regions for node in region.nodes for inner in node.within())
    return Report(
        name=name,
        strategy=type(replicas.strategy).__name__ if replicas.has_strategy else "no strategy",
        replicas=replicas.count,
        device_type=replicas.device_type,
        jit_compile=program.jit_compile,
        parts=parts,
        gradients=tuple(program.trace.recording.routes.values()),
        fallbacks=tuple(program.fallbacks()),
        bytes_per_step=bytes_per_step(program),
        rewrites=tuple(sorted({n.mark.how for n in nodes if isinstance(n.mark, marks.Respelled)})),
        advice=(*_advice(program, parts), *(memory.advice if memory else ())),
        memory=memory,
        traffic=_traffic(program),
        batch_norm=program.trace.norm,
        padding=padding,
    )


def _traffic(program: Program) -> dict[str, int]:
    count, found = program.replicas.count, collections.Counter[str]()
    # How often a ring passes on a replica's contribution, in whole.
    passes = {"sum": 2, "blocks": 2, "scatter": 1, "stack": count}
    for step in (step for step in program.steps() if isinstance(step, Round)):
        for node, mark in zip(step.nodes, step.exchanges, strict=True):
            is_of_update = set(mark.labels) <= _OF_UPDATES
            steps = program.trace.recording.steps_per_update if is_of_update else 1
            moved = passes.get(mark.kind, 0) * _known_bytes(node, count) // steps
            found[", ".join(mark.labels)] += moved * (count - 1) // count
    return dict(+found)


def bytes_per_step(program: Program) -> int:
    """Returns what one replica receives in a mean step, with sums taken as ring all-reduces."""
    count, trace = program.replicas.count, program.trace
    slices = sum(
        route.gather_bytes or 0
        for route in trace.recording.routes.values()
        if route.route == "gather"
    )
    rows = sum(gather.bytes for gather in gathers.gathers_in(program.steps(), trace))
    return sum(_traffic(program).values()) + rows * (count - 1) // count + slices


def _parts(program: Program, steps: tuple[Step, ...], depth: int) -> list[Part]:
    parts: list[Part] = []
    names: dict[int, str] = {}
    scopes = program.trace.recording.layer_scopes
    rounds = (step for step in steps if isinstance(step, Round))
    staged = [step for step in rounds if any(mark.turn is not None for mark in step.exchanges)]
    overlapped = staged[:-1] if not program.transport.shares_memory else []
    for step in program.outermost(steps):
        if isinstance(step, Control):
            summary = f"{step.node.op.type}, compiled in parts because {step.place.reason}"
            parts.append(Part("control", depth, summary, {step.node.op.type: 1}))
            parts += [
                part for body in step.bodies for part in _parts(program, body.steps, depth + 1)
            ]
        elif isinstance(step, Round):
            summary = ", ".join(dict.fromkeys(x for mark in step.exchanges for x in mark.labels))
            if step in overlapped:
                summary += _OVERLAPPED
            size = sum(_known_bytes(node, program.replicas.count) for node in step.nodes)
            rows = tuple(gathers.gathers_in([step], program.trace))
            parts.append(Part("exchange", depth, summary, {}, bytes=size, gathers=rows))
        elif any(
            step.places[n].lane is not Lane.XLA or n.type != "ReadVariableOp" for n in step.nodes
        ):
            parts.append(_region_part(step, depth, scopes))
            names[len(parts) - 1] = program.code_of(step)
    return _once_each(parts, names)


def _once_each(parts: list[Part], names: dict[int, str]) -> list[Part]:
    """Describes each run of equal parts once. `names` has each region's code, by its place."""
    outlines = [
        names.get(i) or (part.summary, part.depth, part.gathers) for i, part in enumerate(parts)
    ]
    for start, length, times in reversed(runs.runs_in(outlines)):
        end = start + length * times
        if names.keys() & range(start, end):
            parts[start:end] = [_joined(parts[i:end:length]) for i in range(start, start + length)]
    return parts


def _on_one_screen(parts: tuple[Part, ...]) -> list[Part]:
    """Shows each stretch of compiled regions as one, if the step has many parts."""
    if len(parts) <= _MOST_PARTS:
        return list(parts)
    shown: list[Part] = []
    for (kind, _), group in itertools.groupby(parts, lambda part: (part.kind, part.depth)):
        if len(alike := list(group)) == 1 or kind != "xla":
            shown += alike
            continue
        summary = f"{sum(part.count for part in alike)} regions, which share {len(alike)} programs"
        layers = tuple(dict.fromkeys(name for part in alike for name in part.layers))
        shown.append(Part(kind, alike[0].depth, summary, {}, layers))
    return shown


def _joined(alike: list[Part]) -> Part:
    layers = tuple(dict.fromkeys(name for part in alike for name in part.layers))
    count, size = sum(part.count for part in alike), max(part.bytes for part in alike)
    return dataclasses.replace(alike[0], layers=layers, count=count, bytes=size)


def _region_part(region: Region, depth: int, scopes: Any) -> Part:
    operations = dict(collections.Counter(i.type for node in region.nodes for i in node.within()))
    layers = dict.fromkeys(findings.layer_of(node.op, scopes) for node in region.nodes)
    written = region.writes
    summary = counted(sum(operations.values()), "operation")
    return Part(
        "xla" if region.lane is Lane.XLA else "host",
        depth,
        f"{summary}, writing {counted(len(written), 'variable')}" if written else summary,
        operations,
        tuple(name for name in layers if name),
        tuple(findings.findings_of([region], scopes)),
    )


def _known_bytes(node: Node, replicas: int) -> int:
    is_listed = node.exchange is not None and node.exchange.kind == "blocks"
    return bytes_sent(node) // (replicas if is_listed else 1)


def _advice(program: Program, parts: tuple[Part, ...]) -> list[str]:
    advice = list(program.trace.recording.warnings)
    if not program.jit_compile and not program.why_not_compiled:
        advice.append('XLA is off. Use `jit_compile="auto"`, without `run_eagerly`, to turn it on.')
    for finding in program.fallbacks():
        if "Cudnn" in finding.operation:
            advice.append(
                "`use_cudnn=False` lets XLA compile an RNN. cuDNN is often faster: time both."
            )
        advice += [text for reason, text in _ADVICE.items() if reason in finding.reason]
    for route in program.trace.recording.routes.values():
        if route.sparse and program.replicas.count > 1:
            costs = {"gather": route.gather_bytes or 0, "dense": route.dense_bytes}
            if costs[route.route] > 2 * min(costs.values()):
                advice.append(
                    f'`Options(sparse="auto")` would move fewer bytes for {route.variable}.'
                )
    waits = (p for p in parts if p.kind == "exchange" and not p.summary.endswith(_OVERLAPPED))
    if sum(p.count for p in waits if not any(label in p.summary for label in _OF_SHARDING)) > 4:
        advice.append(
            "Every exchange makes the replicas wait for each other. Batch norm of the global batch "
            "needs some in each layer. That of a replica's own rows, and layer norm, need none."
        )
    if repeated := gathers.repeated_work(list(program.steps()), program.trace):
        advice.append(repeated)
    return list(dict.fromkeys(advice))


def _details(part: Part) -> list[str]:
    details = [f"{'FALLBACK ' if cut.is_arithmetic else ''}{cut}" for cut in part.cuts]
    if len(details) > _MOST_NAMES:
        # Every fallback is shown. Harmless host work is cut short.
        quiet = [text for text in details if not text.startswith("FALLBACK")]
        details = [text for text in details if text not in quiet[_MOST_NAMES:]]
        details += [f"and {len(quiet) - _MOST_NAMES} more"] if len(quiet) > _MOST_NAMES else []
    if part.count > 1:
        once = ", and is compiled once" if part.kind == "xla" else ""
        details.insert(0, f"runs {part.count} times{once}")
    if part.layers and part.kind == "xla":
        more = len(part.layers) - _MOST_LAYERS
        rest = f" and {more} more" if more > 0 else ""
        details.append(f"layers: {', '.join(part.layers[:_MOST_LAYERS])}{rest}")
    if part.bytes:
        details.append(f"{_size(part.bytes)} of fixed size from each replica")
    return details + [f"gathers {gather}" for gather in part.gathers]


def _wrapped(prefix: str, text: str) -> list[str]:
    indent = " " * len(prefix)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=prefix,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
