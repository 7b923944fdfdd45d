//===- SamplerOps.td - Drawing random numbers --------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_QUANTPEFT_SAMPLEROPS_TD
#define QUANT_PEFT_DIALECT_QUANTPEFT_SAMPLEROPS_TD

include "quant-peft/Dialect/QuantPeft/QuantPeftBase.td"
include "quant-peft/Dialect/QuantPeft/QuantPeftInterfaces.td"

def QuantPeft_GeneratorState : Resource<"::mlir::quant_peft::GeneratorState">;

defvar parametersSyntax = "(` ` `(` $parameters^ `:` type($parameters) `)`)?";
defvar sizesSyntax = "(` ` `[` $sizes^ `]`)?";

//===----------------------------------------------------------------------===//
// Samplers with a key
//===----------------------------------------------------------------------===//

class QuantPeft_SamplerOp<string mnemonic, string distribution>
    : QuantPeft_Op<mnemonic, [AttrSizedOperandSegments, QuantPeft_SamplerOpInterface]> {
  let arguments = (ins QuantPeft_KeyTensor:$key, Variadic<QuantPeft_Coefficient>:$parameters,
                       Variadic<Index>:$sizes);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = !strconcat("$key", parametersSyntax, sizesSyntax,
                                  "attr-dict `:` type($key) `->` type($result)");
  let extraClassDeclaration = [{
    Distribution getDistribution() { return Distribution::}] # distribution # [{; }
    Value getKeyOrNull() { return getKey(); }
  }];
}

def QuantPeft_BitsOp : QuantPeft_SamplerOp<"bits", "Bits"> {
  let summary = "Draws integers of 8, 16, 32 or 64 random bits";
  let description = [{
    `jax.random.bits`. An element depends only on its key and on its row-major
    number within that key's sample.

    Rules, for every sampler:
    1. The result has an element type that the distribution can give.
    2. The result's shape starts with that of the keys; the rest is the shape of
       each key's sample.
    3. There is a size for each dynamic extent of the sample.
    4. The distribution takes that many parameters.
    5. A parameter is a scalar, or broadcasts to the result as in NumPy. Only a
       static extent of 1 stretches.
    6. A Pallas key gives only `i32`, `f32` and Bernoulli draws.

    ```mlir
    %words = quant_peft.bits %key [%n] : tensor<!quant_peft.key<threefry>> -> tensor<?x4xi32>
    ```
  }];
}

def QuantPeft_UniformOp : QuantPeft_SamplerOp<"uniform", "Uniform"> {
  let summary = "Draws floats from `[0, 1)`, or from between two bounds";
  let description = [{
    `jax.random.uniform` in `f16`, `bf16` or `f32`. See `bits` for the rules.

    ```mlir
    %u = quant_peft.uniform %key (%low, %high : f32, f32)
        : tensor<!quant_peft.key<threefry>> -> tensor<17x31xbf16>
    ```
  }];
}

def QuantPeft_BernoulliOp : QuantPeft_SamplerOp<"bernoulli", "Bernoulli"> {
  let summary = "Draws booleans that are true with a given probability";
  let description = [{
    `jax.random.bernoulli`: an `f32` uniform is compared with the probability.
    See `bits` for the rules.

    ```mlir
    %keep = quant_peft.bernoulli %key (%p : f32)
        : tensor<!quant_peft.key<threefry>> -> tensor<8xi1>
    ```
  }];
}

def QuantPeft_NormalOp : QuantPeft_SamplerOp<"normal", "Normal"> {
  let summary = "Draws from the standard normal distribution";
  let description = [{
    `jax.random.normal` in `f16`, `bf16` or `f32`, with the same polynomial for
    the inverse error function. `f32` and `f16` results may differ from XLA's in
    the last places. See `bits` for the rules.

    ```mlir
    %z = quant_peft.normal %key : tensor<!quant_peft.key<philox>> -> tensor<8xf32>
    ```
  }];
}

def QuantPeft_DropoutOp : QuantPeft_Op<"dropout", [AllTypesMatch<["input", "result"]>]> {
  let summary = "Zeroes elements at random, and scales up the rest";
  let description = [{
    Flax's Dropout: keeps an element where `bernoulli` with `1 - rate` is true,
    and divides it by that probability. No mask is stored.

    Rule: `rate` lies in `[0, 1]`.

    ```mlir
    %y = quant_peft.dropout %x, %key rate 0.1 : tensor<?x64xf32>, tensor<!quant_peft.key<threefry>>
    ```
  }];
  let arguments = (ins QuantPeft_FloatTensor:$input, QuantPeft_OneKey:$key, F64Attr:$rate);
  let results = (outs QuantPeft_FloatTensor:$result);
  let assemblyFormat = "$input `,` $key `rate` $rate attr-dict `:` type($input) `,` type($key)";
  let hasVerifier = 1;
  let hasFolder = 1;
}

//===----------------------------------------------------------------------===//
// Stateful samplers
//===----------------------------------------------------------------------===//

def QuantPeft_SetSeedOp : Op<QuantPeft_Dialect, "set_seed",
    [MemoryEffects<[MemWrite<QuantPeft_GeneratorState>]>]> {
  let summary = "Starts the stream that the stateful samplers draw from";
  let description = [{
    The stateful samplers that follow take consecutive stretches of the key's
    stream, in program order, whether or not their results are used. So the first
    equals the sampler with that key.

    Lowering needs each stateful sampler to follow a `set_seed` in its own block,
    with no call and no region that draws or seeds between them.

    ```mlir
    quant_peft.set_seed %key : tensor<!quant_peft.key<pallas>>
    %first = quant_peft.stateful_uniform : tensor<8x128xf32>
    %second = quant_peft.stateful_bernoulli (%p : f32) : tensor<8x128xi1>
    ```
  }];
  let arguments = (ins QuantPeft_OneKey:$key);
  let assemblyFormat = "$key attr-dict `:` type($key)";
}

class QuantPeft_StatefulSamplerOp<string keyed, string distribution>
    : Op<QuantPeft_Dialect, "stateful_" # keyed, [
        AttrSizedOperandSegments, QuantPeft_SamplerOpInterface,
        MemoryEffects<[MemRead<QuantPeft_GeneratorState>, MemWrite<QuantPeft_GeneratorState>]>]> {
  let summary = "Like `" # keyed # "`, from the stream that `set_seed` started";
  let arguments = (ins Variadic<QuantPeft_Coefficient>:$parameters, Variadic<Index>:$sizes);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = !strconcat(parametersSyntax, sizesSyntax, "attr-dict `:` type($result)");
  let extraClassDeclaration = [{
    Distribution getDistribution() { return Distribution::}] # distribution # [{; }
    Value getKeyOrNull() { return {}; }
  }];
}

def QuantPeft_StatefulBitsOp : QuantPeft_StatefulSamplerOp<"bits", "Bits">;
def QuantPeft_StatefulUniformOp : QuantPeft_StatefulSamplerOp<"uniform", "Uniform">;
def QuantPeft_StatefulBernoulliOp : QuantPeft_StatefulSamplerOp<"bernoulli", "Bernoulli">;
def QuantPeft_StatefulNormalOp : QuantPeft_StatefulSamplerOp<"normal", "Normal">;

//===----------------------------------------------------------------------===//
// Blocked samplers
//===----------------------------------------------------------------------===//

defvar tilingArguments = (ins Variadic<Index>:$sizes, Variadic<Index>:$block_index,
                              DenseI64ArrayAttr:$total, DenseI64ArrayAttr:$block,
                              DenseI64ArrayAttr:$tile, UnitAttr:$numbering_2024);
defvar tilingSyntax = [{
  `total` custom<DynamicIndexList>($sizes, $total) `block` $block `tile` $tile
  (`at` ` ` `[` $block_index^ `]`)? (`numbering_2024` $numbering_2024^)? attr-dict
  `:` type($key) `->` type($result)
}];

def QuantPeft_BlockedFoldInOp : QuantPeft_CheckedOp<"blocked_fold_in", [AttrSizedOperandSegments]> {
  let summary = "The keys of the tiles in a block of an array";
  let description = [{
    An array of shape `total` is cut into a grid of blocks, and each block into
    tiles. The key of a tile is `fold_in` of its row-major number among all tiles
    of the array, so it does not depend on the shape of the blocks. Under
    `numbering_2024` the rows of that numbering have one entry per element, as in
    Pallas before March 2025. Tiles beyond `total` may repeat the keys of others.

    With `at` the result is for that block, and an index outside the grid is a
    run-time error. Without it, every block stands at its own position in the
    grid, and the result is for the whole array.

    Rules:
    1. `total`, `block`, `tile` and any block index have one rank, at least 1.
    2. `block` and `tile` are positive, and `total` is not negative.
    3. `tile` divides `block`.
    4. The numbers of the tiles fit in 32 bits.
    5. The result has one key of the same generator per tile.

    ```mlir
    %keys = quant_peft.blocked_fold_in %key total [16, 512] block [16, 256] tile [8, 128]
        at [%i, %j] : tensor<!quant_peft.key<pallas>> -> tensor<2x2x!quant_peft.key<pallas>>
    ```
  }];
  let arguments = !con((ins QuantPeft_OneKey:$key), tilingArguments);
  let results = (outs QuantPeft_KeyTensor:$result);
  let assemblyFormat = !strconcat("$key", tilingSyntax);
  let hasVerifier = 1;
}

def QuantPeft_SampleBlockOp : QuantPeft_CheckedOp<"sample_block",
    [AttrSizedOperandSegments, QuantPeft_SamplerOpInterface]> {
  let summary = "Draws an array tile by tile";
  let description = [{
    Each tile is the sampler's draw under its key from `blocked_fold_in`. So the
    array depends on the shape of the tiles, but neither on that of the blocks
    nor on the order in which they are drawn.

    With `at` the result is that block, padding included. Without it, every block
    is drawn at its own position in the grid, and the result is the whole array.

    Rules: 1 to 4 of `blocked_fold_in`, those of `bits`, and the result has the
    shape `block` or `total`.

    ```mlir
    %block = quant_peft.sample_block uniform %key total [16, 512] block [16, 256] tile [8, 128]
        at [%i, %j] : tensor<!quant_peft.key<pallas>> -> tensor<16x256xf32>
    %mask = quant_peft.sample_block bernoulli %key (%p : f32) total [%n, 512] block [16, 256]
        tile [8, 128] : tensor<!quant_peft.key<pallas>> -> tensor<?x512xi1>
    ```
  }];
  let arguments = !con((ins QuantPeft_DistributionAttr:$distribution, QuantPeft_OneKey:$key,
                            Variadic<QuantPeft_Coefficient>:$parameters), tilingArguments);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = !strconcat("$distribution $key", parametersSyntax, tilingSyntax);
  let extraClassDeclaration = "Value getKeyOrNull() { return getKey(); }";
  let hasVerifier = 1;
}

#endif // QUANT_PEFT_DIALECT_QUANTPEFT_SAMPLEROPS_TD
