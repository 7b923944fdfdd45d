//===- CudaBuilder.cpp - Threads, and how they talk -----------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Conversion/ExecToNVVM/CudaBuilder.h"

#include "quant-peft/Dialect/Exec/Exec.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

#include <numbers>

using namespace mlir;
using namespace mlir::quant_peft;

static constexpr unsigned globalSpace = 1, sharedSpace = 3, clusterSpace = 7;

int64_t CudaBuilder::getAlignment(Type element, int64_t ofOffset) const {
  return std::max(exec::getElementBytes(element), ofOffset);
}

Term CudaBuilder::fillLanes(Type scalar, int64_t lanes,
                            function_ref<Term(Term)> getLane) {
  if (lanes == 1)
    return getLane(index(0));
  auto values =
      llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) -> Value {
        return getLane(index(lane));
      });
  return term(Value(vector::FromElementsOp::create(
      *this, VectorType::get(lanes, scalar), values)));
}

static CudaBuilder::Terms toTerms(CudaBuilder &b, ValueRange values) {
  return llvm::map_to_vector(values,
                             [&](Value value) { return b.term(value); });
}

// The bodies are built once their op is in place, since the emitter looks
// upwards for values that it has.

CudaBuilder::Terms CudaBuilder::chooseAll(Term condition, ArrayRef<Term> models,
                                          function_ref<Terms()> thenBody,
                                          function_ref<Terms()> elseBody) {
  if (std::optional<int64_t> known = condition.getConstant())
    return *known ? thenBody() : elseBody();
  auto op = scf::IfOp::create(
      *this, llvm::map_to_vector(models, std::mem_fn(&Value::getType)),
      condition,
      /*withElseRegion=*/true);
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.thenBlock());
  scf::YieldOp::create(*this, llvm::to_vector_of<Value>(thenBody()));
  setInsertionPointToStart(op.elseBlock());
  scf::YieldOp::create(*this, llvm::to_vector_of<Value>(elseBody()));
  return toTerms(*this, op.getResults());
}

CudaBuilder::Terms CudaBuilder::onlyIf(Term condition, ArrayRef<Term> state,
                                       function_ref<Terms()> body) {
  return chooseAll(condition, state, body, [&] { return Terms(state); });
}

void CudaBuilder::forbidUnrolling() {
  emitPtx(".pragma \"nounroll\";", "", {}, {});
}

CudaBuilder::Terms
CudaBuilder::repeat(ArrayRef<Term> state,
                    function_ref<Terms(ArrayRef<Term>)> body) {
  auto first = llvm::to_vector_of<Value>(state);
  auto op =
      scf::WhileOp::create(*this, ValueRange(first).getTypes(), first,
                           /*beforeBuilder=*/nullptr, /*afterBuilder=*/nullptr);
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBeforeBody());
  auto next =
      llvm::to_vector_of<Value>(body(toTerms(*this, op.getBeforeArguments())));
  scf::ConditionOp::create(*this, next.front(), ArrayRef(next).drop_front());
  setInsertionPointToStart(op.getAfterBody());
  scf::YieldOp::create(*this, op.getAfterArguments());
  return toTerms(*this, op.getResults());
}

void CudaBuilder::forEachShare(Term count, Term thread, int64_t threads,
                               function_ref<void(Term)> body) {
  if (count.getConstant().value_or(threads) < threads)
    return ifElse(thread < count, [&] { body(thread); });
  Term steps = (count % threads).getConstant() == 0
                   ? count / threads
                   : (count - thread).divideCeil(threads);
  forEach(0, steps, [&](Term step) { body(step * threads + thread); });
}

Type CudaBuilder::getGlobalPointerType() {
  return getType<LLVM::LLVMPointerType>(globalSpace);
}

template <typename Op>
static Term readIndex(CudaBuilder &b, int64_t count) {
  if (count == 1)
    return b.index(0);
  auto range = LLVM::ConstantRangeAttr::get(
      b.getContext(), 32, 0, std::clamp<int64_t>(count, 1, INT32_MAX));
  return b.term(Value(Op::create(b, b.getI32Type(), range)))
      .to(b.getIndexType());
}

Term CudaBuilder::getThreadIndex(int64_t count) {
  return readIndex<NVVM::ThreadIdXOp>(*this, count);
}

Term CudaBuilder::getBlockIndex(std::optional<int64_t> count) {
  return readIndex<NVVM::BlockIdXOp>(*this, count.value_or(INT32_MAX));
}

Term CudaBuilder::getWarpIndex(Term thread) {
  Type word = getI32Type();
  return term(Value(NVVM::ShflOp::create(
      *this, word, getWholeWarp(), (thread / warpSize).to(word),
      constant(word, 0), constant(word, warpSize - 1), NVVM::ShflKind::idx,
      UnitAttr())));
}

Address CudaBuilder::getSharedMemory() {
  constexpr StringLiteral name = "shared";
  auto module = getInsertionBlock()->getParentOp()->getParentOfType<ModuleOp>();
  auto global = module.lookupSymbol<LLVM::GlobalOp>(name);
  if (!global) {
    InsertionGuard guard(*this);
    setInsertionPointToStart(module.getBody());
    global = LLVM::GlobalOp::create(
        *this, LLVM::LLVMArrayType::get(getI8Type(), 0), /*isConstant=*/false,
        LLVM::Linkage::External, name, Attribute(),
        /*alignment=*/1024, sharedSpace);
  }
  return {*this, LLVM::AddressOfOp::create(*this, global)};
}

//===----------------------------------------------------------------------===//
// Within a block
//===----------------------------------------------------------------------===//

void CudaBuilder::syncThreads() { NVVM::Barrier0Op::create(*this); }

Term CudaBuilder::syncThreadsAny(Term condition) {
  auto op = NVVM::BarrierOp::create(
      *this, getI32Type(), Value(), Value(),
      getAttr<NVVM::BarrierReductionAttr>(NVVM::BarrierReduction::OR),
      condition.to(getI32Type()));
  return term(Value(op.getRes())) > 0;
}

void CudaBuilder::syncSome(Term barrier, int64_t threads) {
  NVVM::BarrierOp::create(*this, Type(), barrier.to(getI32Type()),
                          constant(getI32Type(), threads),
                          NVVM::BarrierReductionAttr(), Value());
}

void CudaBuilder::arriveWithSome(Term barrier, int64_t threads) {
  emitPtx("bar.arrive $0, " + Twine(threads) + ";", "r", {},
          barrier.to(getI32Type()));
}

void CudaBuilder::syncWarp() {
  NVVM::SyncWarpOp::create(*this, getWholeWarp());
}

Term CudaBuilder::exchange(Term value, int64_t distance) {
  Type type = value.getElementType(), word = getI32Type();
  if (auto vector = dyn_cast<VectorType>(value.getType()))
    return fillLanes(type, vector.getNumElements(), [&](Term lane) {
      return exchange(getLanes(value, *lane.getConstant(), 1), distance);
    });
  if (type.isIndex())
    return exchange(value.to(getI64Type()), distance).to(type);
  if (type.isFloat())
    return exchange(value.bitcast(getIntegerType(type.getIntOrFloatBitWidth())),
                    distance)
        .bitcast(type);
  if (type.getIntOrFloatBitWidth() > 32)
    return exchange(value.to(word), distance).zeroExtend(type) |
           exchange((value >> 32).to(word), distance).zeroExtend(type) << 32;
  return term(Value(NVVM::ShflOp::create(
                  *this, word, getWholeWarp(), value.to(word),
                  constant(word, distance), constant(word, warpSize - 1),
                  NVVM::ShflKind::bfly, UnitAttr())))
      .to(type);
}

Term CudaBuilder::readLane(Term word, Term lane) {
  return term(Value(NVVM::ShflOp::create(*this, word.getType(), getWholeWarp(),
                                         word, lane, word.like(warpSize - 1),
                                         NVVM::ShflKind::idx, UnitAttr())));
}

Term CudaBuilder::reduceThreads(Term value, int64_t count,
                                function_ref<Term(Term, Term)> combine) {
  for (int64_t distance = 1; distance < count; distance *= 2)
    value = combine(value, exchange(value, distance));
  return value;
}

Term CudaBuilder::uniteBitsInWarp(Term bits) {
  return term(Value(NVVM::ReduxOp::create(
      *this, bits.getType(), bits, NVVM::ReduxKind::OR, getWholeWarp())));
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Term CudaBuilder::atomic(Atomic kind, Address address, Term value) {
  using LLVM::AtomicBinOp;
  constexpr std::array kinds = {AtomicBinOp::add, AtomicBinOp::xchg,
                                AtomicBinOp::umin, AtomicBinOp::umax};
  return term(Value(LLVM::AtomicRMWOp::create(
      *this, kinds[static_cast<size_t>(kind)], address, value,
      LLVM::AtomicOrdering::monotonic, "device")));
}

Term CudaBuilder::countInOrder(Address counter) {
  return emitPtx("atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;",
                 "=r,l,~{memory}", getI32Type(), counter)
      .front();
}

void CudaBuilder::prefetchToL2(Address address) {
  emitPtx("prefetch.global.L2 [$0];", "l", {}, address);
}

Term CudaBuilder::loadFresh(Type element, int64_t lanes, Address from) {
  Type stored = element.isInteger(1) || getNarrowWidth(element) ? getI8Type()
                : element.isIndex()                             ? getI64Type()
                                                                : element;
  auto alignment =
      std::gcd(lanes * exec::getElementBytes(element), vectorBytes);
  return term(Value(LLVM::LoadOp::create(*this, getLanesType(stored, lanes),
                                         from, alignment, /*isVolatile=*/true)))
      .to(element);
}

void CudaBuilder::copyAsync(Address to, Address from, Term isReal) {
  Value size =
      isReal ? isReal.select(constant(getI32Type(), vectorBytes), 0) : Value();
  NVVM::CpAsyncOp::create(*this, to, from, vectorBytes,
                          NVVM::LoadCacheModifierKind::CG, size);
}

Term CudaBuilder::getCachePolicy(bool isReadOnce) {
  return emitPtx(Twine("createpolicy.fractional.L2::evict_") +
                     (isReadOnce ? "first" : "normal") + ".b64 $0;",
                 "=l", getI64Type(), {}, /*hasEffects=*/false)
      .front();
}

void CudaBuilder::commitCopies() { NVVM::CpAsyncCommitGroupOp::create(*this); }

void CudaBuilder::waitForCopies(int64_t groupsLeft) {
  NVVM::CpAsyncWaitGroupOp::create(*this, groupsLeft);
}

//===----------------------------------------------------------------------===//
// Hopper
//===----------------------------------------------------------------------===//

void CudaBuilder::awaitEarlierLaunches() {
  NVVM::GriddepcontrolOp::create(*this, NVVM::GridDepActionKind::wait);
}

void CudaBuilder::admitNextLaunch() {
  NVVM::GriddepcontrolOp::create(*this,
                                 NVVM::GridDepActionKind::launch_dependents);
}

Term CudaBuilder::electOne() {
  return term(Value(
      NVVM::ElectSyncOp::create(*this, getI1Type(), /*membermask=*/Value())));
}

void CudaBuilder::resizeRegisters(int64_t count, bool grows) {
  NVVM::SetMaxRegisterOp::create(*this, count,
                                 grows ? NVVM::SetMaxRegisterAction::increase
                                       : NVVM::SetMaxRegisterAction::decrease);
}

void CudaBuilder::syncCluster(bool fences) {
  if (fences)
    NVVM::ClusterArriveOp::create(*this, /*aligned=*/UnitAttr());
  else
    NVVM::ClusterArriveRelaxedOp::create(*this, /*aligned=*/UnitAttr());
  NVVM::ClusterWaitOp::create(*this, /*aligned=*/UnitAttr());
}

Address CudaBuilder::getSharedMemoryOf(int64_t rank) {
  return {*this, NVVM::MapaOp::create(
                     *this, getType<LLVM::LLVMPointerType>(clusterSpace),
                     getSharedMemory(), constant(getI32Type(), rank))};
}

void CudaBuilder::fenceCopies() {
  NVVM::FenceProxyOp::create(
      *this, NVVM::ProxyKind::async_shared,
      getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
}

void CudaBuilder::prefetchTensorMap(Address map) {
  emitPtx("prefetch.tensormap [$0];", "l", {}, map);
}

//===----------------------------------------------------------------------===//
// Inline PTX
//===----------------------------------------------------------------------===//

CudaBuilder::Terms CudaBuilder::emitPtx(const Twine &text,
                                        const Twine &constraints,
                                        TypeRange results, ValueRange operands,
                                        bool hasEffects) {
  SmallVector<Type> types(results);
  if (results.size() > 1)
    types = {LLVM::LLVMStructType::getLiteral(getContext(), types)};
  auto op = LLVM::InlineAsmOp::create(
      *this, types, operands, text.str(), constraints.str(), hasEffects,
      /*is_align_stack=*/false, LLVM::TailCallKind::None, nullptr, nullptr);
  return llvm::map_to_vector(
      llvm::seq<int64_t>(std::ssize(results)), [&](int64_t result) {
        return term(results.size() == 1 ? Value(op.getRes())
                                        : Value(LLVM::ExtractValueOp::create(
                                              *this, op.getRes(), result)));
      });
}

Term CudaBuilder::roundToInteger(Term value) {
  return emitPtx("cvt.rni.s32.f32 $0, $1;", "=r,f", getI32Type(), value,
                 /*hasEffects=*/false)
      .front();
}

Term CudaBuilder::approximateReciprocal(Term value) {
  return emitPtx("rcp.approx.ftz.f32 $0, $1;", "=f,f", getF32Type(), value,
                 /*hasEffects=*/false)
      .front();
}

Term CudaBuilder::approximateExp(Term value) {
  return emitPtx("ex2.approx.f32 $0, $1;", "=f,f", getF32Type(),
                 value * std::numbers::log2e, /*hasEffects=*/false)
      .front();
}
