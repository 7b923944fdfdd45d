// RUN: %host_opt %s --split-input-file --verify-diagnostics=only-expected \
// RUN:   --one-shot-bufferize=bufferize-function-boundaries | FileCheck %s

// CHECK: memref.global "private" constant @"a/w" : memref<2xf32>{{$}}
// CHECK: memref.get_global @"a/w"
func.func @weight() -> tensor<2xf32> {
  %w = quant_peft.weight "a/w" : tensor<2xf32>
  return %w : tensor<2xf32>
}

// -----

func.func @taken() -> tensor<2xf32> {
  // expected-error @+1 {{has the name of a symbol that is no global of type 'memref<2xf32>'}}
  %w = quant_peft.weight "taken" : tensor<2xf32>
  return %w : tensor<2xf32>
}

// -----

func.func @keys(%seed: tensor<i32>) -> tensor<2xf32> {
  // expected-error @+1 {{needs a key, which no buffer holds; run convert-quant-peft-to-linalg first}}
  %key = quant_peft.key %seed : tensor<i32> -> tensor<!quant_peft.key<threefry>>
  %x = quant_peft.uniform %key : tensor<!quant_peft.key<threefry>> -> tensor<2xf32>
  return %x : tensor<2xf32>
}
