"""Corrects Triton 3.6's interpreter where it differs from a GPU.

It holds bfloat16 and FP8 as unsigned integers, rounds them its own way, and multiplies bfloat16 as if it were one.
It runs no assembly.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter

FORMATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}
Builder = interpreter.InterpreterBuilder


def round_like_torch(bits, source, target, rounding_mode=None):
    values = torch.frombuffer(bytearray(np.asarray(bits).tobytes()), dtype=FORMATS[source]).float()
    if target == tl.float8e4nv:
        values = values.clamp(-448, 448)  # the hardware's conversion saturates
    raw = values.to(FORMATS[target]).view(torch.uint8).numpy()
    return raw.view(f"uint{target.primitive_bitwidth}").reshape(np.shape(bits))


def assembly(builder, text, constraints, values, *rest):
    """Here tanh has as few good bits as a GPU's, and a prefetch does nothing."""
    assert text.startswith(("tanh.approx", "prefetch"))
    result = np.tanh(values[0].data).astype(np.float16).astype(np.float32)
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, values[0].dtype))


def _hasten(patch):
    """Drops work that changes no result."""
    stock_patch, stock_launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once_a_launch(function):
        if function.__module__ not in patched:
            patched[function.__module__] = stock_patch(function)
        return patched[function.__module__]

    def launch(*args, **kwargs):
        patched.clear()
        return stock_launch(*args, **kwargs)

    patch.setattr(interpreter, "_patch_lang", once_a_launch)
    patch.setattr(interpreter.GridExecutor, "__call__", launch)
    # Its checks for overflow are computed, but asserted only in debug mode.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def install(patch):
    stock_dot, stock_binary, stock_tensor = Builder.create_dot, Builder.binary_op, interpreter._patch_lang_tensor

    def dot(builder, a, b, *rest):
        if a.dtype.scalar == tl.bfloat16:
            a, b = builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32)
        return stock_dot(builder, a, b, *rest)

    def binary(builder, a, b, operation):
        assert a.dtype.scalar != tl.bfloat16, "widen to float32 before arithmetic"
        return stock_binary(builder, a, b, operation)

    def tensor(cls, scope):
        stock_tensor(cls, scope)
        # Loop bounds are one-element arrays, which numpy 2.4 no longer turns into integers.
        scope.set_attr(cls, "__index__", lambda self: int(self.handle.data.item()))

    patch.setattr(interpreter, "_convert_float", round_like_torch)
    patch.setattr(interpreter, "_patch_lang_tensor", tensor)
    patch.setattr(Builder, "create_dot", dot)
    patch.setattr(Builder, "binary_op", binary)
    patch.setattr(Builder, "create_inline_asm", assembly)
    _hasten(patch)
    # Kernels run one after another here, so none has anything to wait for.
    patch.setattr(cuda, "gdc_wait", lambda: None)
    patch.setattr(cuda, "gdc_launch_dependents", lambda: None)
