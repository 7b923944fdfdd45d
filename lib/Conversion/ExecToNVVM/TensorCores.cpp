//===- TensorCores.cpp - Fragments, and their products --------------------===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#include "TensorCores.h"

#include "quant-peft/Analysis/LinalgMatchers.h"
#include "quant-peft/Codegen/Builders/Codes.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::quant_peft;
using exec::FragmentsAttr;

static StringRef spell(Type type) { return type.isF16() ? "f16" : "bf16"; }

//===----------------------------------------------------------------------===//
// Floats as terms
//===----------------------------------------------------------------------===//

Type TensorCores::findNarrowType(Value tensor) {
  while (true) {
    tensor = exec::getViewedTensor(tensor);
    if (std::optional<MappedOperand> source = matchRearrangement(tensor))
      tensor = source->tensor;
    else if (Value narrow = matchUnary<arith::ExtFOp>(tensor))
      tensor = narrow;
    else
      return getElementTypeOrSelf(tensor);
  }
}

Type TensorCores::chooseType(ValueRange tensors) {
  Builder types(tensors.front().getContext());
  return llvm::all_of(
             tensors,
             [](Value tensor) { return findNarrowType(tensor).isF16(); })
             ? types.getF16Type()
             : types.getBF16Type();
}

int64_t TensorCores::countTerms(Value tensor) const {
  Type narrow = findNarrowType(tensor);
  return narrow == type ? 1 : narrow.isF16() ? 2 : 3;
}

Term TensorCores::roundPair(Term first, Term second) {
  return b
      .emitPtx("cvt.rn." + spell(type) + "x2.f32 $0, $1, $2;", "=r,f,f", word,
               {second, first}, /*hasEffects=*/false)
      .front();
}

/// A first term of bf16 is cut off, since rounding it up could overflow. The
/// later terms of an infinity are NaN.
Fragment TensorCores::splitPair(Term first, Term second, int64_t terms) {
  Fragment pairs;
  auto widen = [&](Term half) {
    return b.fromBits(half.to(b.getI16Type()), type);
  };
  while (std::ssize(pairs) < terms) {
    Term pair = type.isBF16() && pairs.empty() && terms > 1
                    ? first.bitcast(word).shiftRightLogical(16) |
                          (second.bitcast(word) & 0xffff0000)
                    : roundPair(first, second);
    first = first - widen(pair);
    second = second - widen(pair >> 16);
    pairs.push_back(pair);
  }
  return pairs;
}

void TensorCores::storeTerms(Term values, int64_t terms, Address to,
                             int64_t distance) {
  auto vector = dyn_cast<VectorType>(values.getType());
  int64_t lanes = vector ? vector.getNumElements() : 1;
  if (terms == 1)
    return b.store(values, type, to, std::min(lanes * 2, vectorBytes));
  SmallVector<Fragment, 4> pairs;
  for (int64_t lane = 0; lane < lanes; lane += 2)
    pairs.push_back(splitPair(b.getLanes(values, lane, 1),
                              b.getLanes(values, lane + 1, 1), terms));
  for (int64_t term : llvm::seq(terms))
    b.store(b.fillLanes(
                word, std::ssize(pairs),
                [&](Term pair) { return pairs[*pair.getConstant()][term]; }),
            lanes == 1 ? b.getI16Type() : word, to + term * distance,
            std::min(lanes * 2, vectorBytes));
}

//===----------------------------------------------------------------------===//
// Codes as floats
//===----------------------------------------------------------------------===//

/// `(bits & mask) ^ flipped` on both halves, in one instruction.
Term TensorCores::combineBits(Term bits, int64_t mask, Term flipped) {
  return b
      .emitPtx("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", word,
               {bits, repeatBits(mask), flipped}, /*hasEffects=*/false)
      .front();
}

Term TensorCores::repeatHalf(double value) {
  return repeatBits(static_cast<int64_t>(
      FloatAttr::get(type, value).getValue().bitcastToAPInt().getZExtValue()));
}

Term TensorCores::multiplyAddPairs(Term lhs, double factor, Term addend) {
  return b
      .emitPtx("fma.rn." + spell(type) + "x2 $0, $1, $2, $3;", "=r,r,r,r", word,
               {lhs, repeatHalf(factor), addend}, /*hasEffects=*/false)
      .front();
}

/// `amount` is an f32, or null.
Term TensorCores::subtractPairs(Term pair, Term amount) {
  if (!amount)
    return pair;
  return multiplyAddPairs(b.toBits(amount, type).zeroExtend(word) * 0x10001, -1,
                          pair);
}

/// Puts the fields of each code into the mantissa of the power of two whose
/// last place is 1, and subtracts that, the bias and any zero point. All of it
/// is exact.
Term TensorCores::decodePair(ArrayRef<Field> fields, int64_t bits,
                             Term zeroPoint) {
  const int64_t bias = 1 << (bits - 1),
                pattern = type.isF16() ? 0x6400 : 0x4300,
                power = type.isF16() ? 1024 : 128;
  const Field &lowest = fields.front();
  if (type.isF16() && fields.size() == 1) {
    // The mantissa has room for any field of a byte where it is.
    int64_t byte = lowest.bit / 8, place = lowest.bit % 8;
    return multiplyAddPairs(
        combineBits(lowest.word.shiftRightLogical(byte * 8),
                    lowest.plane.getMask() << place, repeatBits(pattern)),
        1.0 / (1 << place),
        subtractPairs(repeatHalf(static_cast<double>(-(power >> place) - bias)),
                      zeroPoint));
  }
  if (bits == 8) {
    // Seven bits fit. The eighth decides whether 128 or 256 is subtracted.
    Term codes = lowest.word.shiftRightLogical(lowest.bit);
    return subtractPairs(
        multiplyAddPairs(combineBits(codes, bias, repeatBits(pattern | bias)),
                         -1, combineBits(codes, bias - 1, repeatBits(pattern))),
        zeroPoint);
  }
  Term pair = repeatBits(pattern);
  for (const auto &[plane, codes, bit] : fields)
    pair = combineBits(bit < plane.firstBit
                           ? codes << (plane.firstBit - bit)
                           : codes.shiftRightLogical(bit - plane.firstBit),
                       plane.getMask() << plane.firstBit, pair);
  return multiplyAddPairs(
      pair, 1,
      subtractPairs(repeatHalf(static_cast<double>(-power - bias)), zeroPoint));
}

/// What the terms before `term` leave of `level`, rounded to 16 bits.
float TensorCores::getPiece(float level, int64_t term) const {
  float piece = 0;
  for (int64_t taken = 0; taken <= term; ++taken) {
    level -= piece;
    piece = FloatAttr::get(type, level).getValue().convertToFloat();
  }
  return piece;
}

int64_t TensorCores::countTerms(SchemeAttr scheme) const {
  if (!scheme.hasTable())
    return scheme.hasMinimum() ? 2 : 1;
  int64_t terms = type.isF16() ? 2 : 3;
  while (terms > 1 &&
         llvm::all_of(scheme.getValue().getTable(), [&](float level) {
           return getPiece(level, terms - 1) == 0;
         }))
    --terms;
  return terms;
}

/// Each half of a warp holds the table of one term, an entry to a thread.
Term TensorCores::getTableEntry(SchemeAttr scheme, Term lane, int64_t term) {
  auto pieces =
      llvm::map_to_vector(scheme.getValue().getTable(),
                          [&](float level) { return getPiece(level, term); });
  return b.toBits(selectFrom(b, pieces, lane % pieces.size()), type)
      .zeroExtend(word);
}

Term TensorCores::lookUpPair(Term codes, int64_t bit, Term entry) {
  return b.readLane(entry, codes.shiftRightLogical(bit)) |
         b.readLane(entry, codes.shiftRightLogical(bit + 16)) << 16;
}

/// Each run is loaded when it is first needed, which saves registers.
Term TensorCores::Record::getWord(const exec::BitPlane &plane, int64_t word) {
  int64_t size = FragmentsAttr::getRun(plane), first = word - word % size;
  Term &run = runs[first];
  if (!run)
    run = cores.b.load(cores.word, size, record + lane * (size * 4) + first * 4,
                       size * 4);
  return size == 1 ? run : cores.b.getLanes(run, word % size, 1);
}

SmallVector<TensorCores::Field, 3>
TensorCores::Record::getFields(int64_t column, int64_t slot) {
  return llvm::map_to_vector<3>(
      exec::BitPlane::split(layout.getBits()),
      [&](const exec::BitPlane &plane) {
        auto [word, bit] = layout.locate(plane, column, slot);
        return Field{plane, getWord(plane, word), bit};
      });
}

Fragment TensorCores::Record::decode(int64_t tile, int64_t term,
                                     std::array<Term, 2> zeroPoints) {
  SchemeAttr scheme = layout.getScheme();
  if (scheme.hasMinimum() && term > 0)
    return Fragment(4, cores.repeatHalf(1));
  if (scheme.hasMinimum())
    zeroPoints.fill(
        cores.b.constant(cores.b.getF32Type(), scheme.getMinCode()));
  Term entry =
      scheme.hasTable() ? cores.getTableEntry(scheme, lane, term) : Term();
  Fragment operand;
  // The registers hold the near and the far columns, of each half of the depth.
  for (int64_t slot : {0, 8}) {
    for (int64_t column : {0, 8}) {
      auto fields = getFields(column, tile * FragmentsAttr::tileSlots + slot);
      operand.push_back(
          entry ? cores.lookUpPair(fields[0].word, fields[0].bit, entry)
                : cores.decodePair(fields, layout.getBits(),
                                   zeroPoints[column / 8]));
    }
  }
  return operand;
}

Fragment TensorCores::Record::decodeBytes(int64_t tile, int64_t term,
                                          std::array<Term, 2> zeroPoints) {
  constexpr int64_t ones = 0x01010101, signs = 0x80 * ones;
  CudaBuilder &b = cores.b;
  SchemeAttr scheme = layout.getScheme();
  if (term > 0)
    return Fragment(2, b.constant(cores.word, ones));
  Fragment operand;
  for (int64_t column : {0, 8}) {
    Term bytes = b.constant(cores.word, 0);
    for (int64_t slot : {0, 8})
      for (const auto &[plane, codes, bit] :
           getFields(column, tile * FragmentsAttr::tileSlots + slot))
        bytes =
            bytes | (codes.shiftRightLogical(bit) & plane.getMask() * 0x10001)
                        << (slot + plane.firstBit);
    Term bias =
        b.constant(cores.word, scheme.hasMinimum() ? 0 : layout.getCodeBias());
    if (Term zeroPoint = zeroPoints[column / 8])
      bias = bias + zeroPoint.to(cores.word);
    // With its top bit set, no byte borrows from the next.
    operand.push_back(layout.getBits() == 8
                          ? bytes ^ signs
                          : ((bytes | signs) - bias * ones) ^ signs);
  }
  return operand;
}

//===----------------------------------------------------------------------===//
// Products
//===----------------------------------------------------------------------===//

static Type getStruct(Type member) {
  return LLVM::LLVMStructType::getLiteral(member.getContext(),
                                          SmallVector<Type>(4, member));
}

static Fragment unpack(CudaBuilder &b, Value packed) {
  return llvm::map_to_vector(llvm::seq<int64_t>(4), [&](int64_t index) {
    return b.term(Value(LLVM::ExtractValueOp::create(b, packed, index)));
  });
}

Fragment TensorCores::loadMatrices(Address row, bool transposes) {
  return unpack(b, NVVM::LdMatrixOp::create(
                       b, getStruct(word), row, 4,
                       transposes ? NVVM::MMALayout::col : NVVM::MMALayout::row,
                       b.getAttr<NVVM::LdStMatrixShapeAttr>(8, 8),
                       NVVM::LdStMatrixEltType::B16));
}

Fragment TensorCores::multiply(ArrayRef<Term> a, ArrayRef<Term> rhs,
                               ArrayRef<Term> sums) {
  // NVVM wants pairs of f16 as vectors, and pairs of bf16 as integers.
  auto asOperand = [&](ArrayRef<Term> registers) {
    return llvm::map_to_vector(registers, [&](Value pair) -> Value {
      return type.isF16()
                 ? LLVM::BitcastOp::create(b, VectorType::get(2, type), pair)
                 : pair;
    });
  };
  NVVM::MMATypes kind =
      type.isF16() ? NVVM::MMATypes::f16 : NVVM::MMATypes::bf16;
  return unpack(b,
                NVVM::MmaOp::create(
                    b, getStruct(b.getF32Type()), asOperand(a), asOperand(rhs),
                    llvm::to_vector_of<Value>(sums), {16, 8, 16}, std::nullopt,
                    std::nullopt, std::array{kind, kind},
                    std::array{NVVM::MMALayout::row, NVVM::MMALayout::col}));
}

/// Products below the last bit of an f32 are left out. Tensor cores truncate as
/// they add, so they get the smallest first, and `sums` never. If the later
/// terms give no finite sum, then neither does the first, which alone is right.
Fragment TensorCores::multiplyTerms(ArrayRef<Fragment> a,
                                    ArrayRef<Fragment> rhs,
                                    ArrayRef<Term> sums) {
  constexpr size_t mostTerms = 3;
  Fragment products(4, b.zeros(b.getF32Type(), 1));
  for (size_t order : llvm::reverse(llvm::seq<size_t>(1, mostTerms)))
    for (size_t left : llvm::seq(std::min(order + 1, a.size())))
      if (order - left < rhs.size())
        products = multiply(a[left], rhs[order - left], products);
  if (a.size() + rhs.size() > 2)
    for (Term &product : products)
      product = (product.abs() < INFINITY).select(product, 0);
  products = multiply(a.front(), rhs.front(), products);
  for (auto [product, sum] : llvm::zip(products, sums))
    product = sum + product;
  return products;
}

Fragment TensorCores::multiplyBytes(ArrayRef<Term> a, ArrayRef<Term> rhs) {
  // A sum that starts at the bits of this float needs no conversion.
  Term start = b.constant(b.getF32Type(), 0x1.8p23);
  auto operands = llvm::to_vector_of<Value>(llvm::concat<const Term>(a, rhs));
  operands.push_back(start.bitcast(word));
  Fragment sums = b.emitPtx(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {$0, $1, $2, $3}, "
      "{$4, $5, $6, $7}, {$8, $9}, {$10, $10, $10, $10};",
      "=r,=r,=r,=r,r,r,r,r,r,r,r", SmallVector<Type>(4, word), operands,
      /*hasEffects=*/false);
  for (Term &sum : sums)
    sum = sum.bitcast(b.getF32Type()) - start;
  return sums;
}

Term TensorCores::describe(Address rows) {
  // 8 rows follow each other at 1,024 bytes. A swizzle has no leading offset.
  constexpr int64_t leading = 1LL << 16, stride = 1024LL / 16 << 32,
                    swizzle128 = 1LL << 62;
  Term address =
      b.term(Value(LLVM::PtrToIntOp::create(b, b.getI64Type(), rows)));
  return (address & 0x3ffff) >> 4 | (leading | stride | swizzle128);
}

/// One piece of PTX from the fence to the wait, so that nothing can touch the
/// registers in between.
Fragment
TensorCores::multiplyInWarpGroup(ArrayRef<std::pair<Fragment, Term>> products,
                                 int64_t columns, std::optional<Turns> turns) {
  int64_t numSums = columns / 2;
  SmallVector<std::string> constraints(numSums, "=f");
  SmallVector<Value> operands;
  auto list = [](int64_t first, int64_t count) {
    return llvm::join(llvm::map_to_vector(llvm::seq(first, first + count),
                                          [](int64_t number) {
                                            return "$" + std::to_string(number);
                                          }),
                      ", ");
  };
  if (turns)
    b.syncSome(turns->own, 2 * warpGroupSize);
  std::string text = "wgmma.fence.sync.aligned;\n";
  for (const auto &[a, descriptor] : products) {
    int64_t first = std::ssize(constraints);
    text +=
        llvm::formatv("wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} "
                      "{{{2}}, {{{3}}, {4}, {5}, 1, 1, 0;\n",
                      columns, spell(type), list(0, numSums), list(first, 4),
                      list(first + 4, 1), int(!operands.empty()));
    operands.append(a.begin(), a.end());
    operands.push_back(descriptor);
    constraints.append({"r", "r", "r", "r", "l"});
  }
  text += "wgmma.commit_group.sync.aligned;\n";
  if (turns) {
    text += llvm::formatv("bar.arrive {0}, {1};\n",
                          list(std::ssize(constraints), 1), 2 * warpGroupSize);
    operands.push_back(turns->other);
    constraints.emplace_back("r");
  }
  text += "wgmma.wait_group.sync.aligned 0;";
  return b.emitPtx(text, llvm::join(constraints, ","),
                   SmallVector<Type>(numSums, b.getF32Type()), operands);
}
