"""Exports a graph for inference from a checkpoint, with no model code."""

from __future__ import annotations

import argparse
from typing import Any, Sequence

from hvp_tf.cli import options as shared
from hvp_tf.errors import InputError


def describe(parser: argparse.ArgumentParser) -> None:
    shared.add_checkpoint(parser)
    parser.add_argument("path", help="ends in .pb, .pbtxt, .tflite or .onnx, or is a folder")
    for role in ("input", "output"):
        parser.add_argument(
            f"--{role}",
            f"--{role}s",
            action="append",
            default=[],
            metavar="[NAME=]TENSOR",
            help=f"an {role}, and its name in the file; repeat it, or use commas",
        )
    parser.add_argument("--format", choices=("frozen", "saved_model", "tflite", "onnx"))
    parser.add_argument("--samples", metavar="FILE.npz", help="inputs to test the export on")


def run(options: argparse.Namespace) -> int:
    from hvp_tf import export
    from hvp_tf.cli import arrays, sources
    from hvp_tf.export import paths, writing

    constants = shared.constants(options)
    data = arrays.ArrayFile(options.samples) if options.samples else None
    ends = _named(options.input), _named(options.output)
    source = sources.open_source(options.checkpoint, options.meta_graph)
    read = [*source.own_files(), *([data.path] if data else [])]
    writing.check_spared(paths.as_path(options.path), read)
    constants = _resolve(source.meta_graph, ends, constants)
    wanted = [*constants, *ends[0].values(), *ends[1].values()]
    with source.session(wanted) as session:
        inputs, outputs = (
            {name: sources.find_tensor(session.graph, tensor) for name, tensor in each.items()}
            for each in ends
        )
        names = {*inputs, *(name for t in inputs.values() for name in (t.name, t.op.name))}
        export.save(
            options.path,
            inputs,
            outputs,
            format=options.format,
            constants={sources.find_tensor(session.graph, n): v for n, v in constants.items()},
            samples=data and {name: data[name] for name in data if name in names},
        )
    print(f"Wrote {options.path}: {', '.join(inputs) or 'no inputs'} -> {', '.join(outputs)}.")
    return 0


def _resolve(meta_graph: Any, ends: Sequence[dict[str, str]], constants: dict[str, Any]) -> Any:
    """Turns a signature's names into the graph's. With no outputs, the ends are the signature's."""
    from hvp_tf.cli.sources import signature_ends

    nodes, is_whole = {node.name for node in meta_graph.graph_def.node}, not ends[1]
    inputs, outputs = (
        {name: end[2].name for name, end in signature_ends(meta_graph, role).items()}
        for role in ("inputs", "outputs")
    )
    for named, known in zip(ends, (inputs, outputs)):
        named.update({n: known[t] for n, t in named.items() if t in known and t not in nodes})
        if is_whole and not named:
            named.update({n: t for n, t in known.items() if "/" not in n and n not in constants})
    if not ends[1]:
        raise InputError("Name the outputs with --output. `hvp-tf inspect` lists the tensors.")
    return {n if n in nodes else inputs.get(n, n): value for n, value in constants.items()}


def _named(arguments: list[str]) -> dict[str, str]:
    named = {}
    for text in (part.strip() for argument in arguments for part in argument.split(",")):
        name, _, tensor = text.rpartition("=")
        name = name or tensor.partition(":")[0]
        if name in named:
            raise InputError(
                f"The name {name!r} is given twice. Write NAME=TENSOR to choose another."
            )
        named[name] = tensor
    return named
