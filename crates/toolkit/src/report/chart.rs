//! A line chart, as SVG.

use std::fmt::{self, Display};

use super::Escaped;

/// The plot's left, top, width and height within the SVG.
const PLOT: [f64; 4] = [44.0, 14.0, 480.0, 200.0];

/// One line of a chart.
pub(super) struct Series {
    pub(super) name: String,
    pub(super) points: Vec<[f64; 2]>,
}

/// A chart whose axes both start at 0.
pub(super) struct Chart {
    pub(super) x_label: &'static str,
    /// Whether both axes are fractions. Otherwise x counts whole numbers, and y fits the points.
    pub(super) shows_fractions: bool,
    pub(super) series: Vec<Series>,
    /// A vertical line at some x, with its label.
    pub(super) marker: Option<(f64, &'static str)>,
}

/// A colour for each class or series, in RGB. Each is dark enough for white text.
pub fn colour(index: usize) -> [u8; 3] {
    const COLOURS: [u32; 12] = [
        0x1668c4, 0xc8480c, 0x12804a, 0xa832a8, 0x8a6d00, 0x007f8f, 0xc41e4f, 0x5b47d0, 0x587a10,
        0x8c4a2f, 0x4a5a70, 0x0a3d80,
    ];
    let [_, rgb @ ..] = COLOURS[index % COLOURS.len()].to_be_bytes();
    rgb
}

fn css_colour(index: usize) -> String {
    let [red, green, blue] = colour(index);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// A few round numbers from 0, of which the last is at least `max`.
fn ticks(max: f64, min_step: f64) -> Vec<f64> {
    let rough = (max / 5.0).max(min_step);
    let power = 10f64.powf(rough.log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * power);
    let step = steps.into_iter().find(|&step| step >= rough * 0.999).unwrap_or(10.0 * power);
    let intervals = ((max / step - 1e-6).ceil() as u32).clamp(1, 6);
    (0..=intervals).map(|index| (f64::from(index) * step * 1e6).round() / 1e6).collect()
}

impl Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let max = |axis: usize| {
            self.series
                .iter()
                .flat_map(|series| &series.points)
                .map(|point| point[axis])
                .fold(0.0, f64::max)
        };
        let x_ticks = ticks(max(0), if self.shows_fractions { 0.1 } else { 1.0 });
        let y_ticks = ticks(if self.shows_fractions { 1.0 } else { max(1) }, 1e-4);
        let [left, top, width, height] = PLOT;
        let (right, bottom) = (left + width, top + height);
        let (x, y) = (
            |value: f64| left + width * value / x_ticks[x_ticks.len() - 1],
            |value: f64| bottom - height * value / y_ticks[y_ticks.len() - 1],
        );

        writeln!(
            f,
            r#"<svg class=chart viewBox="0 0 {} {}" role=img>"#,
            right + 14.0,
            bottom + 36.0
        )?;
        for &tick in &y_ticks {
            writeln!(
                f,
                r#"<path d="M{left} {0:.1}H{right}"/><text x={1} y={0:.1} dy=4 text-anchor=end>{tick}</text>"#,
                y(tick),
                left - 6.0
            )?;
        }
        x_ticks.iter().try_for_each(|&tick| {
            writeln!(f, "<text x={:.1} y={}>{tick}</text>", x(tick), bottom + 16.0)
        })?;
        writeln!(f, "<text x={} y={}>{}</text>", left + width / 2.0, bottom + 32.0, self.x_label)?;
        if let Some((at, label)) = self.marker {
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
            writeln!(f, r#"<polyline stroke="{}" points="{points}"/>"#, css_colour(index))?;
        }
        write!(f, "</svg><ul class=legend>")?;
        for (index, series) in self.series.iter().enumerate() {
            write!(
                f,
                r#"<li style="--colour:{}">{}</li>"#,
                css_colour(index),
                Escaped(&series.name)
            )?;
        }
        write!(f, "</ul>")
    }
}
