// RUN: quant-peft-opt %S/ops.mlir --split-input-file --verify-roundtrip -o /dev/null
// RUN: quant-peft-opt %S/fine-tuning-ops.mlir --split-input-file --verify-roundtrip -o /dev/null
// RUN: quant-peft-opt %S/attention.mlir --split-input-file --verify-diagnostics --verify-roundtrip -o /dev/null
// RUN: quant-peft-opt %S/experts.mlir --split-input-file --verify-diagnostics --verify-roundtrip -o /dev/null
// RUN: quant-peft-opt %S/recurrence.mlir --split-input-file --verify-diagnostics --verify-roundtrip -o /dev/null
// RUN: quant-peft-opt %S/../Tiled/ops.mlir --verify-roundtrip -o /dev/null
// RUN: quant-peft-opt %S/../Exec/ops.mlir --verify-roundtrip -o /dev/null
