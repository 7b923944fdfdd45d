//===- Result.h - A value or an error message -------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// The runtime links no LLVM library, so the code that it shares with the
// compiler cannot use llvm::Expected.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_SUPPORT_RESULT_H
#define QUANT_PEFT_SUPPORT_RESULT_H

#include <sstream>
#include <string>
#include <utility>
#include <variant>

namespace qpf {

struct Failure {
  std::string message;
};

/// Builds a Failure by streaming `parts` one after another.
template <typename... Parts>
Failure fail(const Parts &...parts) {
  std::ostringstream message;
  (message << ... << parts);
  return {message.str()};
}

template <typename T>
class [[nodiscard]] Result {
public:
  Result(T value) : state(std::move(value)) {}
  Result(Failure failure) : state(std::move(failure)) {}

  explicit operator bool() const { return state.index() == 0; }
  T &operator*() { return *std::get_if<T>(&state); }
  T *operator->() { return std::get_if<T>(&state); }
  const Failure &getFailure() const { return *std::get_if<Failure>(&state); }
  const std::string &getMessage() const { return getFailure().message; }

private:
  std::variant<T, Failure> state;
};

using Status = Result<std::monostate>;
inline Status ok() { return std::monostate(); }

/// Returns from the enclosing function if `status` is a failure.
#define QPF_TRY(...)                                                           \
  do {                                                                         \
    if (const ::qpf::Status &qpfStatus = (__VA_ARGS__); !qpfStatus)            \
      return qpfStatus.getFailure();                                           \
  } while (false)

} // namespace qpf

#endif // QUANT_PEFT_SUPPORT_RESULT_H
