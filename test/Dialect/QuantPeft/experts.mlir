// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics | quant-peft-opt --split-input-file | FileCheck %s
// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics --quant-peft-quantize=scheme=int4 \
// RUN:   | FileCheck %s --check-prefix=INT

// CHECK: quant_peft.experts %arg0, %{{.*}}[%arg1] transposed at "moe/up"

// Each expert has scales of its own.
// INT: quant_peft.quantize <int4> %{{.*}} along [2] {{.*}} tensor<8x32x1xf32>
// INT: quant_peft.int_experts <int4> %arg0, %{{.*}}[%arg1] scale %{{.*}} transposed at "moe/up"
func.func @shared_rows(%x: tensor<?x64xf32>, %ids: tensor<?x2xi64>) -> tensor<?x2x32xf32> {
  %w = quant_peft.weight "w" : tensor<8x32x64xf32>
  %y = quant_peft.experts %x, %w[%ids] transposed at "moe/up"
      : (tensor<?x64xf32>, tensor<8x32x64xf32>, tensor<?x2xi64>) -> tensor<?x2x32xf32>
  return %y : tensor<?x2x32xf32>
}

// -----

!t = tensor<4x4xf32>
func.func @kernel(%x: !t, %ids: tensor<4xi32>) {
  // expected-error@+1 {{needs a kernel of three static axes that are not empty}}
  %y = quant_peft.experts %x, %x[%ids] : (!t, !t, tensor<4xi32>) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @input(%x: !t, %w: tensor<2x4x4xf32>, %ids: tensor<5xi32>) {
  // expected-error@+1 {{has the input 'tensor<4x4xf32>', expected 'tensor<5x4xf32>'}}
  %y = quant_peft.experts %x, %w[%ids] : (!t, tensor<2x4x4xf32>, tensor<5xi32>) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @result(%x: !t, %w: tensor<2x4x4xf32>, %ids: tensor<4x3xi32>) {
  // expected-error@+1 {{has the result 'tensor<4x4xf32>', expected 'tensor<4x3x4xf32>'}}
  %y = quant_peft.experts %x, %w[%ids] : (!t, tensor<2x4x4xf32>, tensor<4x3xi32>) -> !t
  return
}
