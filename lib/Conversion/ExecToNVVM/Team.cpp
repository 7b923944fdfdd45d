//===- Team.cpp - Threads that reduce together ----------------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "Team.h"

using namespace mlir;
using namespace mlir::quant_peft;
using Terms = Teams::Terms;

/// About the threads that the largest chips hold at once.
static constexpr int64_t busyThreads = 1 << 17;
static constexpr int64_t usualThreads = 256, maxThreads = 512;
/// A member needs a few loads in flight, and a further block a few more.
static constexpr int64_t minStepsPerMember = 2, minStepsPerSplit = 16;
/// So many vectors for each thread of a full GPU fit in its L2.
static constexpr int64_t cachedSteps = 4;

static int64_t roundDown(int64_t count) {
  return static_cast<int64_t>(
      llvm::bit_floor<uint64_t>(std::max<int64_t>(count, 1)));
}

Teams::Teams(GridContext context, Term jobs, Term steps, bool stepsAreAdjacent,
             int64_t bytes, bool readsTwice)
    : b(context.b), elements(context.elements), jobs(jobs),
      stepsAreAdjacent(stepsAreAdjacent), slotBytes(bytes) {
  auto numJobs = static_cast<int64_t>(llvm::PowerOf2Ceil(estimate(jobs)));
  int64_t numSteps = estimate(steps),
          wanted = std::min(roundDown(busyThreads / numJobs),
                            roundDown(numSteps / minStepsPerMember));
  if (readsTwice)
    wanted = std::max(wanted, roundDown(numSteps / cachedSteps));
  // Neighbours in a warp must cover whole lines of memory.
  constexpr int64_t minNeighbours = 8;
  if (stepsAreAdjacent)
    members =
        std::clamp(wanted, std::min(roundDown(numSteps), warpSize), maxThreads);
  else
    members = std::min(wanted, maxThreads / std::min(numJobs, minNeighbours));
  teams = std::min(numJobs, std::max(usualThreads / members,
                                     stepsAreAdjacent ? 1 : minNeighbours));
  teams = std::max(teams, warpSize / members);

  if (!readsTwice && jobs.getConstant() &&
      numJobs / teams <= elements.maxCounters)
    splits =
        std::min({roundDown(busyThreads / numJobs / members),
                  roundDown(numSteps / members / minStepsPerSplit), members});
}

Grid Teams::createGrid(StringRef name, std::function<void()> emit) const {
  Term blocks = jobs.divideCeil(teams) * splits;
  return {name.str(),
          blocks,
          teams * members,
          std::move(emit),
          members > 1 ? teams * members * slotBytes : 0,
          splits > 1 ? blocks * (teams * slotBytes) : Term()};
}

Term Teams::getTeamInBlock() const {
  return stepsAreAdjacent ? elements.state.thread / members
                          : elements.state.thread % teams;
}

Term Teams::getMemberInBlock() const {
  return stepsAreAdjacent ? elements.state.thread % members
                          : elements.state.thread / teams;
}

Teams::Seat Teams::getSeat() const {
  Term block = elements.state.block,
       job = block / splits * teams + getTeamInBlock(),
       member = block % splits * members + getMemberInBlock();
  if ((jobs % teams).getConstant() == 0)
    return {job, member, b.constant(b.getI1Type(), 1)};
  return {job.min(jobs - 1), member, job < jobs};
}

static int64_t getLaneCount(Term value) {
  auto vector = dyn_cast<VectorType>(value.getType());
  return vector ? vector.getNumElements() : 1;
}

/// Each of several values gets an equal part of a slot.
void Teams::storeValues(ArrayRef<Term> values, Address to) const {
  int64_t part = slotBytes / std::ssize(values);
  for (auto [index, value] : llvm::enumerate(values))
    b.store(value, value.getElementType(), to + index * part,
            std::gcd(part, vectorBytes));
}

Terms Teams::loadValues(ArrayRef<Term> models, Address from,
                        bool isFresh) const {
  int64_t part = slotBytes / std::ssize(models);
  Terms values;
  for (auto [index, model] : llvm::enumerate(models))
    values.push_back(
        isFresh ? b.loadFresh(model.getElementType(), getLaneCount(model),
                              from + index * part)
                : b.load(model.getElementType(), getLaneCount(model),
                         from + index * part, std::gcd(part, vectorBytes)));
  return values;
}

Terms Teams::combineInBlock(Terms values, Combiner combiner) const {
  Term member = getMemberInBlock();
  int64_t spacing = stepsAreAdjacent ? 1 : teams,
          inWarp = std::clamp<int64_t>(warpSize / spacing, 1, members);
  for (int64_t distance = 1; distance < inWarp; distance *= 2) {
    Term comesFirst = (member & distance).equals(0);
    Terms earlier, later;
    for (const Term &own : values) {
      Term other = b.exchange(own, distance * spacing);
      earlier.push_back(comesFirst.select(own, other));
      later.push_back(comesFirst.select(other, own));
    }
    values = combiner(earlier, later);
  }
  if (inWarp == members)
    return values;

  auto getSlot = [&](Term warp) {
    return b.getSharedMemory() + (warp * teams + getTeamInBlock()) * slotBytes;
  };
  b.ifElse((member % inWarp).equals(0),
           [&] { storeValues(values, getSlot(member / inWarp)); });
  b.syncThreads();
  return b.loop(1, members / inWarp,
                loadValues(values, getSlot(b.index(0)), /*isFresh=*/false),
                [&](Term warp, ArrayRef<Term> earlier) {
                  return combiner(earlier, loadValues(values, getSlot(warp),
                                                      /*isFresh=*/false));
                });
}

void Teams::combine(Terms values, Combiner combiner,
                    function_ref<void(ArrayRef<Term>)> use) const {
  values = combineInBlock(values, combiner);
  if (splits == 1)
    return use(values);

  Term block = elements.state.block, first = block / splits * splits;
  auto getSlot = [&](Term some) {
    return elements.state.workspace +
           (some * teams + getTeamInBlock()) * slotBytes;
  };
  b.ifElse(leadsBlock(), [&] { storeValues(values, getSlot(block)); });
  b.ifElse(elements.isLastToArrive(block / splits, b.index(splits)), [&] {
    use(b.loop(1, splits, loadValues(values, getSlot(first), /*isFresh=*/true),
               [&](Term split, ArrayRef<Term> earlier) {
                 return combiner(earlier,
                                 loadValues(values, getSlot(first + split),
                                            /*isFresh=*/true));
               }));
  });
}
