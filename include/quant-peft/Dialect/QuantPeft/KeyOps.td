//===- KeyOps.td - Keys of random number generators --------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_KEYOPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_KEYOPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"

def QuantPeft_WordTensor : RankedTensorOf<[I32]>;

class QuantPeft_KeyConversionOp<string mnemonic, Type from, Type to, list<Trait> traits = []>
    : QuantPeft_Op<mnemonic, traits> {
  let arguments = (ins from:$input);
  let results = (outs to:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let hasVerifier = 1;
}

def QuantPeft_KeyOp : QuantPeft_KeyConversionOp<"key", RankedTensorOf<[I32, I64]>,
    QuantPeft_KeyTensor, [AllShapesMatch<["input", "result"]>]> {
  let summary = "Makes a key from each integer seed";
  let description = [{
    `jax.random.key`. An `i64` seed keeps its high word, as in JAX's 64-bit mode.

    Rules:
    1. The result has the shape of the seeds.
    2. A Pallas key takes an `i32` seed.

    ```mlir
    %key = quant_peft.key %seed : tensor<i32> -> tensor<!quant_peft.key<threefry>>
    ```
  }];
}

def QuantPeft_WrapKeyOp
    : QuantPeft_KeyConversionOp<"wrap_key", QuantPeft_WordTensor, QuantPeft_KeyTensor> {
  let summary = "Makes keys from their words";
  let description = [{
    Rule: the words have the shape of the keys, followed by that of one key.

    ```mlir
    %keys = quant_peft.wrap_key %words : tensor<4x2xi32> -> tensor<4x!quant_peft.key<philox>>
    ```
  }];
  let hasFolder = 1;
}

def QuantPeft_KeyDataOp
    : QuantPeft_KeyConversionOp<"key_data", QuantPeft_KeyTensor, QuantPeft_WordTensor> {
  let summary = "The words of keys";
  let description = [{
    The inverse of `wrap_key`, with its rule.

    ```mlir
    %words = quant_peft.key_data %key : tensor<!quant_peft.key<pallas>> -> tensor<1x2xi32>
    ```
  }];
  let hasFolder = 1;
}

def QuantPeft_ToPallasKeyOp : QuantPeft_KeyConversionOp<"to_pallas_key", QuantPeft_KeyTensor,
    QuantPeft_KeyTensor, [AllShapesMatch<["input", "result"]>]> {
  let summary = "Turns each key into one for a TPU's generator";
  let description = [{
    A `pallas` key is the first two words that the input draws.

    A `pallas_2024` key is the input's first word. That form is weak: the first
    word of a Threefry key from any 32-bit seed is 0, so all such keys convert to
    the same one; and its `fold_in` is symmetric, and gives 0 if the data equal
    the key.

    Rules:
    1. The result has the input's shape.
    2. The input has no Pallas keys, and the result has.

    ```mlir
    %tpu = quant_peft.to_pallas_key %keys
        : tensor<4x!quant_peft.key<threefry>> -> tensor<4x!quant_peft.key<pallas>>
    ```
  }];
}

def QuantPeft_SplitOp : QuantPeft_Op<"split"> {
  let summary = "Derives new keys from each key";
  let description = [{
    `jax.random.split`.

    Rules:
    1. The keys are no Pallas keys.
    2. The result has the same generator, and its shape starts with the keys'.
    3. There is a size for each dynamic extent after those.

    ```mlir
    %keys = quant_peft.split %key [%n]
        : tensor<!quant_peft.key<threefry>> -> tensor<?x!quant_peft.key<threefry>>
    ```
  }];
  let arguments = (ins QuantPeft_KeyTensor:$key, Variadic<Index>:$sizes);
  let results = (outs QuantPeft_KeyTensor:$result);
  let assemblyFormat = "$key (` ` `[` $sizes^ `]`)? attr-dict `:` type($key) `->` type($result)";
  let hasVerifier = 1;
}

def QuantPeft_FoldInOp : QuantPeft_Op<"fold_in", [InferTypeOpAdaptor]> {
  let summary = "Derives a key from a key and an integer";
  let description = [{
    `jax.random.fold_in`. The data count as unsigned.

    Rule: the operands have one shape, or one of them has rank 0.

    ```mlir
    %step_key = quant_peft.fold_in %key, %step : tensor<!quant_peft.key<threefry>>, tensor<i32>
    ```
  }];
  let arguments = (ins QuantPeft_KeyTensor:$key, QuantPeft_WordTensor:$data);
  let results = (outs QuantPeft_KeyTensor:$result);
  let assemblyFormat = "$key `,` $data attr-dict `:` type($key) `,` type($data)";
}

class QuantPeft_BlockFunctionOp<string mnemonic, string name, int words>
    : QuantPeft_Op<mnemonic, [AllTypesMatch<["counter", "result"]>]> {
  let summary = "The block function " # name;
  let description = [{
    Encrypts each counter of }] # words # [{ words under a key of 2 words.

    Rules:
    1. The last axis of the counters has }] # words # [{ words.
    2. There is one key, or one for each counter.

    ```mlir
    %out = quant_peft.}] # mnemonic # [{ %key, %counter : tensor<2xi32>, tensor<?x}] # words # [{xi32>
    ```
  }];
  let arguments = (ins QuantPeft_WordTensor:$key, QuantPeft_WordTensor:$counter);
  let results = (outs QuantPeft_WordTensor:$result);
  let assemblyFormat = "$key `,` $counter attr-dict `:` type($key) `,` type($counter)";
  let hasVerifier = 1;
}

def QuantPeft_Threefry2x32Op : QuantPeft_BlockFunctionOp<"threefry2x32", "Threefry-2x32-20", 2>;
def QuantPeft_Philox4x32Op : QuantPeft_BlockFunctionOp<"philox4x32", "Philox-4x32-10", 4>;

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_KEYOPS_TD
