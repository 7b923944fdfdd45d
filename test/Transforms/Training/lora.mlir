// RUN: quant-peft-opt %s --quant-peft-lora="rank=2 alpha=4 layers=attn=3,mlp" | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-lora="dropout=0.1 layers=mlp" | FileCheck %s --check-prefix=DROPOUT

// Adapting and quantizing commute, but for the letters of an equation.
// RUN: quant-peft-opt %s --quant-peft-lora --quant-peft-quantize=scheme=q4_0 | sed 's/equation = [^ ]*//g' > %t.first
// RUN: quant-peft-opt %s --quant-peft-quantize=scheme=q4_0 --quant-peft-lora | sed 's/equation = [^ ]*//g' > %t.second
// RUN: diff %t.first %t.second

// CHECK:      quant_peft.adapters = [
// CHECK-SAME:   equation = "BTD,Dr,rNH->BTNH", {{.*}} name = "attn/q", rank = 3 {{.*}} scale = 1.33
// CHECK-SAME:   equation = "...i,ir,ro->...o", {{.*}} name = "mlp/up", rank = 2 {{.*}} scale = 2.0
// CHECK-NOT:    head
// CHECK:      func @main
// CHECK-SAME:   tensor<32x3xf32> {quant_peft.name = "adapters/attn/q/lora/a"}
// CHECK-SAME:   tensor<3x2x8xf32> {quant_peft.name = "adapters/attn/q/lora/b"}
// CHECK-SAME:   %[[A:[a-z0-9]+]]: tensor<32x2xf32> {quant_peft.name = "adapters/mlp/up/lora/a"}
// CHECK-SAME:   %[[B:[a-z0-9]+]]: tensor<2x32xf32> {quant_peft.name = "adapters/mlp/up/lora/b"}
// CHECK:        %[[BASE:.*]] = quant_peft.dense %arg0, {{.*}} at "mlp/up"
// CHECK:        linalg.generic {{.*}} ins(%arg0, %[[A]] :
// CHECK:        %[[UPDATE:.*]] = linalg.generic {{.*}} ins(%{{.*}}, %[[B]] :
// CHECK:        %[[SUM:.*]] = linalg.generic {{.*}} ins(%[[BASE]], %[[UPDATE]] :
// CHECK:        quant_peft.dense %[[SUM]], {{.*}} at "head"
// CHECK:      func @init_adapters(%arg0: tensor<2xi32> {quant_peft.name = "key", quant_peft.unsigned})
// CHECK-COUNT-2: quant_peft.uniform

// DROPOUT:    func @main({{.*}}quant_peft.name = "dropout_key"
// DROPOUT:      quant_peft.dropout
// DROPOUT-NOT:  quant_peft.dropout
func.func @main(%x: tensor<1x4x32xf32>) -> (tensor<1x4x2x8xf32>, tensor<1x4x5xf32>) {
  %wq = quant_peft.weight "params/attn/q/w" : tensor<2x32x8xf32>
  %up = quant_peft.weight "params/mlp/up/kernel" : tensor<32x32xf32>
  %head = quant_peft.weight "params/head/kernel" : tensor<32x5xf32>
  %q = quant_peft.einsum "BTD,NDH->BTNH" %x, %wq at "attn/q"
      : (tensor<1x4x32xf32>, tensor<2x32x8xf32>) -> tensor<1x4x2x8xf32>
  %h = quant_peft.dense %x, %up at "mlp/up" : (tensor<1x4x32xf32>, tensor<32x32xf32>) -> tensor<1x4x32xf32>
  %y = quant_peft.dense %h, %head at "head" : (tensor<1x4x32xf32>, tensor<32x5xf32>) -> tensor<1x4x5xf32>
  return %q, %y : tensor<1x4x2x8xf32>, tensor<1x4x5xf32>
}
