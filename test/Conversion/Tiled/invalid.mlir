// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics --quant-peft-import-pipeline \
// RUN:   --quant-peft-kernels-pipeline='target=tiled local-memory=65536'

func.func @loop() -> tensor<4xindex> {
  %y = tensor.generate {
  ^bb0(%i: index):
    %one = arith.constant 1 : index
    // expected-error@+1 {{the tiled target lacks loops; use --target cpu or cuda}}
    %v = scf.for %j = %one to %i step %one iter_args(%sum = %one) -> index {
      %next = arith.addi %sum, %j : index
      scf.yield %next : index
    }
    tensor.yield %v : index
  } : tensor<4xindex>
  return %y : tensor<4xindex>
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

func.func @sort(%x: tensor<8xi64>) -> tensor<8xi64> {
  // expected-error@+1 {{the tiled target lacks 'quant_peft.sort'}}
  %y = quant_peft.sort %x : tensor<8xi64> -> tensor<8xi64>
  return %y : tensor<8xi64>
}
