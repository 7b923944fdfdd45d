// DEFINE: %{compile} = quant-peft-compile %s -o %t.py
// RUN: %{compile} --target tiled --to-pallas --packed-weights %t.safetensors 2>&1 | FileCheck %s --check-prefix=GROUPS
// RUN: FileCheck %s < %t.py
// RUN: not %{compile} --to-pallas 2>&1 | FileCheck %s --check-prefix=TARGET
// RUN: not %{compile} --packed-weights %t.safetensors 2>&1 | FileCheck %s --check-prefix=ALONE
// RUN: not %{compile} --target tiled --to-pallas -S 2>&1 | FileCheck %s --check-prefix=ASSEMBLY
// RUN: sed 's/arith.constant dense<.*> :/quant_peft.weight "bias" :/' %s \
// RUN:   | not quant-peft-translate --to-pallas 2>&1 | FileCheck %s --check-prefix=NAMED

// TARGET: error: --to-pallas needs --target tiled and -o
// ALONE: error: --packed-weights needs --to-pallas
// ASSEMBLY: error: --to-pallas excludes -S, --compile-to and --external-weights
// NAMED: error: a Pallas module holds no named weight
// GROUPS: warning: {{.*}}groups that run along the rows of a matrix must be multiples of 128, but these have 32 elements

// CHECK: WEIGHTS = {
// CHECK-NEXT: "constant": ((2,), jnp.float32),
// CHECK: def main(weights, {{.*}}interpret=False):
// CHECK: jnp.int4
func.func @main(%x: tensor<8x256xf32>, %codes: tensor<2x256xi4>, %scale: tensor<2x8xf32>) -> tensor<8x2xf32> {
  %bias = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %y = quant_peft.int_einsum <int4:group=32> "ab,cb->ac" %x, %codes scale %scale bias %bias
      : (tensor<8x256xf32>, tensor<2x256xi4>, tensor<2x8xf32>, tensor<2xf32>) -> tensor<8x2xf32>
  return %y : tensor<8x2xf32>
}
