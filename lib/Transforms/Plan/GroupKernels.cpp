//===- GroupKernels.cpp - Several kernels as one launch -------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//
//
// A call moves up to an earlier one of its kind that has the same source. That
// keeps lifetimes short, since it only reorders what belongs together anyway.
// So do the small kernels that prepare a function's inputs.
//
//===----------------------------------------------------------------------===//

#include "quant-peft/Analysis/ControlFlow.h"
#include "quant-peft/Analysis/KernelAccess.h"
#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Analysis/Remarks.h"
#include "quant-peft/Dialect/Exec/Exec.h"
#include "quant-peft/Transforms/Passes.h"

#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <deque>

namespace mlir::quant_peft {
#define GEN_PASS_DEF_GROUPKERNELSPASS
#include "quant-peft/Transforms/Passes.h.inc"
} // namespace mlir::quant_peft

using namespace mlir;
using namespace mlir::quant_peft;

/// The launches that a call may pass, and the calls of one launch.
static constexpr size_t maxDistance = 16, maxMembers = 6;
/// Beside such a result a launch costs little, and its lifetime counts.
static constexpr int64_t largeBytes = 1 << 20;

namespace {
enum class Kind : uint8_t { Layer, Update, Small, Preparation, Alone };

struct Group {
  Kind kind;
  SmallVector<func::CallOp, 1> calls;
};

class Grouper {
public:
  explicit Grouper(SymbolTable &symbols) : symbols(symbols) {}

  void add(Operation *op);
  void findPrologues();

private:
  func::FuncOp getKernel(func::CallOp call) const {
    return symbols.lookup<func::FuncOp>(call.getCallee());
  }
  Kind classify(func::CallOp call) const;
  bool belongsTo(func::CallOp call, const Group &group) const;
  bool mayOverwrite(func::CallOp call, Value tensor) const;
  bool canPass(func::CallOp call, const Group &group) const;
  Value findRows(func::CallOp call) const;

  SymbolTable &symbols;
  /// Those of one block, in order. Control flow has one without calls.
  std::deque<Group> groups;
  DenseMap<Operation *, const Group *> groupOf;
};
} // namespace

/// The tensors that `call` reads, besides constants.
static SmallVector<Value> listSources(func::CallOp call) {
  SmallVector<Value> sources;
  for (Value operand : call.getOperands())
    if (Value tensor = exec::getViewedTensor(operand);
        isa<RankedTensorType>(tensor.getType()) &&
        !tensor.getDefiningOp<exec::ConstantOp>())
      sources.push_back(tensor);
  return sources;
}

/// The tensor of which `kernel` changes only a part, or null.
static Value findUpdated(func::FuncOp kernel) {
  Value result = kernel.front().getTerminator()->getOperand(0);
  if (auto scatter = result.getDefiningOp<exec::ScatterOp>())
    return exec::getViewedTensor(scatter.getData());
  OpOperand *updated = getUpdatedOperand(result);
  return updated ? updated->get() : Value();
}

Kind Grouper::classify(func::CallOp call) const {
  func::FuncOp kernel = getKernel(call);
  if (call->use_empty() || !kernel.getOps<scf::ForOp>().empty())
    return Kind::Alone;
  if (findUpdated(kernel))
    return Kind::Update;
  for (Operation &op : kernel.getOps()) {
    auto structured = dyn_cast<linalg::LinalgOp>(op);
    if (isa<exec::MatmulOp, exec::TileRowsOp, exec::SlabRowsOp>(op) ||
        (structured && matchContraction(structured)))
      return Kind::Layer;
    if (isa<exec::KernelOpInterface>(op))
      return Kind::Alone;
  }
  bool isEarly = llvm::all_of(listSources(call), [&](Value source) {
    const Group *origin = groupOf.lookup(source.getDefiningOp());
    return origin ? origin->kind == Kind::Preparation
                  : isa<BlockArgument>(source);
  });
  return isEarly ? Kind::Preparation : Kind::Small;
}

bool Grouper::belongsTo(func::CallOp call, const Group &group) const {
  if (getTensorType(call.getResult(0)).hasStaticShape() &&
      exec::getByteSize(call.getType(0)) > largeBytes)
    return findRows(call) && findRows(call) == findRows(group.calls.front());
  if (group.kind == Kind::Preparation)
    return true;
  auto areRelated = [&](Value lhs, Value rhs) {
    const Group *origin = groupOf.lookup(lhs.getDefiningOp());
    return (lhs == rhs && group.kind != Kind::Small) ||
           (origin && origin->calls.size() > 1 &&
            origin == groupOf.lookup(rhs.getDefiningOp()));
  };
  for (Value own : listSources(call))
    for (func::CallOp member : group.calls)
      if (llvm::any_of(listSources(member),
                       [&](Value other) { return areRelated(own, other); }))
        return true;
  return false;
}

/// Whether `call` might write its result over `tensor`, if it reads that last.
bool Grouper::mayOverwrite(func::CallOp call, Value tensor) const {
  auto updated =
      dyn_cast_if_present<BlockArgument>(findUpdated(getKernel(call)));
  if (updated)
    return exec::getViewedTensor(call.getOperand(updated.getArgNumber())) ==
           tensor;
  auto state = dyn_cast<BlockArgument>(tensor);
  if (!state || state.getType() != call.getType(0))
    return false;
  auto function = dyn_cast<func::FuncOp>(state.getOwner()->getParentOp());
  return !function ||
         function.getArgAttr(state.getArgNumber(), donatedAttrName);
}

/// A kernel that only checks may be what makes a later one safe.
bool Grouper::canPass(func::CallOp call, const Group &group) const {
  bool isSafe = exec::isHarmless(getKernel(call)) &&
                exec::findChecks(getKernel(call)).empty();
  return !group.calls.empty() &&
         llvm::none_of(group.calls, [&](func::CallOp other) {
           return (other->use_empty() && !isSafe) ||
                  llvm::any_of(listSources(other), [&](Value tensor) {
                    return llvm::is_contained(listSources(call), tensor) &&
                           (mayOverwrite(call, tensor) ||
                            mayOverwrite(other, tensor));
                  });
         });
}

/// Moves what `op` needs before `place`, unless that includes a kernel.
static LogicalResult hoistOperands(Operation *op, Operation *place) {
  SetVector<Operation *> needed;
  auto addOperands = [&](Operation *user) {
    for (Value operand : user->getOperands())
      if (Operation *producer = operand.getDefiningOp();
          producer && producer->getBlock() == place->getBlock() &&
          !producer->isBeforeInBlock(place))
        needed.insert(producer);
  };
  addOperands(op);
  for (size_t next = 0; next < needed.size(); ++next) {
    if (isa<func::CallOp>(needed[next]) || needed[next]->getNumRegions())
      return failure();
    addOperands(needed[next]);
  }
  for (Operation *producer : topologicalSort(needed))
    producer->moveBefore(place);
  return success();
}

void Grouper::add(Operation *op) {
  auto call = dyn_cast<func::CallOp>(op);
  if (!call) {
    if (op->getNumRegions())
      groups.push_back({Kind::Alone, {}});
    return;
  }
  Kind kind = classify(call);
  for (size_t distance : llvm::seq(
           kind == Kind::Alone ? 0 : std::min(groups.size(), maxDistance))) {
    Group &group = groups[groups.size() - 1 - distance];
    if (!canPass(call, group))
      break;
    if (group.kind != kind || group.calls.size() == maxMembers ||
        !belongsTo(call, group))
      continue;
    if (failed(hoistOperands(call, group.calls.front())))
      break;
    call->moveAfter(group.calls.back());
    call->setDiscardableAttr(exec::besideAttrName,
                             UnitAttr::get(call.getContext()));
    explain(call.getLoc(), Choice::Fuse,
            "its kernel is launched together with another");
    group.calls.push_back(call);
    groupOf[call] = &group;
    return;
  }
  groupOf[call] =
      &groups.emplace_back(kind, SmallVector<func::CallOp, 1>{call});
}

/// The operand that `call` reads only as the rows of its matmuls, or null.
Value Grouper::findRows(func::CallOp call) const {
  auto matmuls = getKernel(call).getOps<exec::MatmulOp>();
  auto rows = matmuls.empty()
                  ? BlockArgument()
                  : dyn_cast<BlockArgument>((*matmuls.begin()).getRows());
  if (!rows || !llvm::all_of(rows.getUses(), [](OpOperand &use) {
        return isa<exec::MatmulOp>(use.getOwner()) &&
               use.getOperandNumber() == 0;
      }))
    return {};
  return call.getOperand(rows.getArgNumber());
}

/// Each block of a matmul repeats the prologue, so that must cost little.
static bool suitsPrologue(func::FuncOp kernel) {
  auto isCostly = [](Operation *op) {
    return isa<math::MathDialect, scf::SCFDialect>(op->getDialect())
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  return exec::findChecks(kernel).empty() &&
         llvm::all_of(kernel.front(), [&](Operation &op) {
           if (auto structured = dyn_cast<linalg::LinalgOp>(op))
             return op.hasAttr(exec::perRowAttrName) ||
                    (isMapLike(structured) &&
                     !op.walk(isCostly).wasInterrupted());
           return isa<exec::SlabRowsOp>(op) ||
                  !isa<exec::KernelOpInterface, tensor::InsertSliceOp,
                       scf::ForOp>(op);
         });
}

/// Whether the rows of its matmuls are just one float for each slot.
static bool takesPlainRows(func::FuncOp kernel) {
  return llvm::all_of(kernel.getOps<exec::MatmulOp>(), [](exec::MatmulOp op) {
    auto fragments = dyn_cast<exec::FragmentsAttr>(op.getPanels());
    return fragments && op.getRows().getType().getShape().back() ==
                            fragments.getSlotsPerRow();
  });
}

void Grouper::findPrologues() {
  for (auto [before, group] : llvm::zip(groups, llvm::drop_begin(groups))) {
    if (before.calls.size() != 1 || group.calls.empty())
      continue;
    func::CallOp prologue = before.calls.front();
    Value rows = prologue.getResult(0);
    // Only the op that lays out other rows knows where their parts go.
    bool laysOut = !getKernel(prologue).getOps<exec::SlabRowsOp>().empty();
    if (!rows.hasNUses(group.calls.size()) ||
        !suitsPrologue(getKernel(prologue)) ||
        !llvm::all_of(group.calls, [&](func::CallOp call) {
          return findRows(call) == rows &&
                 (laysOut || takesPlainRows(getKernel(call)));
        }))
      continue;
    prologue->setDiscardableAttr(exec::prologueAttrName,
                                 UnitAttr::get(prologue.getContext()));
    explain(prologue.getLoc(), Choice::Fuse,
            "its kernel is the prologue of a matmul");
  }
}

namespace {
struct GroupKernels : quant_peft::impl::GroupKernelsPassBase<GroupKernels> {
  using Base::Base;

  void runOnOperation() override {
    const TargetInfo *info = findTarget(target, &getContext());
    if (!info)
      return signalPassFailure();
    if (!info->traits.groupsLaunches)
      return;
    SymbolTable symbols(getOperation());
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (!function.isPublic())
        continue;
      function.walk([&](Block *block) {
        Grouper grouper(symbols);
        for (Operation &op : llvm::make_early_inc_range(*block))
          grouper.add(&op);
        if (info->traits.takesPrologues)
          grouper.findPrologues();
      });
    }
  }
};
} // namespace
