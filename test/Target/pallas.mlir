// RUN: quant-peft-translate --to-pallas %s --block=16,256 --grid-order=1,0 | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-import-pipeline --quant-peft-kernels-pipeline='target=tiled block=16,256 grid-order=1,0' \
// RUN:   | quant-peft-translate --to-pallas | FileCheck %s
// RUN: quant-peft-opt %s --quant-peft-import-pipeline --quant-peft-plan-pipeline=target=tiled -o %t.plan
// RUN: not quant-peft-translate --to-pallas %t.plan 2>&1 | FileCheck %s --check-prefix=PLANNED
// RUN: not quant-peft-opt %t.plan --quant-peft-generate-cuda-code 2>&1 | FileCheck %s --check-prefix=CUDA

// PLANNED: error: 'exec.entry' has no form in Pallas; stop before buffers are assigned
// CUDA: error: 'tiled.grid' was planned for the tiled target

// Only the helpers in use are written.
// CHECK: def philox(
// CHECK-NOT: def threefry(
// CHECK-LABEL: def main(x, key, *, interpret=False):
// CHECK: x = take("x", x, (None, 600), jnp.bfloat16)
// CHECK: def kernel_1(
// CHECK: = philox(
// CHECK: in_specs += [pl.BlockSpec(memory_space=pltpu.SMEM)]
// CHECK-NEXT: in_specs += [pl.BlockSpec((16, 256), lambda i1, i0: (i0, i1))]
// CHECK: pl.pallas_call(
// CHECK: grid=(pl.cdiv(600, 256), pl.cdiv({{.*}}, 16)),
// CHECK-NEXT: in_specs=in_specs,
func.func @main(%x: tensor<?x600xbf16> loc("x"), %key: tensor<!quant_peft.key<philox>> loc("key"))
    -> tensor<?x600xbf16> {
  %y = quant_peft.dropout %x, %key rate 0.1 : tensor<?x600xbf16>, tensor<!quant_peft.key<philox>>
  return %y : tensor<?x600xbf16>
}
