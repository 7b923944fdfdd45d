//===- CudaEmitter.cpp - Elements on a GPU --------------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToNVVM/CudaEmitter.h"

#include "FragmentDecoder.h"
#include "quant-peft/Codegen/Emitters/PanelDecoder.h"
#include "quant-peft/Runtime/Format.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;
using qpf::format::DeviceStatus;

int64_t CudaEmitter::chooseLanes(Value tensor, Term extent, int64_t limit) {
  int64_t lanes = vectorBytes /
                  exec::getElementBytes(getTensorType(tensor).getElementType());
  return std::gcd(std::min(lanes, limit), extent.getConstant().value_or(1));
}

void CudaEmitter::finish(Value anchor, Term value,
                         ArrayRef<LaneIndex> position) {
  bind(anchor, value);
  store(emit(getResult(), position), position);
}

void CudaEmitter::forEachShareUnrolled(int64_t count, int64_t threads,
                                       function_ref<void(Term)> body) {
  for (int64_t first = 0; first + threads <= count; first += threads)
    body(state.thread + first);
  if (int64_t rest = count % threads)
    b.ifElse(state.thread < rest, [&] { body(state.thread + (count - rest)); });
}

Term CudaEmitter::arrive(Term counter, Term blocks) {
  Type word = b.getI32Type();
  Address arrivals = state.status + offsetof(DeviceStatus, arrivals) +
                     (counter + state.firstCounter) * 4;
  Term completes = b.countInOrder(arrivals).equals((blocks - 1).to(word));
  b.ifElse(completes, [&] { b.store(b.constant(word, 0), word, arrivals); });
  return completes;
}

Term CudaEmitter::isLastToArrive(Term counter, Term blocks) {
  b.syncThreads();
  return b.syncThreadsAny(b.choose(
      state.thread.equals(0), b.getI1Type(),
      [&] { return arrive(counter, blocks); },
      [&] { return b.constant(b.getI1Type(), 0); }));
}

void CudaEmitter::recordFailure(int64_t number) {
  b.atomic(CudaBuilder::Atomic::Max,
           state.status + offsetof(DeviceStatus, failure),
           (state.launchNumber << 32 | number) ^ -1);
}

Term CudaEmitter::emitUnpack(exec::UnpackOp op, ArrayRef<LaneIndex> position) {
  if (!llvm::all_of(position, std::mem_fn(&LaneIndex::isUniform)))
    return {};

  Term batch = indices.getBase(position[0]),
       column = indices.getBase(position[1]),
       depth = indices.getBase(position[2]);
  if (auto panels = dyn_cast<exec::PanelsAttr>(op.getPanels())) {
    Term panel = batch * panels.getPanelsPerBatch() + column / panels.width;
    return PanelDecoder(b, panels, column % panels.width, /*lanes=*/1)
        .loadValue(getAddress(op.getPacked()) + panel * panels.getPanelBytes(),
                   depth);
  }

  return FragmentDecoder(b, cast<FragmentsAttr>(op.getPanels()))
      .loadValue(getAddress(op.getPacked()), batch, column, depth);
}
