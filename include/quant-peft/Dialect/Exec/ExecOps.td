//===- ExecOps.td - Packed data and the plan ---------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_EXEC_EXECOPS_TD
#define QUANT_PEFT_DIALECT_EXEC_EXECOPS_TD

include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "quant-peft/Dialect/Exec/ExecBase.td"
include "quant-peft/Dialect/Exec/KernelInterface.td"
include "quant-peft/Dialect/QuantPeft/AttentionBase.td"

class Exec_Op<string mnemonic, list<Trait> traits = []>
    : Op<Exec_Dialect, mnemonic, traits>;

//===----------------------------------------------------------------------===//
// Packed data
//===----------------------------------------------------------------------===//

class Exec_PackedOp<string mnemonic, list<Trait> traits = []>
    : Exec_Op<mnemonic, !listconcat([Pure], traits)> {
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Exec_PackOp : Exec_PackedOp<"pack"> {
  let summary = "Lays out constant weights for a matmul";
  let description = [{
    `order` lists the axes of `values` as batches, columns, then depth. Scales
    are broadcast to one per column and group.
  }];
  let arguments = (ins AnyStaticShapeTensor:$values, Optional<AnyStaticShapeTensor>:$scale,
                       Exec_PackedLayout:$panels, DenseI64ArrayAttr:$order);
}

def Exec_UnpackOp : Exec_PackedOp<"unpack",
    [Exec_KernelOp<["getPlacement", "getRead", "storesOnce"]>]> {
  let summary = "The `f32` values in panels, as `[batch, column, depth]`";
  let arguments = (ins AnyStaticShapeTensor:$packed, Exec_PackedLayout:$panels);
}

def Exec_TileRowsOp : Exec_PackedOp<"tile_rows",
    [Exec_KernelOp<["getRead", "getExtentSource"]>]> {
  let summary = "Lays out activations in tiles, quantizing them if need be";
  let description = [{
    The result keeps the input's leading axes, which count batches and rows, and
    has the bytes of one row in place of the contracted ones.
  }];
  let arguments = (ins RankedTensorOf<[F32]>:$input, Exec_TilesAttr:$tiles);
}

def Exec_SlabRowsOp : Exec_PackedOp<"slab_rows",
    [Exec_KernelOp<["getRead", "getExtentSource"]>]> {
  let summary = "Lays out activations for tensor cores";
  let description = [{
    The last axis of the input is the depth. It becomes a row of a matmul by
    fragments, with zeros in the slots that pad its groups. The result's type
    says which of the forms of `exec.matmul` that row has. Values are rounded to
    it, except that three `bf16` hold an `f32` exactly.
  }];
  let arguments = (ins RankedTensorOf<[F16, BF16, F32]>:$input, Exec_DepthAttr:$depth);
}

def Exec_MatmulOp : Exec_PackedOp<"matmul",
    [Exec_KernelOp<["getPlacement", "getRead", "getExtentSource", "getCost", "namesLayer"]>]> {
  let summary = "Multiplies activations by packed weights";
  let description = [{
    The `f32` result has the leading axes of `rows`, then axes that count the
    columns.

    With `#exec.panels` the rows are `tiles`. With `#exec.fragments` each is a
    16-bit float per slot, or three such rows on end whose sum is meant, or 256
    bytes per slab. Those start with 128 int8 codes, and the `f32` step of each
    32 follows. In each tile, byte `4 * t + i` has slot `2 * t + i / 2 + i % 2 * 8`.

    If `transposed`, the rows run along the panels' columns and the result along
    their depth, as for the gradient of a layer's input. Tiles of `i8` then
    multiply weights that are rounded again: each 32 along the columns become the
    nearest multiples of `max|w| / 63`.

    With `windows`, the rows are the patches of a convolution, which are read
    where they lie in the image. Each is plain `f32` values, or `i8` records.

    `experts` has the first axes of the result, and says which batch of the
    weights the rows there take. With panels it has one for each row of the result.
    The rows are then stored as tiles of one, and may lack its last axes.
  }];
  let arguments = (ins RankedTensorOf<[I8, F16, BF16, F32]>:$rows,
                       AnyStaticShapeTensor:$packed, Optional<RankedTensorOf<[I32]>>:$experts,
                       OptionalAttr<Exec_TilesAttr>:$tiles,
                       Exec_PackedLayout:$panels, UnitAttr:$transposed, UnitAttr:$windows);
  let extraClassDeclaration = [{
    /// `panels`, or if they are transposed, floats of the shape that they stand for.
    PackedLayout getRightOperand();
    /// Whether `op` multiplies the same rows to a result of the same shape, so
    /// that one kernel can take both block by block.
    bool isTwinOf(Operation *op);
  }];
}

//===----------------------------------------------------------------------===//
// Ops with kernels of their own
//===----------------------------------------------------------------------===//

def Exec_ScatterOp : Exec_Op<"scatter", [NoMemoryEffect, AllTypesMatch<["data", "result"]>,
    AllElementTypesMatch<["data", "updates"]>, AllRanksMatch<["data", "indices", "updates"]>,
    Exec_KernelOp<["getRead", "storesOnce", "getExtentSource", "getCost"]>]> {
  let summary = "A scatter whose indices are known to be in range";
  let description = [{
    The region combines an old value and an update. Extents and `unique` are as
    for `quant_peft.scatter`.
  }];
  let arguments = (ins AnyRankedTensor:$data, RankedTensorOf<[Index]>:$indices,
                       AnyRankedTensor:$updates, SI64Attr:$axis, UnitAttr:$unique);
  let results = (outs AnyRankedTensor:$result);
  let regions = (region SizedRegion<1>:$combiner);
  let assemblyFormat = [{
    $updates `into` $data `at` $indices `axis` $axis (`unique` $unique^)?
    $combiner attr-dict
    `:` type($updates) `,` type($data) `,` type($indices)
  }];
  let hasRegionVerifier = 1;
}

def Exec_AttentionOp : Exec_Op<"attention",
    [Pure, AttrSizedOperandSegments, QuantPeft_AttentionOpInterface,
    Exec_KernelOp<["getPlacement", "getRead", "storesOnce", "getExtentSource", "namesLayer"]>]> {
  let summary = "A `quant_peft.attention` whose extents are known to agree";
  let arguments = QuantPeft_Attention.arguments;
  let results = (outs QuantPeft_NarrowFloatTensor:$result);
  let assemblyFormat = QuantPeft_Attention.syntax;
  let extraClassDeclaration = [{
    /// The largest depth, and the most features, that fit in shared memory.
    static constexpr int64_t maxHeadSize = 256;
  }];
  let hasVerifier = 1;
}

class Exec_AttentionGradientOp<string mnemonic>
    : Exec_Op<mnemonic, [Pure, AttrSizedOperandSegments, QuantPeft_AttentionOpInterface,
                         Exec_KernelOp<["getRead", "getExtentSource", "namesLayer"]>]> {
  let results = (outs RankedTensorOf<[F32]>:$result);
  let hasVerifier = 1;
}

def Exec_QueryGradientOp : Exec_AttentionGradientOp<"query_gradient"> {
  let summary = "The first half of a `quant_peft.attention_gradient`";
  let description = [{
    Each row of the result is the gradient of a query, and then four *statistics*:
    the row's largest score, the inverse of the sum of `exp(score - largest)`, the
    product of `mixed` and `cotangent`, and padding.
  }];
  let arguments = !con(QuantPeft_Attention.arguments,
                       (ins QuantPeft_NarrowFloatTensor:$mixed,
                            QuantPeft_NarrowFloatTensor:$cotangent));
  let assemblyFormat = QuantPeft_Attention.gradientSyntax;
  let extraClassDeclaration = [{
    enum Statistic : uint8_t { Largest, InverseSum, Mean };
    static constexpr int64_t numStatistics = 4;
  }];
}

def Exec_KeyGradientOp : Exec_AttentionGradientOp<"key_gradient"> {
  let summary = "The second half of a `quant_peft.attention_gradient`";
  let description = [{
    Each row of the result is the gradient of a key, and then that of its value.
    `statistics` are those that `exec.query_gradient` gives.
  }];
  let arguments = !con(QuantPeft_Attention.arguments,
                       (ins RankedTensorOf<[F32]>:$statistics,
                            QuantPeft_NarrowFloatTensor:$cotangent));
  let assemblyFormat = !strconcat(QuantPeft_Attention.operandSyntax,
      "`statistics` $statistics `cotangent` $cotangent", QuantPeft_Attention.typeSyntax);
}

def Exec_RecurrenceOp : Exec_Op<"recurrence", [Pure, Exec_KernelOp<["getRead", "getExtentSource", "namesLayer"]>]> {
  let summary = "A `quant_peft.recurrence` whose extents are known to agree";
  let description = [{
    `decay` is the factor itself. The result is `[sequence, head, length, feature]`,
    with the rows of the last state, and then a row for each token.
  }];
  let arguments = (ins Index:$length, 4DTensorOf<[F32]>:$query, 4DTensorOf<[F32]>:$key,
                       4DTensorOf<[F32]>:$value, TensorRankOf<[F32], [5]>:$decay,
                       4DTensorOf<[F32]>:$state, Optional<3DTensorOf<[F32]>>:$erasure);
  let results = (outs 4DTensorOf<[F32]>:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let extraClassDeclaration = [{
    /// The largest depth whose columns fit in registers, or in the first cache.
    static constexpr int64_t maxDepth = 512;
  }];
  let hasVerifier = 1;
}

def Exec_SortOp : Exec_Op<"sort", [Pure, Exec_KernelOp<["getRead", "getExtentSource"]>]> {
  let summary = "A `quant_peft.sort` whose result has room to work in";
  let description = [{
    For each row of the input, the result has two. The first starts with the
    smallest `count` integers, or with all. They are as long as the input's row,
    or else static and more than 16 longer than `count`.
  }];
  let arguments = (ins RankedTensorOf<[I64]>:$input,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$count);
  let results = (outs RankedTensorOf<[I64]>:$result);
  let assemblyFormat = "$input (`first` $count^)? attr-dict `:` type($input) `->` type($result)";
  let extraClassDeclaration = [{
    /// The integers that may arrive at once.
    static constexpr int64_t slack = 16;
  }];
  let hasVerifier = 1;
}

def Exec_HistogramOp : Exec_Op<"histogram", [Pure, Exec_KernelOp<["getRead", "getExtentSource"]>]> {
  let summary = "Counts values, in pieces that threads can share out";
  let description = [{
    Row `i` of the result is for piece `i` of the input. Its first column counts
    the negative values, and column `j + 1` the value `j`. Larger values are not
    counted, and nothing is unless `enabled` holds.
  }];
  let arguments = (ins RankedTensorOf<[I32], [HasAnyRankOfPred<[1]>], "1D tensor">:$input, I1:$enabled,
                       ConfinedAttr<I64Attr, [IntPositive]>:$piece_size);
  let results = (outs 2DTensorOf<[I32]>:$result);
  let assemblyFormat = "$input `by` $piece_size `if` $enabled attr-dict `:` type($input) `->` type($result)";
  let hasVerifier = 1;
}

def Exec_MapGroupsOp : Exec_Op<"map_groups",
    [Pure, Exec_KernelOp<["getPlacement", "getRead", "storesOnce", "getExtentSource"]>]> {
  let summary = "Maps each element by the extreme of its group, while that is in cache";
  let description = [{
    Groups are those of `quant_peft.quantize`: whole `axes`, or stretches of
    `group_size` along a single one. `prepare` takes the largest magnitude in a
    group, or NaN, and yields what `apply` takes after an element. If `signed`,
    it takes the first value that has that magnitude.

    Without `apply`, the result holds what `prepare` yields for each group.
  }];
  let arguments = (ins RankedTensorOf<[F16, BF16, F32]>:$input, DenseI64ArrayAttr:$axes,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$group_size,
                       UnitAttr:$is_signed);
  let results = (outs AnyRankedTensor:$result);
  let regions = (region SizedRegion<1>:$prepare, MaxSizedRegion<1>:$apply);
  let assemblyFormat = [{
    $input `along` $axes (`by` $group_size^)? (`signed` $is_signed^)? attr-dict
    `:` type($input) `->` type($result) `prepare` $prepare (`apply` $apply^)?
  }];
  let hasRegionVerifier = 1;
}

def Exec_TakeOp : Exec_Op<"take", [Pure, AllElementTypesMatch<["table", "result"]>,
    Exec_KernelOp<["getRead", "getExtentSource"]>]> {
  let summary = "The rows of a table at ids that are known to be in range";
  let arguments = (ins RankedTensorOf<[AnyType], [HasAnyRankOfPred<[2]>], "2D tensor">:$table,
                       1DTensorOf<[I32]>:$ids);
  let results = (outs RankedTensorOf<[AnyType], [HasAnyRankOfPred<[2]>], "2D tensor">:$result);
  let assemblyFormat = "$table `[` $ids `]` attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Exec_DrawOp : Exec_Op<"draw", [Pure, AttrSizedOperandSegments,
    Exec_KernelOp<["getPlacement", "storesOnce", "getExtentSource"]>]> {
  let summary = "Random words that a tiled kernel takes from a seeded generator";
  let description = [{
    The result is cut into units of the shape `unit`, where 0 stands for a whole
    axis. The region takes the position of a unit, and yields its key as an `i64`.
    The unit holds that key's stream from `first` on, in row-major order. Either
    all of `unit` is positive, or it is ones and then zeros.

    `block` is the block that the program asked for.
  }];
  let arguments = (ins Variadic<Index>:$sizes, Optional<Index>:$first,
                       QuantPeft_GeneratorAttr:$generator, DenseI64ArrayAttr:$unit,
                       OptionalAttr<DenseI64ArrayAttr>:$block);
  let results = (outs RankedTensorOf<[I32, I64]>:$result);
  let regions = (region SizedRegion<1>:$key);
  let assemblyFormat = [{
    $generator (`sizes` `(` $sizes^ `)`)? (`from` $first^)? `unit` $unit (`block` $block^)?
    attr-dict `:` type($result) $key
  }];
  let hasRegionVerifier = 1;
}

//===----------------------------------------------------------------------===//
// The plan

//===----------------------------------------------------------------------===//

def Exec_YieldOp : Exec_Op<"yield",
    [Pure, Terminator, ReturnLike,
     ParentOneOf<["GlobalOp", "EntryOp", "ScatterOp", "MapGroupsOp", "DrawOp"]>]> {
  let summary = "Ends a region";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Exec_GlobalOp : Exec_Op<"global", [Symbol, IsolatedFromAbove]> {
  let summary = "A tensor in the weights section";
  let description = [{
    The body says how to compute it from weights and constants, which happens
    when the file is written. An `external` one is left out of the file.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, ConfinedAttr<I64Attr, [IntNonNegative]>:$offset,
                       UnitAttr:$external);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "(`external` $external^)? $sym_name `at` $offset attr-dict-with-keyword $body";
  let extraClassDeclaration = [{
    Value getValue() { return getBody().front().getTerminator()->getOperand(0); }
  }];
  let hasRegionVerifier = 1;
}

def Exec_ConstantOp : Exec_Op<"constant",
    [Pure, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "A global, as a tensor or as a buffer";
  let arguments = (ins FlatSymbolRefAttr:$global);
  let results = (outs AnyTypeOf<[AnyStaticShapeTensor, Exec_BufferType]>:$result);
  let assemblyFormat = "$global attr-dict `:` type($result)";
}

def Exec_EntryOp : Exec_Op<"entry", [Symbol, IsolatedFromAbove]> {
  let summary = "The plan of one function that callers see";
  let description = [{
    Both regions take the dynamic extents of the inputs, in order. `sizes`
    checks them with `cf.assert`, and yields the bytes of arena needed and then
    the dynamic extents of the results. `body` takes a buffer for each input and
    result after the extents, and launches the kernels. Both become machine
    code, so they may use any `arith` op, and `body` any `scf` op.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<FunctionType>:$signature,
                       DictArrayAttr:$input_attrs, DictArrayAttr:$result_attrs);
  let regions = (region SizedRegion<1>:$sizes, SizedRegion<1>:$body);
  let assemblyFormat = [{
    $sym_name $signature attr-dict-with-keyword `sizes` $sizes `body` $body
  }];
  let extraClassDeclaration = [{
    /// The messages of the checks in `sizes`, then of those in each launch.
    SmallVector<StringRef> getRequirements();
  }];
  let hasRegionVerifier = 1;
}

def Exec_ArenaOp : Exec_Op<"arena", [Pure]> {
  let summary = "The buffer at a byte offset into the arena";
  let arguments = (ins Index:$offset);
  let results = (outs Exec_BufferType:$result);
  let assemblyFormat = "$offset attr-dict";
}

def Exec_CopyOp : Exec_Op<"copy"> {
  let summary = "Copies bytes between buffers";
  let arguments = (ins Exec_BufferType:$source, Exec_BufferType:$target, Index:$size);
  let assemblyFormat = "$source `to` $target `bytes` $size attr-dict";
}

def Exec_ReadFlagOp : Exec_Op<"read_flag"> {
  let summary = "The boolean in a buffer, once all earlier launches are done";
  let arguments = (ins Exec_BufferType:$buffer);
  let results = (outs I1:$result);
  let assemblyFormat = "$buffer attr-dict";
}

def Exec_LaunchOp : Exec_Op<"launch",
    [AttrSizedOperandSegments, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a kernel to completion";
  let description = [{
    A kernel is a private function from tensors and indices to one tensor.
    `inputs` has a buffer for each of its tensors. `extents` follows its
    arguments too, with each index and each dynamic extent of each tensor.

    If the kernel ends in `tensor.insert_slice` or in a loop of insertions, it
    writes only those elements, and `output` must already hold the destination.
    An input may be `output` itself if its argument has `exec.in_place`.

    `checks` has a message for each `cf.assert` in the kernel. If one fails, the
    entry ends there and reports it.

    A launch that is `beside` the one before does not depend on it, and the two
    may run as one. A `prologue` gives the rows of the matmuls that follow in
    this way, and nothing else reads those, so they need not be stored.
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, Variadic<Exec_BufferType>:$inputs,
                       Exec_BufferType:$output, Variadic<Index>:$extents,
                       OptionalAttr<StrArrayAttr>:$checks, UnitAttr:$beside, UnitAttr:$prologue);
  let assemblyFormat = [{
    (`beside` $beside^)? (`prologue` $prologue^)? $kernel `(` $inputs `)` `->` $output (`extents` `[` $extents^ `]`)?
    (`checks` $checks^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// The launch before this one in its block, or null.
    LaunchOp getEarlier();
  }];
  let hasVerifier = 1;
}

#endif // QUANT_PEFT_DIALECT_EXEC_EXECOPS_TD
