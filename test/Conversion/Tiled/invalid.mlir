// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics --quant-peft-import-pipeline \
// RUN:   --quant-peft-kernels-pipeline='target=tiled local-memory=65536'

func.func @layer(%x: tensor<2x4xf32>, %w: tensor<4x4xf32>) -> tensor<2x4xf32> {
  // expected-error@+1 {{the tiled target lacks 'quant_peft.dense'; use --target cpu or cuda}}
  %y = quant_peft.dense %x, %w : (tensor<2x4xf32>, tensor<4x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

func.func @magnitude(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error@+1 {{the tiled target lacks 'quant_peft.prune' by magnitude}}
  %y, %threshold = quant_peft.prune magnitude %x ratio 0.5 : tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

func.func @sum(%x: tensor<8xf32>, %start: tensor<f32>) -> tensor<f32> {
  // expected-error@+1 {{the tiled target lacks reductions and contractions}}
  %y = linalg.reduce {arith.addf} ins(%x : tensor<8xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

func.func @gather(%x: tensor<8xf32>) -> tensor<4xf32> {
  %y = tensor.generate {
  ^bb0(%i: index):
    // expected-error@+1 {{the tiled target lacks gathers}}
    %v = tensor.extract %x[%i] : tensor<8xf32>
    tensor.yield %v : f32
  } : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @loop() -> tensor<4xindex> {
  %y = tensor.generate {
  ^bb0(%i: index):
    %one = arith.constant 1 : index
    // expected-error@+1 {{the tiled target lacks loops}}
    %v = scf.for %j = %one to %i step %one iter_args(%sum = %one) -> index {
      %next = arith.addi %sum, %j : index
      scf.yield %next : index
    }
    tensor.yield %v : index
  } : tensor<4xindex>
  return %y : tensor<4xindex>
}

// -----

func.func @shifted(%x: tensor<8xf32>, %init: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{the tiled target lacks indices other than a loop, its quotient or a constant}}
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i + 2)>, affine_map<(i) -> (i)>],
      iterator_types = ["parallel"]} ins(%x : tensor<8xf32>) outs(%init : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @diagonal(%x: tensor<4x4xf32>, %init: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error@+1 {{the tiled target lacks reads along a diagonal}}
  %y = linalg.generic {indexing_maps = [affine_map<(i) -> (i, i)>, affine_map<(i) -> (i)>],
      iterator_types = ["parallel"]} ins(%x : tensor<4x4xf32>) outs(%init : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @budget(%key: tensor<!quant_peft.key<pallas>>) -> tensor<64x512xf32> {
  // expected-error@+1 {{this kernel needs 69632 bytes of local memory for the block [32, 256], but has 65536}}
  %u = quant_peft.sample_block uniform %key total [64, 512] block [32, 256] tile [8, 128]
      : tensor<!quant_peft.key<pallas>> -> tensor<64x512xf32>
  return %u : tensor<64x512xf32>
}

// -----

func.func @too_many_tiles(%key: tensor<!quant_peft.key<pallas>>) -> tensor<131072x65536xf32> {
  // expected-error@+1 {{numbers its tiles up to 8589934591, expected less than 2^32}}
  %u = quant_peft.sample_block uniform %key total [131072, 65536] block [8, 128] tile [1, 1]
      : tensor<!quant_peft.key<pallas>> -> tensor<131072x65536xf32>
  return %u : tensor<131072x65536xf32>
}

// -----

func.func @offsets(%x: tensor<8x32xf32>) -> tensor<8x32xf32> {
  // expected-error@+1 {{the tiled target lacks 'quant_peft.simulate_quant' with offsets}}
  %y = quant_peft.simulate_quant <q4_1> %x along [1] : tensor<8x32xf32>
  return %y : tensor<8x32xf32>
}
