//===- PruningOps.td - Pruning optimizer state -------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_PRUNINGOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_PRUNINGOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def QuantPeft_PrunedTensor : RankedTensorOf<[F16, BF16, F32, F64, I8]>;
def QuantPeft_KeyOrDraws : AnyTypeOf<[QuantPeft_OneKey, RankedTensorOf<[F32]>],
    "a key or a tensor of f32 draws">;

def QuantPeft_PruneOp : QuantPeft_CheckedOp<"prune", [InferTypeOpAdaptor]> {
  let summary = "Zeroes a share of a tensor, as ReLoRA does at a restart";
  let description = [{
    | Method | Keeps an element if | Default ratio |
    |---|---|---|
    | `magnitude` | its magnitude is above the threshold | 0.9 |
    | `random` | its draw is above the ratio | 0.9 |
    | `reset` | the same | 0.999 |

    The threshold is the second result of `magnitude`: `torch.quantile` of the
    magnitudes in `f32`. Beyond 2^24 elements, which PyTorch refuses, its position
    is computed in `f64`. It is rounded to the type of a float input before the
    comparison, and ties are pruned.

    The draws are given, or are the `f32` `uniform` of a key. A pruned float keeps
    its sign. For `i8` the magnitude is the distance from the code `zero`, which
    pruned elements become. NaN or an infinity in the input is a run-time error.

    Rules:
    1. The ratio lies in `[0, 1]`.
    2. `magnitude` takes no key or draws, and no empty input. The others take a
       key, or draws of the input's shape.
    3. An `i8` input is declared `signed` or `unsigned`, and `zero` is in that range.
    4. A float input has neither.

    ```mlir
    %y, %threshold = quant_peft.prune magnitude %x ratio 0.9 : tensor<?xf32>
    %z = quant_peft.prune reset %codes as unsigned zero 127 with %key
        : tensor<64xi8>, tensor<!quant_peft.key<threefry>>
    ```
  }];
  let arguments = (ins QuantPeft_PruneMethodAttr:$method, QuantPeft_PrunedTensor:$input,
                       Optional<QuantPeft_KeyOrDraws>:$source, OptionalAttr<F64Attr>:$ratio,
                       OptionalAttr<QuantPeft_SignednessAttr>:$signedness,
                       DefaultValuedAttr<SI64Attr, "0">:$zero_code);
  let results = (outs QuantPeft_PrunedTensor:$result, Optional<0DTensorOf<[F32]>>:$threshold);
  let assemblyFormat = [{
    custom<PruneMethod>($method) $input
    oilist(`ratio` $ratio | `as` $signedness | `zero` $zero_code | `with` $source) attr-dict
    `:` type($input) (`,` type($source)^)?
  }];
  let hasVerifier = 1;
}

def QuantPeft_ResetOptimizerOp : QuantPeft_CheckedOp<"reset_optimizer",
    [AttrSizedOperandSegments, InferTypeOpAdaptor]> {
  let summary = "Prunes the listed state of the listed parameters";
  let description = [{
    Returns all of the state. A tensor is pruned, as by `prune`, if its name is one
    of `params`, then `/` or `.`, then one of `keys`. Parameters and keys without
    state are skipped, and so are empty tensors.

    The pruned tensors are numbered by parameter and then by key, in the order of
    the lists. Each has its own threshold, its own draws, or `fold_in` of the key
    and its number. Under `shared_mask` only the first tensor of each parameter is
    numbered, and its mask applies to the others too. That keeps Adam from losing
    a second moment whose first moment survives.

    Rules:
    1. There is a name for each tensor, and no name, parameter or key is repeated.
    2. `zero`, if given, has a code for each of `keys`.
    3. `magnitude` takes no key or draws. The others take one key, or draws for
       each numbered tensor.
    4. Each pruned tensor has a type that `prune` takes, under its rules 1 and 3.
    5. Tensors that share a mask have one shape.

    ```mlir
    %new:3 = quant_peft.reset_optimizer random
        {"a/step" = %t : tensor<f32>, "a/exp_avg" = %m : tensor<8xf32>,
         "a/exp_avg_sq" = %v : tensor<8xf32>}
        params ["a", "b"] keys ["exp_avg", "exp_avg_sq"] shared_mask
        with (%key : tensor<!quant_peft.key<threefry>>)
    ```
  }];
  let arguments = (ins QuantPeft_PruneMethodAttr:$method, Variadic<AnyRankedTensor>:$state,
                       Variadic<QuantPeft_KeyOrDraws>:$sources, StrArrayAttr:$names,
                       StrArrayAttr:$params, StrArrayAttr:$keys, OptionalAttr<F64Attr>:$ratio,
                       OptionalAttr<QuantPeft_SignednessAttr>:$signedness,
                       DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$zero_codes,
                       UnitAttr:$shared_mask);
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let assemblyFormat = [{
    custom<PruneMethod>($method) custom<NamedState>($names, $state, type($state))
    `params` $params `keys` $keys
    oilist(`ratio` $ratio | `as` $signedness | `zero` $zero_codes | `shared_mask` $shared_mask)
    (`with` ` ` `(` $sources^ `:` type($sources) `)`)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// The tensors to prune, in order, in groups that share a mask.
    SmallVector<SmallVector<SelectedState>> getMaskGroups();
    int64_t getZeroCode(SelectedState state) {
      return getZeroCodes().empty() ? 0 : getZeroCodes()[state.key];
    }
    StringRef getStateName(SelectedState state) {
      return ::llvm::cast<StringAttr>(getNames()[state.operand]).getValue();
    }
  }];
  let hasVerifier = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_PRUNINGOPS_TD
