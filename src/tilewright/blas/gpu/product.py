"""One product on a GPU. Operands that are not there yet are copied over and back."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from tilewright.backends.cpu.matmul.recipe import deepest_exact
from tilewright.backends.devices import is_tensor
from tilewright.backends.gpu import gemm, library
from tilewright.backends.gpu.device import download, type_name
from tilewright.backends.gpu.encoding import Matrix
from tilewright.backends.gpu.executable import may_overlap
from tilewright.backends.gpu.launch import Launch
from tilewright.backends.gpu.recording import Recorder
from tilewright.backends.listening import Call, listener
from tilewright.blas import foreign, heard, kernels, rules
from tilewright.blas.gpu.operands import check_precision, is_resident, moved, operand
from tilewright.blas.gpu.packed import DeviceMatrix
from tilewright.errors import InputError, ShapeError
from tilewright.formats.int8 import MAX_DEPTH
from tilewright.ir.types import Type

MAX_SIZE = 2**31 - 2**10  # along one axis; offsets have 64 bits
MAX_GROUPS = 4096  # whose sizes a program holds in registers


def mark_written(tensor: torch.Tensor) -> torch.Tensor:
    """As PyTorch's own operations do, so that autograd notices."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    return tensor


class Product:
    """One product's operands, checked and on the device."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        operand_names: tuple[str, str],
        a: Any,
        b: Any,
        precision: str | None = None,
        activation: kernels.ActivationChoice = None,
    ) -> None:
        check_precision(name, precision)
        gpu, self._recorder = recorder.device, recorder
        self.gpu, self.name, self.activation = gpu, name, kernels.traced(activation)
        self._given, (left, right) = (a, b), (f"{name}: {each}" for each in operand_names)
        self.a = operand(gpu, left, a)
        self.b = b if isinstance(b, DeviceMatrix) else operand(gpu, right, b)
        self.types = type_name(self.a), type_name(self.b)
        self.result_type = rules.result_type(*self.types)
        self.is_exact = self.result_type == "int32"
        self.precision = None if self.is_exact else precision
        if isinstance(b, DeviceMatrix):
            if self.precision not in (None, b.precision):
                raise InputError(
                    f"{name}: precision is {precision!r}, but b was packed with {b.precision!r}"
                )
            self.precision = b.precision
        if self.is_exact:
            rules.check_exact(name, self.activation in (None, kernels.traced("relu")))
        if self.precision == "int8" and self.a.shape[-1:] > (MAX_DEPTH,):
            raise ShapeError(f"{name}: in int8 on a GPU, K is at most {MAX_DEPTH:,}")

    def matmul(self, out: Any, bias: Any, alpha: float = 1.0, beta: float = 0.0) -> Any:
        a, b = self.a, self.b
        shape = rules.result_shape(self.name, tuple(a.shape), tuple(b.shape))
        bias = self._bias(bias, shape)
        a, b = a if a.ndim > 1 else a[None], b if len(b.shape) > 1 else b[:, None]  # type: ignore[index]
        (depth, columns), batch = b.shape[-2:], b.shape[:-2]
        if math.prod(batch) == 1:  # a stack of matrices against one is one tall matrix
            flat = 1, math.prod(a.shape[:-1]), columns
            a = a.reshape(*flat[:2], depth)
        else:
            batch = torch.broadcast_shapes(a.shape[:-2], batch)
            flat = math.prod(batch), a.shape[-2], columns
            a = a.expand(*batch, -1, -1).reshape(*flat[:2], depth)
        bias = None if bias is None else bias.expand(shape).reshape(flat)
        with self._result(out, shape, flat, bias, keeps=beta != 0) as (result, target):
            if isinstance(b, DeviceMatrix) and b.sparse is not None:
                target.copy_(self._sparse(a[0], b, alpha, beta, target))
                alpha, beta = 0.0, 1.0
            if alpha == 0 or depth == 0:  # as in BLAS, the product is then left out
                a, alpha, self.precision = a[..., :0], 1.0, None
                weights = Matrix.of(a.new_empty((1, columns, 0)))
            else:
                weights = self._weights(b, batch)
            self._run(a, weights, target, bias, alpha=alpha, beta=beta)
        return self._returned(result, out)

    def grouped(self, out: Any, bias: Any, group_sizes: Any) -> Any:
        x, weights = self.a, self.b
        shape = rules.grouped_shape(tuple(x.shape), tuple(weights.shape))
        (groups, _, columns), is_masked = weights.shape, x.ndim == 3
        if groups > MAX_GROUPS:
            raise ShapeError(f"{self.name}: a GPU takes at most {MAX_GROUPS} groups, not {groups}")
        sizes = self._group_sizes(group_sizes, groups, x.shape[-2], is_masked)
        flat = (groups, *shape[-2:])
        bias = self._bias(bias, (groups, columns))
        bias = None if bias is None else bias.expand(groups, columns)[:, None].expand(flat)
        viewed = shape if is_masked else (1, *shape)
        with self._result(out, shape, viewed, bias, keeps=is_masked) as (result, target):
            x, matrix = x if is_masked else x[None], self._weights(weights, (groups,))
            self._run(x, matrix, target.expand(flat), bias, sizes, is_masked)
        return self._returned(result, out)

    def _group_sizes(self, sizes: Any, groups: int, rows: int, is_masked: bool) -> torch.Tensor:
        """Those on the device stay there. If they are wrong, the kernel gives NaN."""
        where = f"{self.name}: group_sizes"
        if is_resident(self.gpu, sizes) and groups and not self.is_exact:
            if sizes.shape != (groups,) or sizes.dtype not in (torch.int32, torch.int64):
                raise ShapeError(f"{where} must be {groups} integers, not {sizes!r:.60}")
            return torch.as_tensor(sizes).contiguous()
        sizes = foreign.to_numpy(where, sizes.cpu() if is_tensor(sizes) else sizes)
        return self.gpu.upload(
            np.array(rules.group_sizes(sizes, groups, rows, is_masked), np.int64)
        )

    def _bias(self, bias: Any, shape: rules.Shape) -> torch.Tensor | None:
        if bias is not None:
            bias = moved(self.gpu, f"{self.name}: bias", bias)
            rules.check_bias(self.name, tuple(bias.shape), type_name(bias), shape, self.result_type)
        if self.is_exact:
            addend = 0 if bias is None else rules.magnitude(download(bias))
            if (depth := self.a.shape[-1]) > deepest_exact(*self.types, addend):
                raise rules.too_deep(self.name, depth, self.types, addend, can_widen=False)
        return bias  # type: ignore[no-any-return]

    def _weights(self, b: torch.Tensor | DeviceMatrix, batch: tuple[int, ...]) -> Matrix:
        """As one group, or as one for each of the batch."""
        own = b.shape[:-2]
        if isinstance(b, DeviceMatrix):
            assert b.matrix
            matrix = b.matrix
        else:
            stack, recorder = b.reshape(math.prod(own), *b.shape[-2:]), self._recorder
            place = self.gpu.target, recorder.allocate
            matrix, launches = library.encode_weights(stack, self.precision, *place)
            recorder.run(launches)
        if math.prod(own) in (1, math.prod(batch)):
            return matrix

        def repeated(part: torch.Tensor) -> Any:
            return part.unflatten(0, own).expand(*batch, -1, -1).flatten(0, -3)

        scales = None if matrix.scales is None else repeated(matrix.scales)
        return Matrix.of(repeated(matrix.values), scales, matrix.is_float8)

    def _sparse(self, a: torch.Tensor, b: DeviceMatrix, alpha: float, beta: float, c: Any) -> Any:
        if type_name(a) != b.dtype or (alpha, beta) != (1, 0):
            raise InputError(
                f"{self.name}: only matmul takes a 2:4 sparse b, with an a of {b.dtype}"
            )
        if not len(a):
            return c
        rows = a.contiguous()
        heard_as: AbstractContextManager[Any] = nullcontext()
        if hearing := listener.get():
            left, result = (Type(tuple(each.shape), type_name(a)) for each in (a, c[0]))
            stored = Type((b.nbytes,), "uint8")
            plan = heard.stand_in(left, stored, result, left.dtype, sparse=(a.shape[-1], 0.5))
            heard_as = hearing.on_gpu(Call.of(plan, {}, {}), None, self.gpu)
        with heard_as:
            return torch.nn.functional.linear(rows, b.sparse)

    def _run(
        self, a: torch.Tensor, b: Matrix, out: torch.Tensor, bias: Any, *groups: Any, **factors: Any
    ) -> None:
        if not out.numel():
            return
        if max(*out.shape, a.shape[-1]) > MAX_SIZE:
            raise ShapeError(f"{self.name}: on a GPU, M, N and K are at most {MAX_SIZE:,}")
        target = self.gpu.target
        product, launches = library.prepare(
            a, b, out, self.precision, target, self._recorder.allocate, *groups
        )
        launches.append(library.launch(product, target, out, bias, self.activation, **factors))
        with self._heard(a, product, out, launches):
            self._recorder.run(launches)

    def _heard(
        self, a: torch.Tensor, product: gemm.Product, out: torch.Tensor, launches: list[Launch]
    ) -> AbstractContextManager[Any]:
        """Tells any profiler. How much a grouped product does is known only on the device."""
        if not (hearing := listener.get()) or not a.numel():
            return nullcontext()
        b, rows = product.bs[0].values, out.shape[1] * (1 if product.is_ragged else len(out))
        plan = heard.stand_in(
            Type(tuple(a.shape), type_name(a)),
            Type(tuple(b.mT.shape), "uint8" if product.bs[0].is_float8 else type_name(b)),
            Type((rows, out.shape[2]), type_name(out)),
            product.kind,
            is_estimate=product.group_sizes is not None,
        )
        names = [(0, each.kernel.__name__) for each in launches if all(each.grid)]
        return hearing.on_gpu(Call.of(plan, {}, {}), names, self.gpu)

    @contextmanager
    def _result(
        self, out: Any, shape: rules.Shape, flat: rules.Shape, bias: Any, keeps: bool
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The result, and memory of the shape `flat` that overlaps nothing and then fills it."""
        where = f"{self.name}: {'c' if self.name == 'gemm' else 'out'}"
        with self.gpu.active():
            if out is None:
                result = self._recorder.allocate(shape, self.result_type, is_zeroed=keeps)
                yield result, result.view(flat)
                return
            if not is_resident(self.gpu, out):
                foreign.writable(where, out)
            result = moved(self.gpu, where, out)
            rules.check_out(where, tuple(result.shape), type_name(result), shape, self.result_type)
            if any(
                size > 1 and not step for size, step in zip(shape, result.stride(), strict=True)
            ):
                raise InputError(f"{where} is broadcast, so its elements share memory")
            target = result.reshape(flat)
            if any(is_tensor(x) and may_overlap(target, x) for x in (self.a, self.b, bias)):  # type: ignore[arg-type]
                target = target.clone()
            yield result, target
            if target.data_ptr() != result.data_ptr():
                result.copy_(target.view(shape))
            mark_written(result)

    def _returned(self, result: torch.Tensor, out: Any) -> Any:
        if out is None:
            stays = is_resident(self.gpu, self._given[0])
            return result if stays else foreign.like(download(result), *self._given)
        if not is_resident(self.gpu, out):
            foreign.writable("out", out)[...] = download(result)
        return out
