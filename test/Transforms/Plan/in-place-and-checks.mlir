// RUN: quant-peft-opt %s --quant-peft-plan-pipeline | FileCheck %s --implicit-check-not=exec.copy

!key = tensor<!quant_peft.key<threefry>>

// Both scatters share a kernel, and the second updates what the first wrote.
// CHECK-LABEL: exec.entry @scatters
// CHECK: exec.launch @[[KERNEL:.*]]({{.*}}) -> %[[OUT:[a-z0-9]*]] checks ["'quant_peft.scatter' at {{.*}}:[[# @LINE + 3]] needs
// CHECK-NEXT: exec.launch @[[KERNEL]](%[[OUT]], {{.*}}) -> %[[OUT]] checks ["'quant_peft.scatter' at {{.*}}:[[# @LINE + 3]] needs
func.func @scatters(%d: tensor<9xf32>, %i: tensor<2xi32>, %j: tensor<2xi32>, %u: tensor<2xf32>) -> tensor<9xf32> {
  %0 = quant_peft.scatter add %u into %d at %i axis 0 : tensor<2xf32>, tensor<9xf32>, tensor<2xi32>
  %1 = quant_peft.scatter add %u into %0 at %j axis 0 : tensor<2xf32>, tensor<9xf32>, tensor<2xi32>
  return %1 : tensor<9xf32>
}

// One launch reads the key, and one does all the rest in place.
// CHECK-LABEL: exec.entry @dropout
// CHECK: exec.launch
// CHECK-NEXT: exec.launch @{{.*}}(%arg0, {{.*}}) -> %arg0
// CHECK-NEXT: exec.yield
func.func @dropout(%x: tensor<5x99xf32> {quant_peft.donated_to = 0}, %words: tensor<2xi32>) -> tensor<5x99xf32> {
  %key = quant_peft.wrap_key %words : tensor<2xi32> -> !key
  %0 = math.exp %x : tensor<5x99xf32>
  %1 = quant_peft.dropout %0, %key rate 0.1 : tensor<5x99xf32>, !key
  %2 = arith.addf %1, %x : tensor<5x99xf32>
  return %2 : tensor<5x99xf32>
}

// CHECK-LABEL: exec.entry @checks_data
// CHECK: exec.launch {{.*}} checks ["the flag must be set"]
func.func @checks_data(%flag: tensor<i1>) {
  %0 = tensor.extract %flag[] : tensor<i1>
  cf.assert %0, "the flag must be set"
  return
}
