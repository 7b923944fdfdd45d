//===- MemoryBarrier.cpp - Hopper's mbarrier, and bulk copies -------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "MemoryBarrier.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace mlir::quant_peft;

void MemoryBarrier::initialize(int64_t arrivals) {
  NVVM::MBarrierInitOp::create(b, address, b.constant(b.getI32Type(), arrivals),
                               /*predicate=*/Value());
}

void MemoryBarrier::arrive() {
  NVVM::MBarrierArriveOp::create(b, b.getI64Type(), address, /*count=*/Value());
}

void MemoryBarrier::arriveExpecting(int64_t bytes) {
  b.emitPtx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "l,r", {},
            {address, b.constant(b.getI32Type(), bytes)});
}

void MemoryBarrier::wait(Term parity) {
  b.repeat({}, [&](ArrayRef<Term>) -> KernelBuilder::Terms {
    return {b.emitPtx("mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;",
                      "=b,l,r,~{memory}", b.getI1Type(), {address, parity})
                .front() ^
            1};
  });
}

void MemoryBarrier::copy(Address to, Address from, Term bytes,
                         bool isReadOnce) {
  bytes = bytes.to(b.getI32Type());
  NVVM::MBarrierExpectTxOp::create(b, address, bytes);

  b.emitPtx("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes."
            "L2::cache_hint [$0], [$1], $2, [$3], $4;",
            "l,l,r,l,l", {},
            {to, from, bytes, address, b.getCachePolicy(isReadOnce)});
}

void MemoryBarrier::copyBox(Address to, Address tensorMap,
                            const std::array<Term, 3> &corner) {
  Type word = b.getI32Type();
  b.emitPtx("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::"
            "complete_tx::bytes [$0], [$1, {$2, $3, $4}], [$5];",
            "l,l,r,r,r,l", {},
            {to, tensorMap, corner[0].to(word), corner[1].to(word),
             corner[2].to(word), address});
}
