// RUN: sed -n 's|^// SEND: ||p' %s | quant-peft-lsp-server --lit-test | FileCheck %s

// SEND: {"jsonrpc":"2.0","id":0,"method":"initialize","params":{"capabilities":{}}}
// SEND: // -----
// SEND: {"jsonrpc":"2.0","method":"textDocument/didOpen","params":{"textDocument":{"uri":"test:///a.mlir","languageId":"mlir","version":1,"text":"func.func @f(%x: tensor<2xf32>) {\n%a = stablehlo.abs %x : tensor<2xf32>\n%y = quant_peft.simulate_quant <int4> %a along [3] : tensor<2xf32>\nreturn }"}}}
// SEND: // -----
// SEND: {"jsonrpc":"2.0","id":1,"method":"shutdown"}
// SEND: // -----
// SEND: {"jsonrpc":"2.0","method":"exit"}

// CHECK: "method": "textDocument/publishDiagnostics"
// CHECK: "message": "axes [3] must ascend and lie within rank 1"
// CHECK: "line": 2
