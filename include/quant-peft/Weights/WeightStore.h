//===- WeightStore.h - Named tensors on disk --------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_WEIGHTS_WEIGHTSTORE_H
#define QUANT_PEFT_WEIGHTS_WEIGHTSTORE_H

#include "quant-peft/Support/Safetensors.h"
#include "quant-peft/Weights/HostTensor.h"
#include "quant-peft/Weights/StoredCodes.h"

#include "mlir/IR/BuiltinTypes.h"
#include "llvm/ADT/StringMap.h"

namespace mlir::quant_peft {

/// How a tensor of this type is stored in files and passed to the runtime. The
/// dtype is empty if there is none for it.
qpf::TensorSpec getTensorSpec(RankedTensorType type, bool isUnsigned = false);

/// The tensors of one or more safetensors files, mapped and not yet read.
class WeightStore {
public:
  static FailureOr<WeightStore> open(ArrayRef<std::string> paths,
                                     Location location);

  bool empty() const { return tensors.empty(); }

  /// The tensor with exactly this name, or null. A joined one has no bytes.
  const qpf::TensorData *find(StringRef name) const {
    return tensors.lookup(name);
  }

  /// The tensor of this name, if it is not stored as it is read: codes or
  /// scales that are packed in their file, or floats that are joined from
  /// parts.
  std::optional<HostTensor> unpack(StringRef name) const;

  /// Identifies the values of a tensor that find() gives.
  std::string digest(StringRef name) const;

  /// Whether there is anything but the codes of constants.
  bool hasNamedWeights() const;
  bool hasCodes() const { return !codes.empty(); }
  /// The entries for a weight, as StoredCodes::nameWeight() calls it.
  ArrayRef<StoredCodes> findCodes(StringRef weight) const;
  /// For a weight that the files have only as codes, an entry that covers all
  /// of it. Otherwise null.
  const StoredCodes *findSubstitute(StringRef weight) const;

  /// The stored name that an argument's name stands for: itself, with or
  /// without its first component, under `/` or `.` as the separator.
  std::optional<StringRef> resolve(StringRef argumentName) const;

private:
  /// Other tensors on end, such as the experts of a layer.
  struct Joined {
    qpf::TensorData whole;
    RankedTensorType type;
    std::vector<qpf::Bytes> parts;
  };

  LogicalResult addJoined(StringRef name, StringRef description,
                          Location location);
  void insertJoined(StringRef name, Joined tensor);
  /// An entry for a whole stack, if `first` is that of its first matrix.
  std::optional<StoredCodes> stackSlices(const StoredCodes &first);

  std::vector<qpf::SafetensorsFile> files;
  llvm::StringMap<Joined> joined;
  llvm::StringMap<const qpf::TensorData *> tensors;
  llvm::StringMap<std::vector<StoredCodes>> codes;
  /// The entries of packed tensors, by the tensor's name.
  llvm::StringMap<StoredCodes> packed;
  /// Stored names, by their spelling with `/` for every `.`.
  llvm::StringMap<StringRef> respelled;
};

} // namespace mlir::quant_peft

#endif // QUANT_PEFT_WEIGHTS_WEIGHTSTORE_H
