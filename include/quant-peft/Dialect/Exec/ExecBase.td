//===- ExecBase.td - Dialect, type and layouts -------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_DIALECT_EXEC_EXECBASE_TD
#define QUANT_PEFT_DIALECT_EXEC_EXECBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Exec_Dialect : Dialect {
  let name = "exec";
  let cppNamespace = "::mlir::quant_peft::exec";
  let summary = "The plan: packed data, kernels, buffers and launches";
  let description = [{
    What a model becomes between the `quant_peft` dialect and machine code. It
    is internal to the compiler, and may change in any release.
  }];
  let dependentDialects = ["::mlir::quant_peft::QuantPeftDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def Exec_BufferType : TypeDef<Exec_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "the address of some bytes";
}

def Exec_DepthAttr : AttrDef<Exec_Dialect, "Depth"> {
  let mnemonic = "depth";
  let summary = "How a contraction is split into groups and padded";
  let description = [{
    Both operands of a matmul store `size` values in groups of `group`, each
    padded with zeros to whole blocks of 32 or, where a group is no multiple of
    that, to whole chunks of 8. A *slot* is a position after padding.
  }];
  let parameters = (ins "int64_t":$size, "int64_t":$group);
  let assemblyFormat = "`<` $size `by` $group `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t chunk = 8;
    static constexpr int64_t block = 32;

    bool hasWholeBlocks() const {
      return getGroup() == getSize() || getGroup() % block == 0;
    }
    int64_t getNumGroups() const;
    int64_t getLastGroupSize() const;
    /// The slots that `count` values take.
    int64_t pad(int64_t count) const;
    int64_t getSlotsPerGroup() const { return pad(getGroup()); }
    int64_t getNumSlots() const;
  }];
}

def Exec_PanelsAttr : AttrDef<Exec_Dialect, "Panels"> {
  let mnemonic = "panels";
  let summary = "The packed layout of a matmul's right operand";
  let description = [{
    Each batch is cut into panels of 16 columns, the last one padded. A panel
    holds its groups in order: 16 scales, if `content` is a scheme, and then the
    group's slots. Floats take one row of 16 per slot. Codes take rows of 16
    32-bit words, one word per column, with consecutive slots in consecutive
    bytes; 4-bit codes are stored plus 8, and fill the low nibbles before the
    high ones. So a vector lane is a column, as `pmaddubsw` and `sdot` want.

    The packer and the kernel generators both take their offsets from here.
  }];
  let parameters = (ins "int64_t":$batches, "int64_t":$columns, "DepthAttr":$depth,
                        "Attribute":$content);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t width = 16;
    static constexpr int64_t wordRowBytes = width * 4;
    static constexpr int nibbleBias = 8;

    /// Null if the panels hold floats.
    SchemeAttr getScheme() const { return llvm::dyn_cast<SchemeAttr>(getContent()); }
    Type getElementType() const;
    int64_t getSlotsPerWord() const { return 32 / getScheme().getBits(); }
    /// Where in its word the code of `slot` starts.
    template <typename Index>
    static Index getBitOffset(Index slot, int64_t slotsPerWord) {
      return slot % 4 * 8 + slot % slotsPerWord / 4 * 4;
    }

    int64_t getPanelsPerBatch() const;
    int64_t getScaleBytes() const;
    int64_t getBytesPerSlot() const;
    int64_t getGroupBytes() const;
    int64_t getPanelBytes() const;
    int64_t getByteSize() const;
  }];
}

def Exec_TilesAttr : AttrDef<Exec_Dialect, "Tiles"> {
  let mnemonic = "tiles";
  let summary = "The packed layout of a matmul's left operand";
  let description = [{
    The rows of each batch are cut into tiles of `height`; the last may have
    fewer. A tile interleaves its rows one *record* at a time. An `f32` record
    is a chunk of 8 values. An `i8` record is a block of 32 codes, their `f32`
    step, and twice the `i16` that is -4 times their sum, which cancels the bias
    of 4-bit weights.
  }];
  let parameters = (ins "int64_t":$batches, "int64_t":$height, "DepthAttr":$depth,
                        "Type":$type);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t stepOffset = DepthAttr::block;
    static constexpr int64_t correctionOffset = stepOffset + 4;

    bool isQuantized() const { return getType().isInteger(8); }
    int64_t getSlotsPerRecord() const {
      return isQuantized() ? DepthAttr::block : DepthAttr::chunk;
    }
    int64_t getRecordBytes() const {
      return isQuantized() ? correctionOffset + 4 : DepthAttr::chunk * 4;
    }
    int64_t getRecordsPerRow() const {
      return getDepth().getNumSlots() / getSlotsPerRecord();
    }
    int64_t getRowBytes() const { return getRecordsPerRow() * getRecordBytes(); }
  }];
}

#endif // QUANT_PEFT_DIALECT_EXEC_EXECBASE_TD
