//! Aligned text, and quantities as people read them.

use comfy_table::presets::NOTHING;
use comfy_table::{CellAlignment, Table};

/// `rows` in columns, of which those from `numeric_from` on are aligned to the right.
pub(crate) fn table(rows: impl IntoIterator<Item = Vec<String>>, numeric_from: usize) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 3));
        if index >= numeric_from {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

pub(super) fn bytes(count: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| count >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", count as f64 / (1u64 << shift) as f64),
        None => format!("{count} B"),
    }
}

pub(super) fn microseconds(time: f64) -> String {
    if time < 1e4 { format!("{time:.1} µs") } else { format!("{:.1} ms", time / 1e3) }
}
