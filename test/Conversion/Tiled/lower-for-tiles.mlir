// RUN: quant-peft-opt %s --quant-peft-lower-for-tiles | FileCheck %s --implicit-check-not=expand_shape

!key = tensor<!quant_peft.key<threefry>>
!tpu = tensor<!quant_peft.key<pallas>>
!old = tensor<!quant_peft.key<pallas_2024>>

// CHECK-LABEL: @counter_based
// CHECK-NOT: exec.draw
// CHECK: tiled.threefry
func.func @counter_based(%key: !key) -> tensor<17x31xf32> {
  %u = quant_peft.uniform %key : !key -> tensor<17x31xf32>
  return %u : tensor<17x31xf32>
}

// The second draw starts where the first ends.
// CHECK-LABEL: @stateful
// CHECK: exec.draw pallas from %c0{{.*}} unit [0, 0] : tensor<8x128xi32>
// CHECK: exec.draw pallas from %c1024{{.*}} unit [0] : tensor<5xi32>
func.func @stateful(%key: !tpu) -> (tensor<8x128xi32>, tensor<5xf32>) {
  quant_peft.set_seed %key : !tpu
  %first = quant_peft.stateful_bits : tensor<8x128xi32>
  %second = quant_peft.stateful_uniform : tensor<5xf32>
  return %first, %second : tensor<8x128xi32>, tensor<5xf32>
}

// CHECK-LABEL: @old_fold
// CHECK: exec.draw pallas_2024 unit [128] : tensor<128xi32>
// CHECK: exec.draw pallas_2024 unit [1, 128] : tensor<3x128xi32>
// CHECK: arith.xori
func.func @old_fold(%key: !old, %data: tensor<3xi32>) -> tensor<3x!quant_peft.key<pallas_2024>> {
  %keys = quant_peft.fold_in %key, %data : !old, tensor<3xi32>
  return %keys : tensor<3x!quant_peft.key<pallas_2024>>
}

// CHECK-LABEL: @extremes
// CHECK: exec.map_groups %{{.*}} along [1] by 32 signed : tensor<?x64xf32> -> tensor<?x2xf32>
func.func @extremes(%x: tensor<?x64xf32>) -> tensor<?x64xf32> {
  %y = quant_peft.simulate_quant q4_0 %x : tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}
