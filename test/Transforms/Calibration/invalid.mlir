// RUN: quant-peft-opt %s --quant-peft-instrument-damage=schemes=int4 --split-input-file --verify-diagnostics

// expected-error @+1 {{calibration needs a public function of one block}}
module {
  func.func private @declared()
}

// -----

// expected-error @+1 {{measuring damage needs a float result of static shape, which 'main' lacks}}
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}
