// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics \
// RUN:   --quant-peft-pack-layers --quant-peft-outline-globals --quant-peft-detach-weights | FileCheck %s

// CHECK: exec.global @[[KEPT:.*]] at 0
// CHECK: exec.global external @{{.*}} at 64
// CHECK: func.func @pack_weights(%{{.*}}: tensor<2xf32> {quant_peft.name = "w"}) -> (tensor<72xi8>
// CHECK: exec.constant @[[KEPT]]
// CHECK: tensor.insert_slice {{.*}}[0] [8] [1]
// CHECK: tensor.insert_slice {{.*}}[64] [8] [1]
func.func @main() -> (tensor<2xf32>, tensor<2xf32>) {
  %w = quant_peft.weight "w" : tensor<2xf32>
  %c = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  return %w, %c : tensor<2xf32>, tensor<2xf32>
}

// -----

// expected-error@+1 {{external weights need the name 'pack_weights' for a function of their own}}
func.func @pack_weights() {
  return
}

// -----

// expected-error@+1 {{the model has no named weight to leave out}}
module {
  func.func @main() {
    return
  }
}

// -----

func.func @main(%x: tensor<1x4xf32>) -> tensor<1x2xf32> {
  %q = quant_peft.weight "q" : tensor<4x2xi4>
  // expected-error@+1 {{a constant cannot be packed together with an external weight}}
  %s = arith.constant dense<[[1.0, 2.0]]> : tensor<1x2xf32>
  %y = quant_peft.int_dense <int4> %x, %q scale %s : (tensor<1x4xf32>, tensor<4x2xi4>, tensor<1x2xf32>) -> tensor<1x2xf32>
  return %y : tensor<1x2xf32>
}
