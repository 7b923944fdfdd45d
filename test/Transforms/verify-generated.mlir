// RUN: quant-peft-opt %s --quant-peft-verify=stage=generate --verify-diagnostics

llvm.func @kernel(%x: f32) {
  %0 = llvm.fneg %x : f32
  // expected-error @+1 {{no code can be generated for 'math.exp'}}
  %1 = math.exp %0 : f32
  llvm.return
}
