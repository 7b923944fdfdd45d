set(stem Dialect/QuantPeft/QuantPeft)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Dialect dialect)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Enums enum)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Attrs attrdef)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Types typedef)
quant_peft_tablegen_pair(${stem}Ops.td ${stem}Ops op)
quant_peft_tablegen_pair(${stem}Interfaces.td ${stem}Interfaces op-interface)

set(stem Dialect/Exec/Exec)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Dialect dialect)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Types typedef)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Attrs attrdef)
quant_peft_tablegen_pair(${stem}Base.td ${stem}Interfaces attr-interface)
quant_peft_tablegen_pair(${stem}Ops.td ${stem}Ops op)

foreach(stem Dialect/Exec/KernelInterface Transforms/Training/Differentiable
    Conversion/ExecToLLVM/CpuKernel Conversion/ExecToNVVM/CudaKernel)
  quant_peft_tablegen_pair(${stem}.td ${stem} op-interface)
endforeach()

set(stem Dialect/Tiled/Tiled)
quant_peft_tablegen_pair(${stem}Ops.td ${stem}Dialect dialect -dialect=tiled)
quant_peft_tablegen_pair(${stem}Ops.td ${stem}Types typedef -typedefs-dialect=tiled)
quant_peft_tablegen_pair(${stem}Ops.td ${stem}Ops op)

quant_peft_tablegen(Conversion/Passes.td Conversion/Passes.h.inc
  -gen-pass-decls -name QuantPeftConversion)
quant_peft_tablegen(Pipelines/Passes.td Pipelines/Passes.h.inc
  -gen-pass-decls -name QuantPeftLibrary)
quant_peft_tablegen(Transforms/Passes.td Transforms/Passes.h.inc
  -gen-pass-decls -name QuantPeftTransform)

add_public_tablegen_target(QuantPeftIncGen)
