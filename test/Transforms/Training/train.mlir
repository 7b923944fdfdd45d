// RUN: quant-peft-opt %s --quant-peft-lora=dropout=0.1 --quant-peft-train="weights=bias restart=100 steps=500" | FileCheck %s

// CHECK-LABEL: func @accumulate(
// CHECK-SAME:    "dropout_key"
// CHECK-SAME:    tensor<4xf32> {quant_peft.name = "weights/bias"}
// CHECK-SAME:    tensor<2xi32> {quant_peft.name = "targets"}
// CHECK-SAME:    {quant_peft.donated_to = 0 : i64, quant_peft.name = "gradients/adapters/L/lora/a"}
// CHECK-SAME:    "totals/loss"
// CHECK:         quant_peft.dropout
// CHECK-LABEL: func @init_adapters(
// CHECK-LABEL: func @evaluate(
// CHECK-NOT:     dropout
// CHECK-LABEL: func @update(
// CHECK-SAME:    "exp_avg_sq/weights/bias"
// CHECK:         quant_peft.schedule {{.*}}restart = 100 {{.*}}steps = 500
// CHECK-LABEL: func @prune(
// CHECK-COUNT-2: quant_peft.reset_optimizer magnitude {{.*}} shared_mask
// CHECK-NOT:     quant_peft.reset_optimizer
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x4xf32> {
  %w = quant_peft.weight "w" : tensor<3x4xf32>
  %bias = quant_peft.weight "bias" : tensor<4xbf16>
  %y = quant_peft.dense %x, %w bias %bias at "L"
      : (tensor<2x3xf32>, tensor<3x4xf32>, tensor<4xbf16>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
