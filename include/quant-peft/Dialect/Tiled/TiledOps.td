//===- TiledOps.td - Kernels for a tiled accelerator -------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_TILED_TILEDOPS_TD
#define QUANT_PEFT_DIALECT_TILED_TILEDOPS_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "quant-peft/Dialect/Exec/KernelInterface.td"
include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def Tiled_Dialect : Dialect {
  let name = "tiled";
  let cppNamespace = "::mlir::quant_peft::tiled";
  let summary = "Kernels for an accelerator with a small local memory";
  let description = [{
    A kernel runs a *grid* of blocks. Each step copies blocks of arrays into local
    buffers, computes on them a *tile* at a time, and copies a block of the result out.

    ```mlir
    %y = tiled.grid [%n, 512] block [64, 512] order [0, 1] memory 1048576 align 32
        sizes(%n) -> tensor<?x512xf32> {
      %in = tiled.alloc 2 at 0 : <64x512xf32>
      %out = tiled.alloc 2 at 262144 : <64x512xf32>
      tiled.copy_in %x at affine_map<(i, j) -> (i, j)> to %in : tensor<?x512xf32>, <64x512xf32>
      tiled.wait %in : <64x512xf32>
      tiled.tiles [8, 128] {
      ^bb0(%top: index, %left: index):
        tiled.compute {
        ^bb0(%row: index, %column: index):
          %a = tiled.load %in : <64x512xf32>
          %b = arith.mulf %a, %a : f32
          tiled.store %b, %out : <64x512xf32>
        }
      }
      tiled.copy_out %out at affine_map<(i, j) -> (i, j)> : <64x512xf32>
      tiled.wait %out : <64x512xf32>
    }
    ```
  }];
  let dependentDialects = ["::mlir::quant_peft::QuantPeftDialect"];
  let useDefaultTypePrinterParser = 1;
}

def Tiled_BufferType : TypeDef<Tiled_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "an array in local memory";
  let description = [{
    It has an axis for each of the grid's, and a static shape that is not empty. An element
    takes at least a byte.
  }];
  let parameters = (ins "RankedTensorType":$contents);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    ArrayRef<int64_t> getShape() const { return getContents().getShape(); }
    Type getElementType() const { return getContents().getElementType(); }
  }];
}

class Tiled_Op<string mnemonic, list<Trait> traits = []> : Op<Tiled_Dialect, mnemonic, traits>;

class Tiled_RegionOp<string mnemonic, list<Trait> traits>
    : Tiled_Op<mnemonic, !listconcat(traits, [NoTerminator, SingleBlock])> {
  let regions = (region SizedRegion<1>:$region);
}

//===----------------------------------------------------------------------===//
// The grid
//===----------------------------------------------------------------------===//

def Tiled_GridOp : Tiled_RegionOp<"grid",
    [AttrSizedOperandSegments, Exec_KernelOp<["getExtentSource", "verifyInKernel"]>]> {
  let summary = "Runs its body for each block of an array";
  let description = [{
    `order` lists the axes from the slowest to the fastest. Steps may run at the same time
    unless they write the same block. `sizes` are the result's dynamic extents. The body may
    read single elements of arrays with `tensor.extract`, as from a scalar memory.

    `scratch` is for the report: the smallest useful, the reserved and the largest useful
    bytes for what lives only as long as a tile.

    Rules:
    1. There are at least two axes, each with a positive block, and `order` permutes them.
    2. Buffers are aligned, do not overlap, and fit in `memory`.
    3. There is one `copy_out`. An axis that its map leaves out has one block, or comes after
       all others in `order`.
    4. A buffer is not used between a copy and its wait, and each copy has a wait.
    5. A buffer is written before it is read.
    6. A draw follows a seed for its tile.
  }];
  let arguments = (ins Variadic<Index>:$sizes, Variadic<Index>:$extents,
                       DenseI64ArrayAttr:$static_extents, DenseI64ArrayAttr:$block,
                       DenseI64ArrayAttr:$order, ConfinedAttr<I64Attr, [IntPositive]>:$memory,
                       ConfinedAttr<I64Attr, [IntPositive, IntPowerOf2, IntMaxValue<4096>]>:$alignment,
                       OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<3>]>>:$scratch);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = [{
    custom<DynamicIndexList>($extents, $static_extents) `block` $block `order` $order
    `memory` $memory `align` $alignment (`scratch` $scratch^)? (`sizes` `(` $sizes^ `)`)?
    attr-dict-with-keyword `->` type($result) $region
  }];
  let extraClassDeclaration = [{
    int64_t getRank() { return std::ssize(getBlock()); }
    SmallVector<OpFoldResult> getMixedExtents();
    bool hasOneBlock(int64_t axis);
    CopyOutOp getCopyOut();
    /// Whether the steps along `axis` write the same block, and so run in order.
    bool isSequential(int64_t axis);
    /// Up to the end of the last buffer.
    int64_t getUsedBytes();
    /// What is copied in and out if the grid has this `block` and `order`. A block stays in
    /// local memory for as long as consecutive steps want it, and an element takes its own bits.
    double countMovedBytes(ArrayRef<int64_t> block, ArrayRef<int64_t> order);
    /// The multiplications and additions of its dots, or without any its ops on elements.
    double countOperations();
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Tiled_AllocOp : Tiled_Op<"alloc", [HasParent<"GridOp">]> {
  let summary = "A buffer at an offset into local memory";
  let description = [{
    It has one or two slots. With two, the copies of one step overlap the work of another. A
    buffer that no copy fills keeps its contents through the steps that write one block of the
    result. A `zeroed` one starts as zeros for each such block.
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntMinValue<1>, IntMaxValue<2>]>:$slots,
                       ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<0x1000000000000>]>:$offset,
                       UnitAttr:$zeroed);
  let results = (outs Tiled_BufferType:$result);
  let assemblyFormat = "$slots `at` $offset (`zeroed` $zeroed^)? attr-dict `:` type($result)";
  let extraClassDeclaration = [{
    /// Of all slots, each of which is aligned.
    int64_t getBytes();
    /// Whether no copy uses it, and yet several ops of a step do.
    bool isAccumulator();
  }];
}

def Tiled_CopyInOp : Tiled_Op<"copy_in", [HasParent<"GridOp">]> {
  let summary = "Starts copying a block of an array to a buffer";
  let description = [{
    The map takes the step's position in the grid. For each axis of the array it gives the
    number of the block, which is as long as the buffer is on that axis of the grid, or else
    the constant index of one element. What lies outside the array is left as it is. With
    `picking`, the number of the block on the grid's first axis is looked up in those ids.

    Rules:
    1. The map goes from the grid's axes to the array's. Each result is a constant within the
       array, or an axis that no other result names.
    2. The buffer has an extent of 1 on the other axes.
    3. There is an id for each element of the grid's first axis, whose blocks have one element.
  }];
  let arguments = (ins AnyRankedTensor:$source, AffineMapAttr:$map, Tiled_BufferType:$buffer,
                       Optional<1DTensorOf<[I32]>>:$ids);
  let assemblyFormat = [{
    $source `at` $map (`picking` `(` $ids^ `:` type($ids) `)`)? `to` $buffer attr-dict
    `:` type($source) `,` type($buffer)
  }];
  let hasVerifier = 1;
}

def Tiled_CopyOutOp : Tiled_Op<"copy_out", [HasParent<"GridOp">]> {
  let summary = "Starts copying a buffer to a block of the grid's result";
  let description = "The reverse of `copy_in`, with its rules.";
  let arguments = (ins Tiled_BufferType:$buffer, AffineMapAttr:$map);
  let assemblyFormat = "$buffer `at` $map attr-dict `:` type($buffer)";
  let hasVerifier = 1;
}

def Tiled_WaitOp : Tiled_Op<"wait", [HasParent<"GridOp">]> {
  let summary = "Waits for the copy into or out of a buffer";
  let arguments = (ins Tiled_BufferType:$buffer);
  let assemblyFormat = "$buffer attr-dict `:` type($buffer)";
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

def Tiled_TilesOp : Tiled_RegionOp<"tiles", [HasParent<"GridOp">]> {
  let summary = "Runs its body for each tile of the step's block";
  let description = [{
    In row-major order, and only for tiles that touch the array. The body takes the coordinates
    of the tile's first element within the grid's extents.

    With `first` or `last`, it runs only in that one of the steps that write a block of the
    result, and takes one tile along each axis that the result lacks. So these start and finish
    an accumulator.

    Rules: the tile has the block's rank, and divides it; `first` excludes `last`.
  }];
  let arguments = (ins DenseI64ArrayAttr:$shape, UnitAttr:$first, UnitAttr:$last);
  let assemblyFormat = [{
    (`first` $first^)? (`last` $last^)? $shape attr-dict-with-keyword $region
  }];
  let extraClassDeclaration = [{
    bool runsOnce() { return getFirst() || getLast(); }
    /// Whether it takes only one tile along `axis`, however many there are.
    bool skips(int64_t axis);
  }];
  let hasVerifier = 1;
}

def Tiled_ComputeOp : Tiled_RegionOp<"compute", [HasParent<"TilesOp">]> {
  let summary = "Runs its body for all elements of the tile at once";
  let description = [{
    The body takes an element's coordinates, and has scalar `arith` and `math` ops,
    `cf.assert`, and the ops below. Elements outside the grid's extents have no effect.

    With `along`, it runs only along those two axes, from the tile's first element. The second
    is that of a TPU's lanes.

    Rule: `along` names two different axes of the grid.
  }];
  let arguments = (ins OptionalAttr<ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<2>]>>:$along);
  let assemblyFormat = "(`along` $along^)? attr-dict-with-keyword $region";
  let extraClassDeclaration = [{
    /// `along`, or else all.
    SmallVector<int64_t> getAxes();
    /// That of the tile, with 1 on the other axes.
    SmallVector<int64_t> getShape();
  }];
  let hasVerifier = 1;
}

class Tiled_AccessOp<string mnemonic> : Tiled_Op<mnemonic, [HasParent<"ComputeOp">,
    TypesMatchWith<"the value has the buffer's element type", "buffer", "value",
                   "::llvm::cast<BufferType>($_self).getElementType()">]> {
  let hasVerifier = 1;
}
defvar everySyntax = " (`every` $every^)? attr-dict `:` type($buffer)";

def Tiled_LoadOp : Tiled_AccessOp<"load"> {
  let summary = "Reads the element of a buffer that belongs to the current coordinates";
  let description = [{
    On each axis that is the coordinate, divided by any `every`, modulo the buffer's extent. So
    a buffer may hold a block, one tile, a value per group, or one value for a whole axis.

    Rule: on each axis the buffer has an extent of 1, or holds the groups of whole tiles.
  }];
  let arguments = (ins Tiled_BufferType:$buffer, OptionalAttr<DenseI64ArrayAttr>:$every);
  let results = (outs AnyType:$value);
  let assemblyFormat = !strconcat("$buffer", everySyntax);
}

def Tiled_StoreOp : Tiled_AccessOp<"store"> {
  let summary = "Writes the element that `load` would read";
  let description = "Rule: the buffer holds whole tiles.";
  let arguments = (ins AnyType:$value, Tiled_BufferType:$buffer);
  let assemblyFormat = "$value `,` $buffer attr-dict `:` type($buffer)";
}

def Tiled_KeepExtremeOp : Tiled_AccessOp<"keep_extreme"> {
  let summary = "Replaces the element that `load` would read by a value of larger magnitude";
  let description = [{
    NaN is the largest. The buffer gets the magnitude, or if `signed` the first value that has
    it.

    Rules: that of `load`; the value is an `f32`; a signed group runs along one axis.
  }];
  let arguments = (ins F32:$value, Tiled_BufferType:$buffer,
                       OptionalAttr<DenseI64ArrayAttr>:$every, UnitAttr:$is_signed);
  let assemblyFormat = !strconcat("(`signed` $is_signed^)? $value `,` $buffer", everySyntax);
  let extraClassDeclaration = [{
    /// Those along which elements of one tile meet.
    SmallVector<int64_t> findReducedAxes();
  }];
}

//===----------------------------------------------------------------------===//
// Combining elements
//===----------------------------------------------------------------------===//

def Tiled_DotOp : Tiled_Op<"dot", [HasParent<"TilesOp">]> {
  let summary = "Multiplies two matrices of one tile";
  let description = [{
    `axes` are the grid's axes for the rows, the contraction and the columns. Only the part of the
    contraction that lies within the grid's extents is summed, in no set order.

    Rules:
    1. The axes differ. Each buffer has the tile's extents on its two axes, and 1 on all others.
    2. The factors are both `bf16` or both `f32`, and the product is `f32`; or all are `f64`.
  }];
  let arguments = (ins Tiled_BufferType:$lhs, Tiled_BufferType:$rhs, Tiled_BufferType:$product,
                       ConfinedAttr<DenseI64ArrayAttr, [DenseArrayCount<3>]>:$axes);
  let assemblyFormat = [{
    $lhs `,` $rhs `to` $product `axes` $axes attr-dict `:` type($lhs) `,` type($rhs) `,` type($product)
  }];
  let hasVerifier = 1;
}

def Tiled_ReduceOp : Tiled_Op<"reduce", [HasParent<"TilesOp">]> {
  let summary = "Combines the values of a tile into an accumulator";
  let description = [{
    It reduces the axes on which the accumulator has an extent of 1, in no set order, and leaves
    out what lies outside the grid's extents. NaN propagates. Integers are signed, and of
    booleans true is the larger.

    Rules:
    1. The kind is `add`, `min` or `max`. The buffers hold floats, or integers of up to 32 bits,
       of one type. Booleans are not added.
    2. The values have the shape of a tile. On each axis the accumulator has an extent of 1, or
       holds whole tiles.
  }];
  let arguments = (ins QuantPeft_ScatterKindAttr:$kind, Tiled_BufferType:$values,
                       Tiled_BufferType:$accumulator);
  let assemblyFormat = [{
    $kind $values `into` $accumulator attr-dict `:` type($values) `,` type($accumulator)
  }];
  let extraClassDeclaration = [{
    static bool canCombine(ScatterKind kind, Type element);
    bool reduces(int64_t axis) { return getAccumulator().getType().getShape()[axis] == 1; }
  }];
  let hasVerifier = 1;
}

def Tiled_ScatterOp : Tiled_Op<"scatter", [HasParent<"GridOp">, SingleBlock]> {
  let summary = "Applies a block of updates to a block of a line, in order";
  let description = [{
    The updates and their targets lie along the grid's first axis, and the line along its last. A
    target is a coordinate on that last axis; one outside the step's block is passed over. The
    region combines an old value and an update with scalar ops.

    Rule: each buffer holds one block of its axis. Targets are indices, and the updates, the line
    and the region's values have one type.
  }];
  let arguments = (ins Tiled_BufferType:$updates, Tiled_BufferType:$targets, Tiled_BufferType:$line);
  let regions = (region SizedRegion<1>:$combiner);
  let assemblyFormat = [{
    $updates `at` $targets `into` $line `:` type($updates) `,` type($targets) `,` type($line)
    attr-dict-with-keyword $combiner
  }];
  let hasRegionVerifier = 1;
}

def Tiled_YieldOp : Tiled_Op<"yield", [Pure, Terminator, HasParent<"ScatterOp">]> {
  let summary = "Gives the value that replaces the old one";
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

//===----------------------------------------------------------------------===//
// Random bits
//===----------------------------------------------------------------------===//

def Tiled_PrngSeedOp : Tiled_Op<"prng_seed", [HasParent<"TilesOp">]> {
  let summary = "Starts the stream of a key";
  let description = "Rule: there are as many words as a key of that generator has.";
  let arguments = (ins QuantPeft_GeneratorAttr:$generator, Variadic<I32>:$words);
  let assemblyFormat = "$generator $words attr-dict";
  let hasVerifier = 1;
}

def Tiled_PrngRandomBitsOp : Tiled_Op<"prng_random_bits", [HasParent<"TilesOp">]> {
  let summary = "Fills a buffer from the stream";
  let description = [{
    It takes the next words, in row-major order. With `at` the buffer is instead a tile of a
    larger sample: its first word has that position in the stream, and its axes those strides.

    Rules:
    1. The buffer has the shape of a tile, and holds `i32`, or `i64` unless the key is a Pallas
       key.
    2. With a position there is a stride for each axis.
  }];
  let arguments = (ins Tiled_BufferType:$buffer, Variadic<Index>:$place);
  let assemblyFormat = "$buffer (`at` $place^)? attr-dict `:` type($buffer)";
  let extraClassDeclaration = [{
    /// Null without `at`.
    Value getPosition() { return getPlace().empty() ? Value() : getPlace().front(); }
    ValueRange getStrides() { return getPlace().drop_front(!getPlace().empty()); }
    /// The last before it, or null.
    PrngSeedOp findSeed();
    /// The words that draws without a position have taken since the seed.
    int64_t countEarlierWords();
  }];
  let hasVerifier = 1;
}

class Tiled_CipherOp<string mnemonic, string name, dag counter, dag block>
    : Tiled_Op<mnemonic, [Pure, Exec_ScalarOp]> {
  let summary = "The block function " # name # ", for one element";
  let arguments = !con((ins I32:$k0, I32:$k1), counter);
  let results = block;
  let assemblyFormat = "operands attr-dict";
}

def Tiled_ThreefryOp : Tiled_CipherOp<"threefry", "Threefry-2x32-20",
    (ins I32:$c0, I32:$c1), (outs I32:$w0, I32:$w1)>;
def Tiled_PhiloxOp : Tiled_CipherOp<"philox", "Philox-4x32-10",
    (ins I32:$c0, I32:$c1, I32:$c2, I32:$c3), (outs I32:$w0, I32:$w1, I32:$w2, I32:$w3)>;

#endif // QUANT_PEFT_DIALECT_TILED_TILEDOPS_TD
