//! A line chart, as SVG.

use std::fmt::{self, Display};

use super::Text;
use crate::picture;

/// The plot's place in the picture: its left, top, width and height.
const PLOT: [f64; 4] = [44.0, 14.0, 480.0, 200.0];

pub(super) struct Series {
    pub(super) name: String,
    pub(super) points: Vec<[f64; 2]>,
}

/// Both axes start at 0.
pub(super) struct Chart {
    /// The name of the horizontal axis.
    pub(super) across: &'static str,
    /// The end of the vertical axis, unless it fits the points.
    pub(super) up: Option<f64>,
    pub(super) series: Vec<Series>,
    /// A labelled vertical line.
    pub(super) mark: Option<(f64, &'static str)>,
}

/// Up to six round numbers from 0, of which the last is at least `most`.
fn ticks(most: f64, least_step: f64) -> Vec<f64> {
    let rough = (most / 5.0).max(least_step);
    let power = 10f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|factor| factor * power)
        .into_iter()
        .find(|&step| step >= rough * 0.999)
        .unwrap_or(10.0 * power);
    (0..=((most / step - 1e-6).ceil() as u32).clamp(1, 6))
        .map(|index| (f64::from(index) * step * 1e6).round() / 1e6)
        .collect()
}

fn colour(index: usize) -> String {
    let [red, green, blue] = picture::colour(index);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

impl Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most = |axis: usize| {
            self.series
                .iter()
                .flat_map(|series| &series.points)
                .map(|point| point[axis])
                .fold(0.0, f64::max)
        };
        let across = ticks(most(0), if self.up.is_some() { 0.1 } else { 1.0 });
        let up = ticks(self.up.unwrap_or(most(1)), 1e-4);
        let [left, top, width, height] = PLOT;
        let (right, bottom) = (left + width, top + height);
        let (x, y) = (
            |value: f64| left + width * value / across[across.len() - 1],
            |value: f64| bottom - height * value / up[up.len() - 1],
        );

        writeln!(
            f,
            r#"<svg class=chart viewBox="0 0 {} {}" role=img>"#,
            right + 14.0,
            bottom + 36.0
        )?;
        for &tick in &up {
            writeln!(
                f,
                r#"<path d="M{left} {0:.1}H{right}"/><text x={1} y={0:.1} dy=4 text-anchor=end>{tick}</text>"#,
                y(tick),
                left - 6.0
            )?;
        }
        across.iter().try_for_each(|&tick| {
            writeln!(f, "<text x={:.1} y={}>{tick}</text>", x(tick), bottom + 16.0)
        })?;
        writeln!(f, "<text x={} y={}>{}</text>", left + width / 2.0, bottom + 32.0, self.across)?;
        if let Some((at, label)) = self.mark {
            writeln!(
                f,
                r#"<path class=mark d="M{0:.1} {top}V{bottom}"/><text x={0:.1} y={1}>{label}</text>"#,
                x(at),
                top - 4.0
            )?;
        }
        for (index, Series { points, .. }) in self.series.iter().enumerate() {
            // The first point is doubled, so that a line of one is a dot.
            let points = String::from_iter(
                points
                    .first()
                    .into_iter()
                    .chain(points)
                    .map(|&[a, b]| format!("{:.1},{:.1} ", x(a), y(b))),
            );
            writeln!(f, r#"<polyline stroke="{}" points="{points}"/>"#, colour(index))?;
        }
        write!(f, "</svg><ul class=legend>")?;
        for (index, series) in self.series.iter().enumerate() {
            write!(f, r#"<li style="--colour:{}">{}</li>"#, colour(index), Text(&series.name))?;
        }
        write!(f, "</ul>")
    }
}
