//! How well a calibrated cluster accounts for the times that it was fitted to.

use super::table::{bytes, table};
use crate::cost::{Calibration, Residual};

pub(crate) fn residuals(calibration: &Calibration, base: &str) -> String {
    let mut text = format!("fitted from {base}\n");
    for (collective, residuals) in &calibration.residuals {
        let heading = ["size", "measured µs", "fitted µs", "residual", "if left out"];
        let rows =
            [heading.map(str::to_owned).to_vec()].into_iter().chain(residuals.iter().map(row));
        text += &format!(
            "\n{collective}\n{}median residual {:.1}%; of a size left out of the measured curve, {:.1}%\n",
            table(rows, 0),
            100.0 * Residual::median_error(residuals, |row| row.fitted_us),
            100.0 * Residual::median_error(residuals, |row| row.left_out_us),
        );
    }
    text
}

fn row(residual: &Residual) -> Vec<String> {
    let error = |predicted_us| format!("{:+.1}%", 100.0 * residual.error(predicted_us));
    let mut cells = vec![
        bytes(residual.bytes),
        format!("{:.1}", residual.measured_us),
        format!("{:.1}", residual.fitted_us),
        error(residual.fitted_us),
        error(residual.left_out_us),
    ];
    cells.extend(residual.is_outlier.then(|| "outlier".to_owned()));
    cells
}
