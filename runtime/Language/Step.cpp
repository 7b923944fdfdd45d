//===- Step.cpp - Calls a language model's function -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Step.h"

#include <algorithm>

using namespace qpf;
using namespace qpf::runtime;

/// Tables are padded to a multiple of this, so that shapes seldom change.
static constexpr int64_t tableStep = 8;

Step::Step(Context &context, const Signature &signature, Cache &cache,
           const Adapters &adapters)
    : context(context), signature(signature), cache(cache), adapters(adapters),
      logits(context, 1, signature.vocabulary * sizeof(float)) {
  for (const qpf_parameter &parameter : signature.function->parameters)
    bindings.push_back({{parameter.shape, parameter.shape + parameter.rank}});
}

bool Step::canShareCall(const Piece &piece) const {
  // A recurrent state goes from one token to the next only within a row.
  return signature.isBatched &&
         (signature.hasState
              ? piece.count == 1
              : piece.count < shortestPassage || piece.hasDrafts);
}

std::vector<std::vector<Piece>>
Step::divide(std::span<const Piece> pieces) const {
  std::vector<std::vector<Piece>> calls;
  for (const Piece &piece : pieces) {
    auto shared = std::ranges::find_if(calls, [&](const auto &call) {
      return canShareCall(piece) && canShareCall(call.front()) &&
             (signature.slots ||
              call.front().sequence->adapter == piece.sequence->adapter);
    });
    (shared == calls.end() ? calls.emplace_back() : *shared).push_back(piece);
  }
  return calls;
}

std::span<int32_t> Step::bind(size_t place, std::vector<int64_t> shape) {
  Binding &binding = bindings[place];
  size_t count = shape.front() * (shape.size() > 1 ? shape.back() : 1);
  binding.shape = std::move(shape);
  binding.bytes.assign(count * sizeof(int32_t), {});
  binding.data = binding.bytes.data();
  return {static_cast<int32_t *>(binding.data), count};
}

void Step::bindTokens(std::span<const Row> rows, int64_t count) {
  auto tokens = bind(signature.tokens, {std::ssize(rows), count}).begin(),
       starts = bind(signature.start, {std::ssize(rows)}).begin();
  for (auto [sequence, start] : rows) {
    tokens = std::copy_n(sequence->text.begin() + start, count, tokens);
    *starts++ = static_cast<int32_t>(start);
  }
  if (signature.length)
    std::ranges::transform(rows,
                           bind(*signature.length, {std::ssize(rows)}).begin(),
                           [](const Row &row) { return row.sequence->size(); });
}

void Step::bindCache(std::span<const Row> rows, int64_t count) {
  for (size_t number = 0; number < signature.groups.size(); ++number) {
    const Signature::Group &group = signature.groups[number];
    const PagePool &pool = cache.getPools()[number];
    auto getSeen = [&](const Row &row) {
      const PageTable &table = row.sequence->tables[number];
      int64_t first = pool.countDropped(row.start);
      return std::span(table.pages)
          .subspan(first - table.dropped,
                   pool.countPages(row.start + count) - first);
    };
    int64_t width = 0;
    for (const Row &row : rows)
      width = std::max<int64_t>(width, std::ssize(getSeen(row)));
    if (!pool.isState())
      width += -width & (tableStep - 1);
    int32_t *numbers = bind(group.table, {std::ssize(rows), width}).data();
    for (const Row &row : rows)
      std::ranges::transform(getSeen(row),
                             std::exchange(numbers, numbers + width),
                             [](const Lease &page) { return *page; });
    for (size_t layer = 0; layer < group.layers.size(); ++layer) {
      Binding &binding = bindings[group.layers[layer]];
      binding.data = pool.getLayers()[layer].locate(0);
      binding.shape[1] = pool.getLayers()[layer].size();
    }
  }
}

void Step::bindAdapters(std::span<const Row> rows, int64_t count) {
  auto getSlot = [](const Row &row) {
    return row.sequence->adapter ? *row.sequence->adapter : 0;
  };
  for (size_t number = 0; number < signature.factors.size(); ++number) {
    const Stack &factor = adapters.getFactors()[number];
    Binding &binding = bindings[signature.factors[number]];
    binding.data = factor.locate(signature.slots ? 0 : getSlot(rows.front()));
    if (signature.slots)
      binding.shape[0] = factor.size();
  }
  if (!signature.slots)
    return;
  auto slots = bind(*signature.slots, {std::ssize(rows) * count}).begin();
  for (const Row &row : rows)
    slots = std::fill_n(slots, count, getSlot(row));
}

Status Step::bindResults(int64_t wanted, bool needsAll) {
  const Function &function = *signature.function;
  // Then they come with the call, which saves a second wait.
  areFetched = signature.isOnGpu && needsAll;
  if (areFetched)
    fetched.resize(wanted * signature.vocabulary);
  else if (logits.size() < wanted)
    QPF_TRY(logits.resize(wanted));
  for (int64_t result = 0; result < function.result_count; ++result) {
    size_t place = function.input_count + result;
    Binding &binding = bindings[place];
    if (int64_t donor = function.results[result].donor; donor >= 0) {
      binding.shape = bindings[donor].shape;
      binding.data = bindings[donor].data;
    } else if (std::cmp_equal(result, signature.logits)) {
      binding.shape[0] = wanted;
      binding.data =
          areFetched ? static_cast<void *>(fetched.data()) : logits.locate(0);
    } else if (signature.best && !binding.shape.empty()) {
      binding.shape[0] = wanted;
      bind(place, binding.shape);
    }
  }
  return ok();
}

Status Step::call() {
  const Function &function = *signature.function;
  std::vector<qpf_tensor> tensors;
  tensors.reserve(bindings.size());
  for (Binding &binding : bindings)
    tensors.push_back({function.parameters[tensors.size()].dtype,
                       std::ssize(binding.shape), binding.shape.data(),
                       binding.data});
  return context.call(function, tensors.data(),
                      tensors.data() + function.input_count, std::nullopt);
}

Status Step::run(std::span<const Piece> pieces) {
  int64_t count = canShareCall(pieces.front()) ? 1 : pieces.front().count;
  std::vector<Row> rows;
  std::vector<int32_t> wanted;
  for (const Piece &piece : pieces) {
    for (int64_t first = 0; first < piece.count; first += count)
      rows.push_back({piece.sequence, piece.sequence->cached + first});
    for (int64_t back = piece.wanted; back > 0; --back)
      wanted.push_back(static_cast<int32_t>(std::ssize(rows) * count - back));
  }
  if (wanted.empty())
    wanted.push_back(0);
  std::ranges::copy(wanted,
                    bind(signature.wanted, {std::ssize(wanted)}).begin());
  bindTokens(rows, count);
  bindCache(rows, count);
  bindAdapters(rows, count);
  QPF_TRY(bindResults(std::ssize(wanted),
                      std::ranges::all_of(pieces, [](const Piece &piece) {
                        return piece.wanted && piece.needsAllLogits;
                      })));
  Status status = call();
  for (const Piece &piece : pieces) {
    if (status)
      piece.sequence->cached += piece.count;
    else
      cache.recover(*piece.sequence);
  }
  return status;
}

template <typename T>
std::span<T> Step::getResult(size_t result, int64_t row) {
  Binding &binding = bindings[signature.function->input_count + result];
  size_t width = binding.shape.size() > 1 ? binding.shape.back() : 1;
  return {static_cast<T *>(binding.data) + row * width, width};
}

Logits Step::getLogits(int64_t place) {
  Logits found{[this, place]() -> Result<std::span<float>> {
    std::span<float> row = getResult<float>(signature.logits, place);
    if (!signature.isOnGpu || areFetched)
      return row;
    fetched.resize(row.size());
    QPF_TRY(context.copy(fetched.data(), row.data(), row.size_bytes()));
    return std::span(fetched);
  }};
  if (signature.best) {
    found.best = getResult<float>(signature.best->logits, place);
    found.bestTokens = getResult<int32_t>(signature.best->tokens, place);
    found.total = getResult<float>(signature.best->total, place).front();
  }
  return found;
}
