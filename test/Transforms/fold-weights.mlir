// RUN: %python -c "import numpy, safetensors.numpy as s; s.save_file({'w': numpy.float32([[7, 1.4], [2.4, -14]])}, r'%t.safetensors')"
// RUN: quant-peft-opt %s --quant-peft-raise --quant-peft-quantize=scheme=int4 -o %t
// RUN: quant-peft-opt %t --quant-peft-fold-weights=files=%t.safetensors -o %t.folded
// RUN: FileCheck %s --check-prefix=IR --implicit-check-not=quant_peft.quantize < %t.folded
// RUN: quant-peft-opt %t.folded --convert-quant-peft-to-linalg | %bufferize | %run_buffers | FileCheck %s
// RUN: quant-peft-opt %t --convert-quant-peft-to-linalg | FileCheck %s --check-prefix=UNFOLDED
// RUN: not quant-peft-opt %t --quant-peft-fold-weights 2>&1 | FileCheck %s --check-prefix=MISSING

// IR: arith.constant dense<{{\[}}[7, 1], [2, -7]]> : tensor<2x2xi4>
// CHECK: [11, -26]
// UNFOLDED: ml_program.global_load_const @w :
// MISSING: error: {{.*}}'w'

ml_program.global private @w(#ml_program.extern<tensor<2x2xf32>>) : tensor<2x2xf32>

func.func private @printMemrefF32(tensor<*xf32>)

func.func @layer(%x: tensor<1x2xf32>) {
  %w = ml_program.global_load_const @w : tensor<2x2xf32>
  %zero = arith.constant dense<0.0> : tensor<1x2xf32>
  %y = linalg.matmul ins(%x, %w : tensor<1x2xf32>, tensor<2x2xf32>) outs(%zero : tensor<1x2xf32>) -> tensor<1x2xf32>
  %any = tensor.cast %y : tensor<1x2xf32> to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}

func.func @main() {
  %x = arith.constant dense<[[1.0, 2.0]]> : tensor<1x2xf32>
  call @layer(%x) : (tensor<1x2xf32>) -> ()
  return
}
