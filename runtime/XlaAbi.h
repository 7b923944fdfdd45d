//===- XlaAbi.h - The part of XLA's FFI that we use -------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// XLA keeps these layouts stable, and checks the version that a handler states.
// Declaring them here lets the runtime build without jaxlib.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_XLAABI_H
#define QUANT_PEFT_RUNTIME_XLAABI_H

#include <cstddef>
#include <cstdint>

namespace qpf::runtime::xla {

inline constexpr int majorVersion = 0, minorVersion = 3;
inline constexpr int metadataQuery = 1, scalarAttribute = 3, int64Type = 5,
                     invalidArgument = 3;

/// Asks the handler to describe itself, when its type is `metadataQuery`.
struct Extension {
  size_t size;
  int type;
  Extension *next;
  struct Metadata *metadata;
};

struct Header {
  size_t size;
  Extension *extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct NewError {
  Header header;
  const char *message;
  int code;
};

struct StreamQuery {
  Header header;
  void *context, *stream;
};
struct Api {
  Header header;
  Version version;
  const void *internal;
  void *(*createError)(NewError *);
  void *getMessage, *destroyError, *registerHandler;
  /// Returns an error, or null.
  void *(*getStream)(StreamQuery *);
};

struct Buffer {
  Header header;
  int type;
  void *data;
  int64_t rank;
  int64_t *shape;
};

struct Buffers {
  Header header;
  int64_t count;
  int *kinds;
  Buffer **items;
};

struct Scalar {
  int type;
  void *value;
};

struct Attributes {
  Header header;
  int64_t count;
  int *kinds;
  void **names;
  Scalar **items;
};

struct CallFrame {
  Header header;
  const Api *api;
  void *context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

} // namespace qpf::runtime::xla

#endif // QUANT_PEFT_RUNTIME_XLAABI_H
