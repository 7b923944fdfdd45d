// RUN: quant-peft-opt %s --quant-peft-expose-keys | FileCheck %s

!keys = tensor<?x!quant_peft.key<pallas>>

// CHECK: @main(%arg0: tensor<?x1x2xi32> {quant_peft.unsigned}) -> (tensor<?x1x2xi32> {quant_peft.unsigned})
// CHECK-NEXT: %[[KEYS:.*]] = quant_peft.wrap_key %arg0
// CHECK-NEXT: %[[WORDS:.*]] = quant_peft.key_data %[[KEYS]]
// CHECK-NEXT: return %[[WORDS]]
func.func @main(%keys: !keys) -> !keys {
  return %keys : !keys
}

// CHECK: @inner(%arg0: tensor<?x!quant_peft.key<pallas>>)
func.func private @inner(%keys: !keys) {
  return
}
