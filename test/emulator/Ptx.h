//===- Ptx.h - PTX, parsed --------------------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TEST_EMULATOR_PTX_H
#define QUANT_PEFT_TEST_EMULATOR_PTX_H

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace emulator {

/// What a kernel must not do, or what the emulator does not know.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Registers that every thread starts with. The first is always 0.
enum : uint32_t {
  ZeroRegister,
  ThreadRegister,
  BlockRegister,
  CarryRegister,
  SinkRegister,
  NumFixedRegisters
};

/// Where dynamic shared memory starts, as on Hopper.
inline constexpr uint64_t sharedBase = 1024;

/// A register plus a number, which also covers symbols and addresses.
struct Operand {
  uint32_t reg = ZeroRegister;
  uint64_t offset = 0;
};

struct Statement {
  /// `ld.global.u32` has three words.
  std::vector<std::string> words;
  /// Each is one operand, or those in a pair of braces or brackets.
  std::vector<std::vector<Operand>> operands;
  /// The statement is skipped if this is false or, when negated, true.
  Operand guard = {ZeroRegister, 1};
  bool guardIsNegated = false;
  std::string text;

  bool has(std::string_view word) const;
};

struct Kernel {
  std::string name;
  /// The offset and size of each.
  std::vector<std::pair<size_t, size_t>> parameters;
  size_t numRegisters = NumFixedRegisters, localBytes = 0, maxThreads = 1024,
         clusterSize = 1;
  /// A label stands for the number of its statement.
  std::vector<Statement> statements;

  size_t countParameterBytes() const {
    return parameters.empty()
               ? 0
               : parameters.back().first + parameters.back().second;
  }
};

struct Program {
  std::string target;
  std::map<std::string, Kernel> kernels;
};

/// `place` puts the bytes of a global variable in device memory.
Program parse(std::string_view ptx,
              uint64_t (*place)(const std::vector<uint8_t> &));

} // namespace emulator

#endif // QUANT_PEFT_TEST_EMULATOR_PTX_H
