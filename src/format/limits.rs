//! How large an input may be. Each limit is far above any real model; docs/import.md lists them.

use bytesize::ByteSize;

/// Limits the size of a text file, and of any file once it is decompressed.
pub(crate) const TEXT_BYTES: usize = 256 << 20;
/// Limits the size of a .pt2 archive or a safetensors file, which hold weights.
const TENSOR_FILE_BYTES: u64 = 64 << 30;
/// Limits the size of one statement of an FX dump.
pub(crate) const LINE_BYTES: usize = 8 << 20;
/// Limits the nodes of one graph, both as written and once translated.
const NODES: usize = 500_000;
/// Limits the total lines of all the graphs in one log.
pub(crate) const LOG_LINES: usize = 2_000_000;

/// The most bytes that a file which starts with `head` may have.
pub(crate) fn file_limit(head: &[u8]) -> u64 {
    let is_safetensors = matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', ..]);
    if is_safetensors || is_archive(head) { TENSOR_FILE_BYTES } else { TEXT_BYTES as u64 }
}

/// Formats `limit` for the end of an error message about exceeding it.
pub(crate) fn more_than(limit: u64) -> String {
    format!("more than the limit of {}", ByteSize(limit).display().iec())
}

pub(crate) fn check_nodes(count: usize) -> Result<(), String> {
    let refusal = || format!("the graph has more than the limit of {NODES} nodes");
    (count <= NODES).then_some(()).ok_or_else(refusal)
}

pub(crate) fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}
