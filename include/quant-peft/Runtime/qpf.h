//===- qpf.h - C API of the runtime -----------------------------*- C++ -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A module is a loaded .qpf file; any number of threads may share one. A
// context holds an arena, and a thread pool or CUDA graphs, and calls on it
// take turns.
//
// A function that fails returns null or a non-zero status, and qpf_last_error()
// then says why.
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_RUNTIME_QPF_H
#define QUANT_PEFT_RUNTIME_QPF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define QPF_API __attribute__((visibility("default")))

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming)

typedef struct qpf_module qpf_module;
typedef struct qpf_context qpf_context;

/// An input or a result of a function.
typedef struct qpf_parameter {
  const char *name;
  /// As safetensors spells it: "F32", "BF16", "I32", "BOOL" and so on.
  const char *dtype;
  int64_t rank;
  /// -1 stands for an extent that is chosen at run time.
  const int64_t *shape;
  /// For a result, the donated input that it updates in place; otherwise -1.
  int64_t donor;
} qpf_parameter;

typedef struct qpf_function {
  const char *name;
  int64_t input_count;
  const qpf_parameter *inputs;
  int64_t result_count;
  const qpf_parameter *results;
} qpf_function;

/// Dense row-major elements that the caller owns. For the cuda target they may
/// be in device memory, and are otherwise copied there and back in each call.
typedef struct qpf_tensor {
  const char *dtype;
  int64_t rank;
  int64_t *shape;
  void *data;
} qpf_tensor;

/// One run of a kernel. An amount that depends on extents or on data is 0, or
/// else the part that does not.
typedef struct qpf_launch {
  /// Such as "matmul", and the module path of the layer that it serves.
  const char *kind, *layer;
  /// Launches of the same code have the same number.
  uint64_t kernel;
  /// What must be read and written, the multiply-adds, and the fewest cycles in
  /// which one core could do those.
  uint64_t bytes, products, cycles;
  /// Since the call began.
  double start_seconds, end_seconds;
  /// 1 if it was large enough to be shared among threads, and otherwise 0.
  uint64_t is_parallel;
} qpf_launch;

/// The calling thread's latest error.
QPF_API const char *qpf_last_error(void);

/// Reads and checks a file, which may then change or go. It holds machine code:
/// open only what you trust.
QPF_API qpf_module *qpf_module_open(const char *path);
QPF_API void qpf_module_close(qpf_module *module);

QPF_API int64_t qpf_module_function_count(const qpf_module *module);
QPF_API const qpf_function *qpf_module_function(const qpf_module *module,
                                                int64_t index);
/// With a null name, finds the only function, or else the one called "main".
QPF_API const qpf_function *qpf_module_find_function(const qpf_module *module,
                                                     const char *name);

/// "cpu", "cuda" or "tiled".
QPF_API const char *qpf_module_target(const qpf_module *module);

/// What qpf_module_save() stored, or "".
QPF_API const char *qpf_module_metadata(const qpf_module *module);
/// Writes a copy of the file that also holds the UTF-8 text `metadata`, or
/// leaves `path` as it was.
QPF_API int qpf_module_save(const qpf_module *module, const char *path,
                            const char *metadata);

/// The packed weights that all functions share; null, with their size, if they
/// are external.
QPF_API const void *qpf_module_weights(const qpf_module *module, size_t *size);

/// One for each CPU that the process may run on, within its container's quota.
QPF_API int qpf_default_threads(void);

/// `threads` 0 means the default. The module must outlive the context. On a
/// CPU, both go on working in the child of a fork.
QPF_API qpf_context *qpf_context_create(const qpf_module *module, int threads);
QPF_API void qpf_context_destroy(qpf_context *context);

/// Makes later calls read `weights`, which the caller keeps alive, in place of
/// the module's. They must have the same size and layout. The cuda target
/// copies them unless they are in device memory.
QPF_API int qpf_context_bind_weights(qpf_context *context, const void *weights,
                                     size_t size);

/// The bytes of arena that the context holds now.
QPF_API size_t qpf_context_arena_size(const qpf_context *context);

/// Memory where the module's kernels run, which for the cpu target is the
/// host's. It lasts until it is freed or the context is destroyed.
QPF_API void *qpf_device_allocate(qpf_context *context, size_t size);
QPF_API void qpf_device_free(qpf_context *context, void *memory);
/// Copies to, from or within such memory, and returns when that is done.
QPF_API int qpf_device_copy(qpf_context *context, void *target,
                            const void *source, size_t size);

/// Checks the types of `inputs` and fills in the dtype, rank and extents of
/// `results`. The `shape` of each result must have room for its rank.
QPF_API int qpf_infer_results(const qpf_function *function,
                              const qpf_tensor *inputs, qpf_tensor *results);

/// Checks the same, and sets `size` to the bytes of arena that the call needs.
/// It reads no data.
QPF_API int qpf_infer_arena_size(const qpf_function *function,
                                 const qpf_tensor *inputs, size_t *size);

/// Runs a function. Give a result the same `data` as its donor to update that
/// in place; with other `data` the donor is copied and left unchanged. No other
/// result may overlap an input or a result. If bad data, such as an index out
/// of range, ends the call, the contents of the results are unspecified.
QPF_API int qpf_call(qpf_context *context, const qpf_function *function,
                     const qpf_tensor *inputs, const qpf_tensor *results);

/// The same for the cuda target, as the next work of a `CUstream`. It returns
/// at once if all tensors are in device memory, and the function neither checks
/// its data nor branches on it. Otherwise it waits for `stream`. A call
/// that returns at once can be captured from its second time on. The context
/// must outlive that graph, and do nothing else while the graph runs.
QPF_API int qpf_call_on_stream(qpf_context *context,
                               const qpf_function *function,
                               const qpf_tensor *inputs,
                               const qpf_tensor *results, void *stream);

/// During a call on the process's main thread, `check` runs there about every
/// 50 ms. If it returns non-zero, the call fails, with unspecified results. So
/// a host can honour Ctrl-C. Null ends that.
QPF_API void qpf_set_interrupt_check(int (*check)(void));

/// Makes later calls time their kernels, and pass each to `report` before they
/// return. Null ends that. It fails for the cuda target.
QPF_API int qpf_context_profile(qpf_context *context,
                                void (*report)(void *user,
                                               const qpf_launch *launch),
                                void *user);

/// A handler for XLA's FFI on the CPU, which takes an `XLA_FFI_CallFrame`. The
/// custom call has one attribute: an `i64` key.
QPF_API void *qpf_xla_handler(void *frame);
/// The same for XLA's CUDA platform, on XLA's stream.
QPF_API void *qpf_xla_cuda_handler(void *frame);
/// Makes the handlers run `function` for `key`. A null `context` withdraws the
/// key, and returns when no call uses it.
QPF_API void qpf_xla_bind(int64_t key, qpf_context *context,
                          const qpf_function *function);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}
#endif

#endif // QUANT_PEFT_RUNTIME_QPF_H
