//! Curves as an SVG picture.

use crate::{Error, Result, io::write_atomically};
use plotters::prelude::*;
use std::{ops::Range, path::Path};

const COLOURS: [RGBColor; 6] = [
    RGBColor(31, 119, 180),
    RGBColor(214, 39, 40),
    RGBColor(44, 160, 44),
    RGBColor(255, 127, 14),
    RGBColor(148, 103, 189),
    RGBColor(140, 86, 75),
];
/// A line with at most this many points shows each as a dot.
const FEW_POINTS: usize = 40;
/// Past this, the axes' arithmetic would overflow.
const GREATEST: f64 = 1e100;

/// A line chart, such as of losses.
#[derive(Clone, Debug)]
#[must_use]
pub struct Plot {
    labels: [String; 2],
    lines: Vec<(String, Vec<(f64, f64)>)>,
}

impl Plot {
    /// With these labels on its axes, and no lines yet.
    pub fn new(x_label: &str, y_label: &str) -> Plot {
        Plot { labels: [x_label, y_label].map(printable), lines: Vec::new() }
    }

    /// Adds a line through points of `(x, y)`. Those that are not finite are left out, as is a line with none.
    pub fn line(mut self, name: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Plot {
        let points: Vec<(f64, f64)> =
            points.into_iter().filter(|(x, y)| x.abs() < GREATEST && y.abs() < GREATEST).collect();
        if !points.is_empty() {
            self.lines.push((printable(name), points));
        }
        self
    }

    /// Writes it as SVG. The file is replaced whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, mut svg) = (path.as_ref(), String::new());
        self.draw(&mut svg).map_err(|error| Error::file(path, error))?;
        write_atomically(path, svg.as_bytes())
    }

    /// The span of one coordinate, with a margin.
    fn range(&self, coordinate: fn(&(f64, f64)) -> f64) -> Range<f64> {
        let all = self.lines.iter().flat_map(|(_, points)| points).map(coordinate);
        let (least, most) = all.map(|x| (x, x)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0));
        let margin = if most > least { 0.03 * (most - least) } else { 0.5 };
        let margin = margin.max(1e-6 * most.abs()).max(1e-12);
        least - margin..most + margin
    }

    fn draw(&self, svg: &mut String) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let (picture, font) = (SVGBackend::with_string(svg, (800, 480)).into_drawing_area(), ("sans-serif", 16));
        picture.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&picture)
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(70)
            .build_cartesian_2d(self.range(|point| point.0), self.range(|point| point.1))?;
        let [x_label, y_label] = &self.labels;
        chart
            .configure_mesh()
            .x_desc(x_label)
            .y_desc(y_label)
            .light_line_style(TRANSPARENT)
            .label_style(font)
            .draw()?;
        for ((name, points), colour) in self.lines.iter().zip(COLOURS.into_iter().cycle()) {
            let dot = if points.len() <= FEW_POINTS { 3 } else { 0 };
            chart
                .draw_series(LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(dot))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
        }
        let legend = &mut chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperRight).label_font(font).background_style(WHITE.mix(0.8)).draw()?;
        picture.present()
    }
}

/// XML cannot hold control characters, even escaped.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}
