// RUN: %host_opt %s --one-shot-bufferize=bufferize-function-boundaries --canonicalize -o %t
// RUN: FileCheck %s --check-prefix=IR --implicit-check-not=' quant_peft.' < %t
// RUN: cat %t | %run_buffers | FileCheck %s

!row = tensor<4xf32>

func.func private @printMemrefF32(tensor<*xf32> {bufferization.access = "read"})

func.func @print(%y: !row) {
  %any = tensor.cast %y : !row to tensor<*xf32>
  call @printMemrefF32(%any) : (tensor<*xf32>) -> ()
  return
}

// The destination is updated in place.
// IR-LABEL: func @scatter(
// IR-SAME:    %[[DATA:arg0]]: memref<4xf32
// IR:         memref.store %{{.*}}, %[[DATA]]
// IR:         return %[[DATA]]
func.func @scatter(%data: !row, %at: tensor<2xi32>, %updates: tensor<2xf32>) -> !row {
  %y = quant_peft.scatter add %updates into %data at %at axis 0 : tensor<2xf32>, !row, tensor<2xi32>
  return %y : !row
}

func.func @cases(%x: !row) {
  // A destination that is read later is copied first.
  // CHECK: [1.4, 7, 12.4, 6]
  // CHECK: [1.4, 7, 2.4, -14]
  %at = arith.constant dense<[2, 3]> : tensor<2xi32>
  %updates = arith.constant dense<[10.0, 20.0]> : tensor<2xf32>
  %sum = quant_peft.scatter add %updates into %x at %at axis 0 : tensor<2xf32>, !row, tensor<2xi32>
  call @print(%sum) : (!row) -> ()
  call @print(%x) : (!row) -> ()

  // So is one that is also the updates.
  // CHECK: [-14, 2.4, 7, 1.4]
  %own = bufferization.alloc_tensor() copy(%x) : !row
  %backwards = arith.constant dense<[3, 2, 1, 0]> : tensor<4xi32>
  %reversed = quant_peft.scatter replace %own into %own at %backwards axis 0 : !row, !row, tensor<4xi32>
  call @print(%reversed) : (!row) -> ()

  // CHECK: [2, 8, 2, -14]
  %fake = quant_peft.simulate_quant <int4> %x along [0] : !row
  call @print(%fake) : (!row) -> ()

  // A result that equals an operand has a buffer of its own.
  // CHECK: [0, 7, 2.4, -14]
  // CHECK: [1.4, 7, 2.4, -14]
  %same = quant_peft.simulate_quant none %x : !row
  %zero = arith.constant 0.0 : f32
  %first = arith.constant 0 : index
  %changed = tensor.insert %zero into %same[%first] : !row
  call @print(%changed) : (!row) -> ()
  call @print(%x) : (!row) -> ()

  // CHECK: [0, 7, 0, -14]
  %pruned, %threshold = quant_peft.prune magnitude %x ratio 0.5 : !row
  call @print(%pruned) : (!row) -> ()

  // CHECK: [8.4, 14, 4.8, -7]
  %codes = arith.constant dense<[[2, 0, 0, 0], [2, 4, 0, 2], [0, 0, 4, 0], [0, 0, 0, 2]]> : tensor<4x4xi4>
  %scale = arith.constant dense<2.0> : tensor<1x4xf32>
  %y = quant_peft.int_dense <int4> %x, %codes scale %scale : (!row, tensor<4x4xi4>, tensor<1x4xf32>) -> !row
  call @print(%y) : (!row) -> ()
  return
}

func.func @main() {
  %x = arith.constant dense<[1.4, 7.0, 2.4, -14.0]> : !row
  call @cases(%x) : (!row) -> ()
  return
}
