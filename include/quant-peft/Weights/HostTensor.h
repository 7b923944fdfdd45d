//===- HostTensor.h - Tensor data in the compiler ---------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_WEIGHTS_HOSTTENSOR_H
#define QUANT_PEFT_WEIGHTS_HOSTTENSOR_H

#include "quant-peft/Support/File.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinTypes.h"

#include <cstring>
#include <memory>

namespace mlir::quant_peft {

/// Converts between `float` and the stored form of f16, bf16, f32 or f64.
class FloatCodec {
public:
  explicit FloatCodec(Type type);

  float load(const char *address) const;
  void load(const char *first, MutableArrayRef<float> values) const;
  void store(char *address, float value) const;
  /// The nearest value of the type.
  float round(float value) const;

private:
  enum class Kind : uint8_t { F16, BF16, F32, F64 } kind;
};

/// Row-major elements, laid out as in a buffer of the plan. Copies share their
/// data.
class HostTensor {
public:
  /// Filled with zeros.
  explicit HostTensor(RankedTensorType type);
  /// A view of bytes that someone else keeps alive.
  HostTensor(RankedTensorType type, qpf::Bytes bytes);

  RankedTensorType getType() const { return type; }
  ArrayRef<int64_t> getShape() const { return type.getShape(); }
  int64_t getNumElements() const { return type.getNumElements(); }
  qpf::Bytes getBytes() const {
    return {data, static_cast<size_t>(getNumElements() * elementBytes)};
  }

  const char *at(int64_t index) const { return data + index * elementBytes; }
  /// Only for a tensor that was created filled with zeros.
  char *mutableAt(int64_t index) {
    return storage.get() + index * elementBytes;
  }

  /// An element of any type. An integer has its sign, and a true boolean is -1.
  double loadNumber(int64_t index) const;
  void storeNumber(int64_t index, double value);

  HostTensor reshape(ArrayRef<int64_t> shape) const;
  HostTensor transpose(ArrayRef<int64_t> permutation) const;
  HostTensor slice(ArrayRef<int64_t> offsets, ArrayRef<int64_t> shape,
                   ArrayRef<int64_t> steps) const;
  /// Repeats the axes of extent 1.
  HostTensor broadcast(ArrayRef<int64_t> shape) const;
  /// Between float types.
  HostTensor convert(Type elementType) const;
  /// With the sign of each narrow integer in the rest of its byte, as in a
  /// result. Constants and unsigned weights do not have it there.
  HostTensor signExtend() const;

  DenseElementsAttr toAttribute() const;

private:
  HostTensor gather(int64_t start, ArrayRef<int64_t> shape,
                    ArrayRef<int64_t> strides) const;

  RankedTensorType type;
  int64_t elementBytes;
  /// For floats, and for the others.
  std::optional<FloatCodec> codec =
      type.getElementType().isFloat()
          ? std::optional(FloatCodec(type.getElementType()))
          : std::nullopt;
  unsigned integerBits =
      type.getElementType().isIndex() ? 64 : type.getElementTypeBitWidth();
  std::shared_ptr<char> storage;
  const char *data;
};

inline float FloatCodec::load(const char *address) const {
  auto read = [&]<typename T>(T value) {
    std::memcpy(&value, address, sizeof(T));
    return value;
  };
  switch (kind) {
  case Kind::F16:
    return static_cast<float>(read(_Float16()));
  case Kind::BF16:
    return llvm::bit_cast<float>(uint32_t(read(uint16_t())) << 16);
  case Kind::F32:
    return read(float());
  case Kind::F64:
    return static_cast<float>(read(double()));
  }
  llvm_unreachable("unknown float kind");
}

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_WEIGHTS_HOSTTENSOR_H
