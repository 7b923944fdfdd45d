// RUN: quant-peft-opt %s --convert-quant-peft-to-linalg --split-input-file --verify-diagnostics

func.func @no_seed() {
  // expected-error @+1 {{needs a set_seed before it in its block}}
  %0 = quant_peft.stateful_bits : tensor<4xi32>
  return
}

// -----

func.func @seeded_in_a_branch(%key: tensor<!quant_peft.key<pallas>>, %flag: i1) {
  quant_peft.set_seed %key : tensor<!quant_peft.key<pallas>>
  scf.if %flag {
    quant_peft.set_seed %key : tensor<!quant_peft.key<pallas>>
  }
  // expected-error @+1 {{with no call and no region that draws or seeds in between}}
  %0 = quant_peft.stateful_bits : tensor<4xi32>
  return
}

// -----

func.func @width(%key: tensor<!quant_peft.key<pallas>>) {
  quant_peft.set_seed %key : tensor<!quant_peft.key<pallas>>
  // expected-error @+1 {{draws 16 bits, but a Pallas key gives only 32}}
  %0 = quant_peft.stateful_uniform : tensor<4xf16>
  return
}
