//! The loss curves as a picture.

use anyhow::Result;
use plotters::prelude::*;
use std::path::Path;

/// Each curve is steps and losses.
pub fn losses(path: &Path, training: &[(usize, f64)], validation: &[(usize, f64)]) -> Result<()> {
    let points = || training.iter().chain(validation);
    let last_step = points().map(|point| point.0).max().unwrap_or(1);
    let highest = points().map(|point| point.1).fold(0.0, f64::max);

    let picture = SVGBackend::new(path, (800, 480)).into_drawing_area();
    picture.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&picture)
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(0..last_step, 0.0..highest * 1.05)?;
    chart
        .configure_mesh()
        .x_desc("step")
        .y_desc("loss, nats per byte")
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 16))
        .draw()?;
    for (name, curve, colour, dot) in
        [("training", training, RGBColor(31, 119, 180), 0), ("validation", validation, RGBColor(214, 39, 40), 3)]
    {
        chart
            .draw_series(LineSeries::new(curve.iter().copied(), colour.filled().stroke_width(2)).point_size(dot))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
    }
    let legend = &mut chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperRight).label_font(("sans-serif", 16)).background_style(WHITE).draw()?;
    Ok(picture.present()?)
}
