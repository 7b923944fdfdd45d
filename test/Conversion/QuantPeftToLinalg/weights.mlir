// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg | mlir-opt \
// RUN:   | FileCheck %s --implicit-check-not="ml_program.global private"
// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg=keep-weights \
// RUN:   | FileCheck %s --check-prefix=KEEP --implicit-check-not=ml_program

// CHECK: ml_program.global private @"params/kernel"(#{{.*}}extern{{.*}}) : tensor<4x2xf32>
// CHECK-COUNT-2: ml_program.global_load_const @"params/kernel"
// KEEP-COUNT-2: quant_peft.weight "params/kernel"
func.func @main() -> (tensor<4x2xf32>, tensor<4x2xf32>) {
  %0 = quant_peft.weight "params/kernel" : tensor<4x2xf32>
  %1 = quant_peft.weight "params/kernel" : tensor<4x2xf32>
  return %0, %1 : tensor<4x2xf32>, tensor<4x2xf32>
}
