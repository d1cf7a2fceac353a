// FFI handlers for the tests. All but the last read their shapes from their buffers.
#include <cmath>
#include <complex>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

// Normalizes along the last dimension, so splitting that would give other numbers.
ffi::Error Norm(Floats x, Floats scale, ffi::Result<Floats> y) {
  const size_t width = x.dimensions().back();
  for (size_t row = 0; row < x.element_count(); row += width) {
    const float* in = x.typed_data() + row;
    float squares = 0;
    for (size_t i = 0; i < width; ++i) squares += in[i] * in[i];
    for (size_t i = 0; i < width; ++i) {
      y->typed_data()[row + i] = in[i] * scale.typed_data()[i] / std::sqrt(squares / width);
    }
  }
  return ffi::Error::Success();
}

// Returns twice its operand, and the sum of its rows.
ffi::Error Totals(Floats x, ffi::Result<Floats> twice, ffi::Result<Floats> total) {
  const size_t width = x.dimensions().back();
  for (size_t i = 0; i < width; ++i) total->typed_data()[i] = 0;
  for (size_t i = 0; i < x.element_count(); ++i) {
    twice->typed_data()[i] = 2 * x.typed_data()[i];
    total->typed_data()[i % width] += x.typed_data()[i];
  }
  return ffi::Error::Success();
}

template <typename T>
void AddRows(const void* operand, void* result, size_t elements, size_t width) {
  T* total = static_cast<T*>(result);
  for (size_t i = 0; i < width; ++i) total[i] = T();
  for (size_t i = 0; i < elements; ++i) total[i % width] += static_cast<const T*>(operand)[i];
}

// The sum of the rows, in several types.
ffi::Error Sum(ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> total) {
  const ffi::DataType type = x.element_type();
  const auto add = type == ffi::C64    ? AddRows<std::complex<float>>
                   : type == ffi::PRED ? AddRows<bool>
                   : type == ffi::U8   ? AddRows<uint8_t>
                                       : AddRows<int32_t>;
  add(x.untyped_data(), total->untyped_data(), x.element_count(), total->element_count());
  return ffi::Error::Success();
}

// What jax.nn.scaled_matmul computes, but on f32.
ffi::Error ScaledDot(Floats lhs, Floats rhs, Floats lhs_scales, Floats rhs_scales,
                     ffi::Result<Floats> out) {
  const size_t m = lhs.dimensions()[1], n = rhs.dimensions()[1], k = lhs.dimensions()[2];
  const size_t block = k / lhs_scales.dimensions()[2];
  for (size_t i = 0; i < out->element_count(); ++i) {
    size_t left = i / n * k, right = (i / (m * n) * n + i % n) * k;
    float total = 0;
    for (size_t j = 0; j < k; ++j, ++left, ++right) {
      total += lhs.typed_data()[left] * lhs_scales.typed_data()[left / block] *
               rhs.typed_data()[right] * rhs_scales.typed_data()[right / block];
    }
    out->typed_data()[i] = total;
  }
  return ffi::Error::Success();
}

// Multiplies by `factor`. It trusts the sizes in its attributes, and fails where it would overrun.
ffi::Error Scale(Floats x, int64_t rows, ffi::Span<const int32_t> shape, ffi::Dictionary config,
                 int64_t factor, ffi::Result<Floats> y) {
  const auto dims = x.dimensions();
  if (rows * dims.back() != x.element_count() || *config.get<int64_t>("batch") != dims.front() ||
      !std::equal(shape.begin(), shape.end(), dims.begin(), dims.end())) {
    return ffi::Error::InvalidArgument("The attributes have other sizes than the buffers.");
  }
  for (int64_t i = 0; i < rows * dims.back(); ++i) y->typed_data()[i] = factor * x.typed_data()[i];
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    scaled_dot, ScaledDot,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sum, Sum, ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(scale, Scale,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Attr<int64_t>("rows")
                                  .Attr<ffi::Span<const int32_t>>("shape")
                                  .Attr<ffi::Dictionary>("config")
                                  .Attr<int64_t>("factor")
                                  .Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(norm, Norm, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(totals, Totals,
                              ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Ret<Floats>());
