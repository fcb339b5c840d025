"""Turns a PyTorch module into a Graph. Tracing also finds the adds and concats inside blocks."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from rkqat.errors import RkqatError
from rkqat.quant.folding import FoldedConv
from rkqat.quant.graph import INPUT, Graph, Kind, Op, unique_name

ACTIVATION_MODULES = {nn.SiLU: "silu", nn.ReLU: "relu", nn.Sigmoid: "sigmoid"}


class _Proxy(fx.Proxy):
    def chunk(self, chunks: int, dim: int = 0) -> list[fx.Proxy]:
        """A real list, since blocks take its length and append to it."""
        whole = self.tracer.create_proxy("call_method", "chunk", (self, chunks, dim), {})
        return [operator.getitem(whole, part) for part in range(chunks)]


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def trace(module: nn.Module, output_names: Sequence[str]) -> tuple[Graph, dict[str, FoldedConv]]:
    """The graph of a module with one input, and copies of its convolutions by operation name."""
    try:
        nodes = _Tracer().trace(module).nodes
    except (RuntimeError, TypeError, ValueError) as error:
        raise RkqatError(f"The model has a layer that cannot be traced: {error}") from error
    builder = _Builder(module, dict(zip(list(nodes)[-1].args[0], output_names, strict=True)))
    for node in nodes:
        builder.visit(node)
    return Graph(tuple(builder.ops), tuple(output_names)), builder.convs


class _Builder:
    def __init__(self, root: nn.Module, output_names: dict[fx.Node, str]) -> None:
        self.root, self.output_names = root, output_names
        self.ops: list[Op] = []
        self.convs: dict[str, FoldedConv] = {}
        self.tensors: dict[fx.Node, str] = {}

    def visit(self, node: fx.Node) -> None:
        if node in self.tensors or node.op == "output":
            return
        module = self._module(node)
        if node.op == "placeholder":
            self.tensors[node] = INPUT
        elif isinstance(module, nn.Identity):
            self.tensors[node] = self.tensors[node.all_input_nodes[0]]
        elif type(module) is nn.Conv2d and module.padding_mode == "zeros":
            self._add_conv(node, module)
        elif isinstance(module, nn.MaxPool2d) and module.dilation == 1 and not module.ceil_mode:
            window = {key: getattr(module, key) for key in ("kernel_size", "stride", "padding")}
            self._add("maxpool", node, node.all_input_nodes, **window)
        elif isinstance(module, nn.Upsample) and module.mode == "nearest" and module.scale_factor:
            self._add("resize", node, node.all_input_nodes, scale_factor=module.scale_factor)
        elif node.target is operator.add and len(node.all_input_nodes) == 2:
            self._add("add", node, node.all_input_nodes)
        elif node.target is torch.cat and _argument(node, 1, "dim") == 1:
            self._add("concat", node, _argument(node, 0, "tensors"))
        elif node.target == "chunk" and _argument(node, 2, "dim") == 1:
            self._add_split(node)
        else:
            what = (
                type(module).__name__ if module else getattr(node.target, "__name__", node.target)
            )
            raise RkqatError(f"There is no quantization rule for {what} in {_scope(node)}.")

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self.root.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _add(self, kind: Kind, node: fx.Node, inputs: Sequence[fx.Node], **attributes: Any) -> None:
        name = unique_name(f"{_scope(node)}.{kind}", self.ops)
        self.tensors[node] = self.output_names.get(node, name)
        names = tuple(self.tensors[each] for each in inputs)
        self.ops.append(Op(name, kind, names, (self.tensors[node],), attributes))

    def _add_split(self, node: fx.Node) -> None:
        name = unique_name(f"{_scope(node)}.split", self.ops)
        parts = tuple(f"{name}.{part}" for part in range(_argument(node, 1, "chunks")))
        self.tensors.update({user: parts[_argument(user, 1, "index")] for user in node.users})
        self.ops.append(Op(name, "split", (self.tensors[node.all_input_nodes[0]],), parts))

    def _add_conv(self, node: fx.Node, conv: nn.Conv2d) -> None:
        last, norm, activation = node, None, None
        while len(last.users) == 1 and activation is None:
            user = next(iter(last.users))
            module = self._module(user)
            if isinstance(module, nn.BatchNorm2d) and norm is None:
                norm = module
            elif user.target is torch.sigmoid:
                activation = "sigmoid"
            elif module is not None and type(module) in ACTIVATION_MODULES:
                activation = ACTIVATION_MODULES[type(module)]
            elif not isinstance(module, nn.Identity):
                break
            last = user
            self.tensors[last] = ""  # visited, and read by nothing but this convolution
        name = unique_name(str(node.target).removesuffix(".conv"), self.ops)
        self.tensors[last] = self.output_names.get(last, name)
        source = self.tensors[node.all_input_nodes[0]]
        self.ops.append(
            Op(name, "conv", (source,), (self.tensors[last],), {"activation": activation})
        )
        self.convs[name] = FoldedConv(conv, norm)


def _argument(node: fx.Node, position: int, keyword: str) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(keyword)


def _scope(node: fx.Node) -> str:
    """The path of the innermost module whose code made the node."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][0] if stack else "the model"
