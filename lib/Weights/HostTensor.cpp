//===- HostTensor.cpp - Tensor data in the compiler -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Weights/HostTensor.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "llvm/Support/MemAlloc.h"
#include "llvm/Support/Parallel.h"

using namespace mlir;
using namespace mlir::quant_peft;

FloatCodec::FloatCodec(Type type)
    : kind(type.isF16()    ? Kind::F16
           : type.isBF16() ? Kind::BF16
           : type.isF32()  ? Kind::F32
                           : Kind::F64) {}

/// With the kind as a constant, each loop can be vectorized.
void FloatCodec::load(const char *first, MutableArrayRef<float> values) const {
  auto loadAll = [&](Kind known, size_t size) {
    FloatCodec codec = *this;
    codec.kind = known;
    for (size_t index = 0; index < values.size(); ++index)
      values[index] = codec.load(first + index * size);
  };
  switch (kind) {
  case Kind::F16:
    return loadAll(Kind::F16, 2);
  case Kind::BF16:
    return loadAll(Kind::BF16, 2);
  case Kind::F32:
    return loadAll(Kind::F32, 4);
  case Kind::F64:
    return loadAll(Kind::F64, 8);
  }
}

float FloatCodec::round(float value) const {
  using qpf::ScaleType;
  return qpf::HostFloat(value)
      .roundTo(kind == Kind::F16    ? ScaleType::F16
               : kind == Kind::BF16 ? ScaleType::BF16
                                    : ScaleType::F32)
      .value;
}

void FloatCodec::store(char *address, float value) const {
  auto write = [&](auto stored) {
    std::memcpy(address, &stored, sizeof(stored));
  };
  switch (kind) {
  case Kind::F16:
    return write(static_cast<_Float16>(value));
  case Kind::BF16:
    return write(
        static_cast<uint16_t>(llvm::bit_cast<uint32_t>(round(value)) >> 16));
  case Kind::F32:
    return write(value);
  case Kind::F64:
    return write(static_cast<double>(value));
  }
}

HostTensor::HostTensor(RankedTensorType type)
    : type(type), elementBytes(exec::getElementBytes(type.getElementType())),
      storage(static_cast<char *>(
                  llvm::safe_calloc(type.getNumElements(), elementBytes)),
              std::free),
      data(storage.get()) {}

HostTensor::HostTensor(RankedTensorType type, qpf::Bytes bytes)
    : type(type), elementBytes(exec::getElementBytes(type.getElementType())),
      data(bytes.data()) {}

HostTensor HostTensor::reshape(ArrayRef<int64_t> shape) const {
  HostTensor result = *this;
  result.type = type.clone(shape);
  return result;
}

/// Copies a matrix whose rows start at `starts` and whose columns are `step`
/// elements apart. Going down the columns keeps a transpose within the cache.
template <typename Element>
static void copyRows(char *target, const char *source, ArrayRef<int64_t> starts,
                     int64_t length, int64_t step) {
  constexpr int64_t size = sizeof(Element), band = 64;
  for (int64_t first = 0; first < length; first += band)
    for (auto [row, start] : llvm::enumerate(starts))
      for (int64_t i = first, end = std::min(first + band, length); i < end;
           ++i)
        std::memcpy(target + (row * length + i) * size,
                    source + (start + i * step) * size, size);
}

HostTensor HostTensor::gather(int64_t start, ArrayRef<int64_t> shape,
                              ArrayRef<int64_t> strides) const {
  if (shape.empty())
    return *this;
  HostTensor result(type.clone(shape));
  if (result.getNumElements() == 0)
    return result;
  constexpr int64_t rowsPerTask = 32;
  int64_t length = shape.back(), rows = result.getNumElements() / length;
  auto copy = elementBytes == 1   ? copyRows<int8_t>
              : elementBytes == 2 ? copyRows<int16_t>
              : elementBytes == 4 ? copyRows<int32_t>
                                  : copyRows<int64_t>;
  llvm::parallelFor(0, llvm::divideCeil(rows, rowsPerTask), [&](int64_t task) {
    int64_t first = task * rowsPerTask;
    SmallVector<int64_t, rowsPerTask> starts;
    for (int64_t row : llvm::seq(first, std::min(first + rowsPerTask, rows))) {
      int64_t &offset = starts.emplace_back(start);
      for (size_t axis = shape.size() - 1; axis-- > 0; row /= shape[axis])
        offset += row % shape[axis] * strides[axis];
    }
    copy(result.mutableAt(first * length), data, starts, length,
         strides.back());
  });
  return result;
}

HostTensor HostTensor::transpose(ArrayRef<int64_t> permutation) const {
  if (isIdentityPermutation(permutation))
    return *this;
  return gather(0, applyPermutation(getShape(), permutation),
                applyPermutation(computeStrides(getShape()), permutation));
}

HostTensor HostTensor::slice(ArrayRef<int64_t> offsets, ArrayRef<int64_t> shape,
                             ArrayRef<int64_t> steps) const {
  SmallVector<int64_t> strides = computeStrides(getShape());
  return gather(linearize(offsets, strides), shape,
                computeElementwiseMul(strides, steps));
}

HostTensor HostTensor::broadcast(ArrayRef<int64_t> shape) const {
  if (shape == getShape())
    return *this;
  SmallVector<int64_t> strides = computeStrides(getShape());
  for (auto [stride, extent] : llvm::zip(strides, getShape()))
    if (extent == 1)
      stride = 0;
  return gather(0, shape, strides);
}

HostTensor HostTensor::convert(Type elementType) const {
  if (elementType == type.getElementType())
    return *this;
  HostTensor result(getType().clone(elementType));
  FloatCodec from(type.getElementType()), to(elementType);
  for (int64_t index : llvm::seq(getNumElements()))
    to.store(result.mutableAt(index), from.load(at(index)));
  return result;
}

HostTensor HostTensor::signExtend() const {
  unsigned bits = getNarrowWidth(type.getElementType());
  if (!bits)
    return *this;
  HostTensor extended(type);
  llvm::transform(getBytes(), extended.mutableAt(0), [&](uint8_t byte) {
    return static_cast<char>(llvm::SignExtend32(byte, bits));
  });
  return extended;
}

DenseElementsAttr HostTensor::toAttribute() const {
  qpf::Bytes bytes = getBytes();
  auto narrow = dyn_cast<IntegerType>(type.getElementType());
  if (!narrow || narrow.getWidth() >= 8)
    return DenseElementsAttr::getFromRawBuffer(type,
                                               {bytes.data(), bytes.size()});
  return DenseElementsAttr::get(
      type, llvm::map_to_vector(bytes, [&](char byte) {
        return APInt(8, static_cast<uint8_t>(byte)).trunc(narrow.getWidth());
      }));
}

double HostTensor::loadNumber(int64_t index) const {
  if (codec)
    return codec->load(at(index));
  uint64_t bits = 0;
  std::memcpy(&bits, at(index), elementBytes);
  return llvm::SignExtend64(bits, integerBits);
}

void HostTensor::storeNumber(int64_t index, double value) {
  if (codec)
    return codec->store(mutableAt(index), value);
  auto bits = static_cast<int64_t>(integerBits == 1 ? -value : value);
  std::memcpy(mutableAt(index), &bits, elementBytes);
}
