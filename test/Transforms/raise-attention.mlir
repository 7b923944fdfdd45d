// RUN: quant-peft-opt %models/gemma_decode/model.mlir --quant-peft-import-pipeline --quant-peft-raise-attention \
// RUN:   | FileCheck %s --check-prefix=GEMMA --implicit-check-not=math.exp

// Grouped queries, with a head of keys as the batch.
// GEMMA-COUNT-2: quant_peft.attention {{.*}} mask {{.*}} hidden_score -2.38197633E+38 : (tensor<2x2x16xf32>, tensor<2x16x16xf32>, tensor<2x16x16xf32>, tensor<2x2x16xi1>)

// RUN: quant-peft-opt %s --quant-peft-raise-attention | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-raise-attention=min-keys=10 | FileCheck %s --check-prefix=LIMIT
// RUN: quant-peft-opt %s --quant-peft-raise-attention=max-head-size=7 | FileCheck %s --check-prefix=LIMIT

// LIMIT-LABEL: @capped
// LIMIT-NOT: quant_peft.attention
// LIMIT: return

!scores = tensor<4x9xf32>

// CHECK-LABEL: @capped
// CHECK-SAME: (%[[Q:.*]]: tensor<4x8xf32>, %[[K:.*]]: tensor<8x9xf32>, %[[V:.*]]: tensor<9x3xf32>)
// CHECK: %[[T:.*]] = linalg.generic {{.*}} ins(%[[K]] :
// CHECK: %[[Y:.*]] = quant_peft.attention %[[Q]], %[[T]], %[[V]] scale 3.000000e+01 soft_cap 3.000000e+01
// CHECK: return %[[Y]]
func.func @capped(%q: tensor<4x8xf32>, %k: tensor<8x9xf32>, %v: tensor<9x3xf32>) -> tensor<4x3xf32> {
  %zeros = arith.constant dense<0.0> : !scores
  %cap = arith.constant dense<30.0> : !scores
  %out = arith.constant dense<0.0> : tensor<4x3xf32>
  %0 = linalg.matmul ins(%q, %k : tensor<4x8xf32>, tensor<8x9xf32>) outs(%zeros : !scores) -> !scores
  %1 = linalg.tanh ins(%0 : !scores) outs(%zeros : !scores) -> !scores
  %2 = linalg.mul ins(%cap, %1 : !scores, !scores) outs(%zeros : !scores) -> !scores
  %3 = linalg.softmax dimension(1) ins(%2 : !scores) outs(%zeros : !scores) -> !scores
  %4 = linalg.matmul ins(%3, %v : !scores, tensor<9x3xf32>) outs(%out : tensor<4x3xf32>) -> tensor<4x3xf32>
  return %4 : tensor<4x3xf32>
}

// CHECK-LABEL: @softmax_over_queries
// CHECK-NOT: quant_peft.attention
func.func @softmax_over_queries(%q: tensor<4x8xf32>, %k: tensor<8x9xf32>, %v: tensor<9x3xf32>) -> tensor<4x3xf32> {
  %zeros = arith.constant dense<0.0> : !scores
  %out = arith.constant dense<0.0> : tensor<4x3xf32>
  %0 = linalg.matmul ins(%q, %k : tensor<4x8xf32>, tensor<8x9xf32>) outs(%zeros : !scores) -> !scores
  %1 = linalg.softmax dimension(0) ins(%0 : !scores) outs(%zeros : !scores) -> !scores
  %2 = linalg.matmul ins(%1, %v : !scores, tensor<9x3xf32>) outs(%out : tensor<4x3xf32>) -> tensor<4x3xf32>
  return %2 : tensor<4x3xf32>
}
