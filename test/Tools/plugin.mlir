// RUN: %host_opt %s \
// RUN:     --pass-pipeline='builtin.module(quant-peft-raise,quant-peft-quantize{scheme=int4},convert-quant-peft-to-linalg)' \
// RUN:   | %bufferize | %run_buffers | FileCheck %s

// Every weight is [[7, 1.4], [2.4, -14]], which int4 rounds to [[7, 2], [2, -14]].
// The input, [1, 2], arrives at run time.

!row = tensor<1x2xf32>
!weight = tensor<2x2xf32>

ml_program.global private @named(dense<[[7.0, 1.4], [2.4, -14.0]]> : !weight) : !weight

func.func private @printMemrefF32(tensor<*xf32>)

func.func @print(%y: !row) {
  %any = tensor.cast %y : !row to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}

// CHECK-COUNT-5: [11, -26]
func.func @layers(%x: !row) {
  %zero = arith.constant dense<0.0> : !row
  %w = arith.constant dense<[[7.0, 1.4], [2.4, -14.0]]> : !weight
  %matmul = linalg.matmul ins(%x, %w : !row, !weight) outs(%zero : !row) -> !row
  call @print(%matmul) : (!row) -> ()

  %named = ml_program.global_load_const @named : !weight
  %global = linalg.matmul ins(%x, %named : !row, !weight) outs(%zero : !row) -> !row
  call @print(%global) : (!row) -> ()

  %resource = arith.constant dense_resource<transposed> : !weight
  %contract = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
      affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %resource : !row, !weight) outs(%zero : !row) -> !row
  call @print(%contract) : (!row) -> ()

  %generic = linalg.generic {indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
      affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %w : !row, !weight) outs(%zero : !row) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> !row
  call @print(%generic) : (!row) -> ()

  %xs = tensor.expand_shape %x [[0, 1], [2]] output_shape [1, 1, 2] : !row into tensor<1x1x2xf32>
  %ws = arith.constant dense<[[[7.0, 1.4], [2.4, -14.0]]]> : tensor<1x2x2xf32>
  %zeros = arith.constant dense<0.0> : tensor<1x1x2xf32>
  %batch = linalg.batch_matmul ins(%xs, %ws : tensor<1x1x2xf32>, tensor<1x2x2xf32>)
      outs(%zeros : tensor<1x1x2xf32>) -> tensor<1x1x2xf32>
  %flat = tensor.collapse_shape %batch [[0, 1], [2]] : tensor<1x1x2xf32> into !row
  call @print(%flat) : (!row) -> ()
  return
}

func.func @main() {
  %x = arith.constant dense<[[1.0, 2.0]]> : !row
  call @layers(%x) : (!row) -> ()
  return
}

{-#
  dialect_resources: {
    builtin: {
      transposed: "0x040000000000E0409A9919403333B33F000060C1"
    }
  }
#-}
