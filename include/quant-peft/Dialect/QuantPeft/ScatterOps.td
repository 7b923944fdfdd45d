//===- ScatterOps.td - Scatter -----------------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_SCATTEROPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_SCATTEROPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def QuantPeft_ScatteredTensor : RankedTensorOf<[I1, I8, I16, I32, I64, F16, BF16, F32, F64]>;

def QuantPeft_ScatterOp : QuantPeft_CheckedOp<"scatter", [AllTypesMatch<["data", "result"]>]> {
  let summary = "Writes updates at indices along one axis";
  let description = [{
    `torch.scatter` and ONNX's ScatterElements. Starts from `data`, and takes the
    positions of `indices` in row-major order. The target of each is that
    position with its coordinate on `axis` replaced by the index, and the update
    at the position is combined into it. So among duplicates the last wins,
    unless `unique` promises that there are none. Surplus updates are ignored.

    Integers wrap. `add` and `mul` on 16-bit floats accumulate in `f32` and round
    once. `min` and `max` propagate NaN, and keep the old value on a tie; `umin`
    and `umax` read integers as unsigned.

    An index outside `[0, n)` is a run-time error. With `wrap_negative` the range
    is `[-n, n)`, as in ONNX.

    Rules, in which rank 0 counts as the shape `[1]`:
    1. `axis` lies in `[-rank, rank)`.
    2. `updates` has the element type of `data`.
    3. `umin` and `umax` take integers, and booleans can only be replaced.
    4. Unless `indices` is empty, all ranks are equal.
    5. Unless `indices` is empty, it is no larger than `updates` on any axis, and
       no larger than `data` on any but `axis`.

    ```mlir
    %y = quant_peft.scatter add %updates into %data at %indices axis 1
        : tensor<2x2xf32>, tensor<?x3xf32>, tensor<2x2xi32>
    ```
  }];
  let arguments = (ins QuantPeft_ScatteredTensor:$data, RankedTensorOf<[I32, I64]>:$indices,
                       QuantPeft_ScatteredTensor:$updates, QuantPeft_ScatterKindAttr:$kind,
                       SI64Attr:$axis, UnitAttr:$wrap_negative, UnitAttr:$unique);
  let results = (outs QuantPeft_ScatteredTensor:$result);
  let assemblyFormat = [{
    $kind $updates `into` $data `at` $indices `axis` $axis
    oilist(`wrap_negative` $wrap_negative | `unique` $unique) attr-dict
    `:` type($updates) `,` type($data) `,` type($indices)
  }];
  let extraClassDeclaration = [{
    /// Whether the type of the indices shows that there are none.
    bool hasNoIndices() { return llvm::is_contained(getIndices().getType().getShape(), 0); }
    int64_t getPositiveAxis() {
      return getAxis() < 0 ? getAxis() + std::max<int64_t>(getType().getRank(), 1) : getAxis();
    }
  }];
  let hasVerifier = 1;
  let hasFolder = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_SCATTEROPS_TD
